import importlib.util
import json
import os
import socket
import string
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from t5_finetune.model.config import ModelConfig
from t5_finetune.text.tokenizers.word_piece import WordPiece
from t5_finetune.weights import native
from t5_finetune.weights.checkpoint import Checkpoint, random_tensors

ROOT = Path(__file__).parent.parent
DEMO = ROOT / "data/demo"
FIXTURES = ROOT / "tests/fixtures"


def shared(name):
    path = ROOT.parent / "shared" / name
    if not path.exists():
        pytest.skip(f"the public data set {name} is not beside this checkout")
    return path


def read_lines(path):
    return [json.loads(line) for line in Path(path).read_bytes().splitlines()]


def needs(*packages):
    missing = [name for name in packages if importlib.util.find_spec(name) is None]
    return pytest.mark.skipif(bool(missing), reason=f"needs {missing}: see the README's test command")


def reference(script, *arguments, python=sys.executable, **environment):
    """Other libraries run in processes of their own, which never import our package."""
    done = subprocess.run(
        [python, ROOT / "tests/references" / script, *map(str, arguments)],
        capture_output=True,
        text=True,
        env=os.environ | environment,
    )
    assert done.returncode == 0, done.stderr[-3000:]


def command(*arguments):
    return [sys.executable, "-m", "t5_finetune", *map(str, arguments)]


def cli(*arguments, code=0, env=None, **options):
    done = subprocess.run(
        command(*arguments), capture_output=True, text=True, timeout=600, env=os.environ | (env or {}), **options
    )
    assert done.returncode == code, done.stderr[-3000:]
    assert "Traceback" not in done.stderr, done.stderr[-3000:]
    return done


def word_vocabulary():
    tokens = ["[PAD]", *(f"[unused{n}]" for n in range(1, 100)), "[UNK]", "[CLS]", "[SEP]", "[MASK]", "<S>", "<T>"]
    singles = string.ascii_lowercase + string.digits
    tokens += [
        *singles,
        *(f"##{c}" for c in singles),
        *",.-()/，。（）",
        "web",
        "##ing",
        "网络",
        "研究",
        "基于",
        "茶树",
    ]
    tokens += sorted(set((DEMO / "corpus.txt").read_text(encoding="utf-8") + "模型算法网络研究基于") - {"\n", *tokens})
    return WordPiece("\n".join(tokens).encode())


def small_checkpoint(tokenizer=None, seed=0, **changes):
    """Heads times head size is not the width, and no weight has a value that would hide a mistake."""
    sizes = {"hidden_dim": 16, "ffn_dim": 24, "heads": 3, "head_dim": 8, "encoder_layers": 1, "decoder_layers": 1}
    if tokenizer:
        sizes |= {"vocab_size": tokenizer.vocab_size, "start_id": tokenizer.start_id, "end_id": tokenizer.end_id}
    config = ModelConfig(**({"vocab_size": 50} | sizes | changes))
    random = np.random.default_rng(seed)
    tensors = random_tensors(config, seed)
    for name, tensor in tensors.items():
        if name.endswith(("norm", "position_bias")):
            tensor += random.uniform(-0.5, 0.5, tensor.shape).astype(np.float32)
    return Checkpoint(config, tensors, tokenizer)


def saved(checkpoint, folder):
    folder.mkdir(parents=True, exist_ok=True)
    native.write(checkpoint, folder)
    return folder


def placed(checkpoint, train=False, **values):
    from t5_finetune.engines import start_engine
    from t5_finetune.settings.training import Building, Predicting
    from t5_finetune.training.builder import place

    settings = (Building if train else Predicting).parse({"precision": "float32", "gpus": "none"} | values)
    return place(checkpoint, start_engine(settings), settings)


def random_examples(count, seed=0, vocab_size=50):
    random = np.random.default_rng(seed)
    return [
        tuple(np.append(random.integers(2, vocab_size, random.integers(1, most)), 1) for most in (23, 8))
        for _ in range(count)
    ]


def originals():
    """The environment in which bert4keras and the other original implementations run."""
    folder = ROOT / ".venv-originals"
    if not folder.exists():
        pytest.skip("needs the original implementations: see docs/development.md")
    return {"PYTHONPATH": str(folder), "TF_KERAS": "1", "TF_USE_LEGACY_KERAS": "1"}


def free_ports(count):
    sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [listening.getsockname()[1] for listening in sockets]
    for listening in sockets:
        listening.close()
    return ports
