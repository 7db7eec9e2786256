"""A tiny run of each benchmark, on model-written data in the public data's layout. No figure is judged."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from support import DEMO, ROOT, needs, originals, saved, small_checkpoint

pytestmark = pytest.mark.slow
CUDA_PYTHON = ROOT / ".venv-cuda/bin/python"
needs_cuda = pytest.mark.skipif(not CUDA_PYTHON.exists(), reason="needs .venv-cuda: see docs/gpus.md")


@pytest.fixture(scope="module")
def data(tmp_path_factory, words, pieces):
    folder, documents = tmp_path_factory.mktemp("data"), (DEMO / "corpus.txt").read_text(encoding="utf-8").splitlines()
    pairs = "".join(f"{text[:6]}\t{text[:60]}\n" for text in documents)
    files = {
        "csl/train.tsv": pairs,
        "csl/dev.tsv": pairs,
        "csl_prompted/dev.tsv": "".join(f"to title\t{text[:60]}\t{text[:6]}\n" for text in documents),
        "zhwiki/corpus.jsonl": "".join(json.dumps({"text": text}) + "\n" for text in documents),
    }
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text, encoding="utf-8")
    for tokenizer, name in ((words, "t5_pegasus_vocab.txt"), (pieces, "sentencepiece_cn.model")):
        stored = saved(small_checkpoint(tokenizer), folder / f"{name}.stored")
        (folder / "tokenizers").mkdir(exist_ok=True)
        shutil.copy(stored / ("vocab.txt" if tokenizer is words else "spiece.model"), folder / "tokenizers" / name)
    return folder


@pytest.fixture(scope="module")
def exported(data):
    from t5_finetune.cli.main import run

    model, folder = data / "sentencepiece_cn.model.stored", data / "exported"
    assert run(["export", "--model", str(model), "--format", "huggingface", "--output", str(folder)]) == 0
    return folder


def benchmark(name, *arguments, python=sys.executable, **variables):
    command = [python, "-m", f"benchmarks.{name}", *map(str, arguments)]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, env=os.environ | variables)
    assert done.returncode == 0 and "failed" not in done.stderr, done.stderr[-3000:]
    return done.stdout


def test_every_benchmark_has_a_run_here():
    names = {path.stem for path in (ROOT / "benchmarks").glob("*.py") if "def main()" in path.read_text()}
    assert names <= {name.removeprefix("test_") for name in globals()}


@needs("transformers")
def test_train():
    table = benchmark(
        "train", "tiny", "--steps", 2, "--rounds", 1, "--lora-rank", 2, "--contenders", "jax", "transformers-grouped"
    )
    assert "| jax |" in table and "| transformers-grouped |" in table


@needs("transformers")
def test_job(exported):
    arguments = [
        "--model",
        exported,
        "--rows",
        20,
        "--rounds",
        1,
        "--precision",
        "bfloat16",
        "--contenders",
        "transformers",
        "jax",
    ]
    table = benchmark("job", DEMO / "train.tsv", *arguments)
    assert "| jax |" in table and "| transformers |" in table


@needs("transformers", "ctranslate2")
def test_generate(exported):
    arguments = [DEMO / "valid.tsv", "--model", exported, "--texts", 2, "--max-length", 3, "--rounds", 1, "--beams", 2]
    table = benchmark("generate", *arguments, "--contenders", "ctranslate2:int8", "jax", "transformers")
    assert table.count(" of 2 |") == 3 and table.count("| 2 of 2 |") >= 2
    assert "First answer" in benchmark("generate", *arguments, "--contenders", "jax", "--first-answer")


def test_serve(exported):
    arguments = ["--model", exported, "--texts", 2, "--max-length", 3, "--max-source-length", 32, "--rounds", 1]
    table = benchmark("serve", DEMO / "valid.tsv", *arguments, "--backend", "jax", "--mixed-requests", 5)
    assert "| Same outputs | 2 of 2 |" in table and "CTranslate2's" in table and "Resident MB" in table


def test_commands(data):
    arguments = ["--size", "tiny", "--batch-size", 4, "--steps", 2, "--contenders", "jax", "--formats", "huggingface"]
    table = benchmark("commands", data, *arguments)
    assert table.count("| jax |") == 4 and "| export to huggingface |" in table


def test_scale(data):
    assert benchmark("scale", data, "--pairs", 50, "--documents", 50, KERAS_BACKEND="jax").count("| p") == 2


def test_json_targets():
    table = benchmark("json_targets", "--model", "tiny", "--pairs", 10, "--epochs", 1, KERAS_BACKEND="jax")
    assert "| 2 |" in table


def test_feed(data):
    assert "| 768 |" in benchmark("feed", data, "--updates", 2)


def test_kill():
    assert "are identical" in benchmark("kill", "--kills", 1, "--backend", "jax")


def test_stablehlo(tmp_path):
    benchmark("stablehlo", "write", tmp_path, "--workload", "tiny")
    assert "examples/s" in benchmark("stablehlo", "time", tmp_path, "--steps", 1)


def test_text(data):
    assert "|" in benchmark("text", data, **originals())


@needs_cuda
def test_h100():
    table = benchmark("h100", "tiny", python=CUDA_PYTHON)
    assert "| tiny | tensorflow |" in table and "| tiny | jax |" in table


@needs_cuda
def test_cards(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    assert "trains and resumes" in benchmark("cards", "tiny", python=CUDA_PYTHON, XLA_FLAGS="")
