"""Turns a model's name into a path, by downloading from the Hugging Face Hub if it is not one already."""

import re
import sys
from contextlib import nullcontext
from pathlib import Path

from t5_finetune.console import excerpt
from t5_finetune.errors import UserError

_SMALL_FILES = ["config.json", "t5_finetune.json", "spiece.model", "vocab.txt"]
_WEIGHTS = (["model*.safetensors*", "weights.safetensors"], ["pytorch_model*.bin*"])


def _download(name: str, patterns: list[str]) -> Path:
    import huggingface_hub
    from huggingface_hub.utils import disable_progress_bars

    try:
        # Only weights take long enough to want a progress bar.
        with nullcontext() if patterns in _WEIGHTS and sys.stderr.isatty() else disable_progress_bars():
            return Path(huggingface_hub.snapshot_download(name, allow_patterns=patterns))
    except Exception as error:  # the Hub's client and its HTTP library raise many kinds
        cause: BaseException = error
        while cause.__cause__ and not hasattr(cause, "response"):
            cause = cause.__cause__
        status = getattr(getattr(cause, "response", None), "status_code", None)
        if status:
            problem = f"the Hub {'has no such public model' if status in (401, 404) else 'refused it'} (HTTP {status})"
        else:
            problem = f"it cannot be downloaded ({excerpt(str(cause), 200)})"
        raise UserError(
            f"{name} is not a folder here, and {problem}. Check the name and the network; HF_ENDPOINT names a "
            "mirror, and --model tiny needs no download."
        ) from error


def locate(name: str | Path, weights: bool = True) -> Path:
    path = Path(name).expanduser()
    if path.exists() or Path(f"{path}.index").exists():
        return path
    is_hub_name = isinstance(name, str) and re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name, re.ASCII)
    if not is_hub_name or path.suffix in (".txt", ".model", ".json", ".ckpt", ".weights", ".h5"):
        raise UserError(f"{name} does not exist.")
    folder = _download(str(name), _SMALL_FILES)
    if not (folder / "spiece.model").exists() and not (folder / "vocab.txt").exists():
        _download(str(name), ["tokenizer.json"])
    for patterns in _WEIGHTS if weights else ():
        _download(str(name), patterns)
        if any(next(folder.glob(pattern), None) for pattern in patterns):
            break
    return folder
