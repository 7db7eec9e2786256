"""Tests that use Keras run on the backend that KERAS_BACKEND names; test_backends.py runs them on the other one."""

import atexit
import os
import shutil
import tempfile

import pytest
from hypothesis import settings

if "T5_FINETUNE_CACHE" not in os.environ:
    os.environ["T5_FINETUNE_CACHE"] = tempfile.mkdtemp(prefix="t5-finetune-tests-")
    atexit.register(shutil.rmtree, os.environ["T5_FINETUNE_CACHE"], ignore_errors=True)
os.environ.setdefault("KERAS_BACKEND", "tensorflow")
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")
os.environ["CUDA_VISIBLE_DEVICES"] = ""
# The tests' models are so small that optimizing their machine code takes longer than running it.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=100, database=None)
settings.load_profile("seeded")


def pytest_configure(config):
    """Each worker has a cache of its own, so that a test can see whether anything was compiled."""
    if hasattr(config, "workerinput"):
        os.environ["T5_FINETUNE_CACHE"] += f"/{config.workerinput['workerid']}"


@pytest.fixture(scope="session")
def pieces():
    from support import DEMO

    from t5_finetune import load_pairs
    from t5_finetune.text.tokenizers.sentence_piece import SentencePiece

    texts = [text for pair in load_pairs(DEMO / "train.tsv") for text in pair]
    return SentencePiece.train([*texts, (DEMO / "corpus.txt").read_text(encoding="utf-8")], 1000)


@pytest.fixture(scope="session")
def words():
    from support import word_vocabulary

    return word_vocabulary()
