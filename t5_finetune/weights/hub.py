"""Turns a model's name into a path, by downloading from the Hugging Face Hub if it is not one already."""

import re
import sys
from contextlib import nullcontext
from pathlib import Path

from t5_finetune.console import excerpt
from t5_finetune.errors import UserError
from t5_finetune.text.tokenizers import kinds

_CONFIGS = ["config.json", "t5_finetune.json", "adapter_config.json", "t5_finetune_adapter.json"]
_SMALL_FILES = [*_CONFIGS, "generation_config.json", *kinds.FILE_NAMES, *kinds.FOREIGN_FILES]
_WEIGHTS = (
    ["model*.safetensors*", "weights.safetensors", "frozen.safetensors", "adapter_model.safetensors"],
    ["pytorch_model*.bin*", "adapter_model.bin"],
)
_FILE_SUFFIXES = (".txt", ".model", ".json", ".ckpt", ".weights", ".h5", ".keras", ".pt", ".bin", ".safetensors")


def _explain(name: str, error: BaseException) -> str:
    from huggingface_hub.errors import GatedRepoError

    while error.__cause__ and not hasattr(error, "response"):
        error = error.__cause__
    if isinstance(error, GatedRepoError):
        return (
            f"{name} is a gated model. Accept its terms on its page of the Hub, and set HF_TOKEN to your access token."
        )
    status = getattr(getattr(error, "response", None), "status_code", None)
    if status in (401, 404):
        problem = f"the Hub has no such public model (HTTP {status}); a private one needs HF_TOKEN"
    elif status:
        problem = f"the Hub refused it (HTTP {status})"
    else:
        problem = f"it cannot be downloaded ({excerpt(str(error), 200)})"
    return (
        f"{name} is not a folder here, and {problem}. Check the name and the network; HF_ENDPOINT names a "
        "mirror, and --model tiny needs no download."
    )


def _download(name: str, patterns: list[str], shows_progress: bool = False) -> Path:
    import huggingface_hub
    from huggingface_hub.utils import disable_progress_bars

    try:
        with nullcontext() if shows_progress else disable_progress_bars():
            return Path(huggingface_hub.snapshot_download(name, allow_patterns=patterns))
    except Exception as error:  # the Hub's client and its HTTP library raise many kinds
        raise UserError(_explain(name, error)) from error


def locate(name: str | Path, weights: bool = True) -> Path:
    path = Path(name).expanduser()
    if path.exists() or Path(f"{path}.index").exists():
        return path
    is_hub_name = isinstance(name, str) and re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name, re.ASCII)
    if not is_hub_name or path.suffix in _FILE_SUFFIXES:
        raise UserError(f"{name} does not exist.")
    if not weights:
        return _download(str(name), _SMALL_FILES)
    for patterns in _WEIGHTS:
        # With the small files, some pattern always matches. The client complains if none does.
        folder = _download(str(name), [*_SMALL_FILES, *patterns], sys.stderr.isatty())
        if any(next(folder.glob(pattern), None) for pattern in patterns):
            break
    return folder
