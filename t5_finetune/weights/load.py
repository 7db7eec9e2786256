"""Finds out what a model's name or folder holds, and reads it."""

import re
from dataclasses import replace
from pathlib import Path

from t5_finetune.console import say
from t5_finetune.errors import UserError, reading
from t5_finetune.model.config import SIZES, ModelConfig
from t5_finetune.settings.loading import Loading
from t5_finetune.text.tokenizers.base import Tokenizer
from t5_finetune.text.tokenizers.sentence_piece import SentencePiece
from t5_finetune.text.tokenizers.word_piece import WordPiece
from t5_finetune.weights import bert4keras, huggingface, native
from t5_finetune.weights.checkpoint import Checkpoint, random_tensors
from t5_finetune.weights.hub import locate

_SWITCHES = ("function", "cross_position_bias", "scale_output")
_TOKENIZER_FILES = ("spiece.model", "sentencepiece*.model", "vocab.txt", "tokenizer.json")


def _read_tokenizer(path: Path) -> Tokenizer:
    with reading(path, "a tokenizer"):
        if path.suffix == ".json":
            return SentencePiece.from_tokenizer_json(native.read_json(path))
        return (WordPiece if path.suffix == ".txt" else SentencePiece)(path.read_bytes())


def _tokenizer_in(folder: Path) -> Tokenizer | None:
    for pattern in _TOKENIZER_FILES:
        if len(found := sorted(folder.glob(pattern))) > 1:
            raise UserError(f"{folder} has several tokenizers, {[path.name for path in found]}. Give --tokenizer.")
        if found:
            return _read_tokenizer(found[0])
    return None


def load_tokenizer(name: str | Path) -> Tokenizer:
    """From a SentencePiece file, a vocab.txt, a model folder or a Hub name."""
    path = locate(name, weights=False)
    tokenizer = _read_tokenizer(path) if path.is_file() else _tokenizer_in(path)
    if tokenizer is None:
        raise UserError(f"{name} has no tokenizer: none of {', '.join(_TOKENIZER_FILES)}.")
    return tokenizer


def tokenizer_of(model: str | Path, options: Loading) -> Tokenizer | None:
    """The tokenizer that `load_checkpoint` would use, without reading any weights."""
    if options.tokenizer:
        return load_tokenizer(options.tokenizer)
    if model in SIZES:
        return None
    path = locate(model, weights=False)
    return _tokenizer_in(path if path.is_dir() else path.parent)


def _weights_in(folder: Path) -> Path:
    for name in (native.MANIFEST, *huggingface.WEIGHT_FILES):
        if (folder / name).exists():
            return folder / name
    found = [path.with_suffix("") for path in folder.glob("*.index")]
    found += [path for pattern in ("*.weights", "*.h5", "*.hdf5") for path in folder.glob(pattern)]
    numbered = {int(match[1] or 0): p for p in found if (match := re.fullmatch(r"model\.ckpt(?:-(\d+))?", p.name))}
    if not found:
        inner = sorted({p.parent.name for name in (native.MANIFEST, "config.json") for p in folder.glob(f"*/{name}")})
        hint = f" Did you mean {folder / inner[0]}?" if inner else ""
        raise UserError(f"{folder} holds no weights in a form that can be read.{hint}")
    if len(found) > 1 and not numbered:
        raise UserError(f"{folder} holds several models, {sorted(path.name for path in found)}. Name the file.")
    chosen = numbered[max(numbered)] if numbered else found[0]
    if others := sorted(path.name for path in found if path not in numbered.values() and path != chosen):
        say(f"Using {chosen.name}. The folder also holds {', '.join(others)}; to use one, name the file.")
    return chosen


def _read(path: Path, tokenizer: Tokenizer | None) -> Checkpoint:
    path = _weights_in(path) if path.is_dir() else path
    if path.name in (native.MANIFEST, native.WEIGHTS):
        return native.read(path.parent)
    if path.suffix in (".safetensors", ".bin", ".json", ".pt", ".pth"):
        return huggingface.read(path, tokenizer)
    return bert4keras.read(path.with_name(re.sub(r"\.(index|meta|data-\d+-of-\d+)$", "", path.name)), tokenizer)


def load_checkpoint(
    model: str | Path, options: Loading, seed: int = 0, tokenizer: Tokenizer | None = None
) -> Checkpoint:
    """`model` is a Hub name, a path, or a size, which gets random weights."""
    tokenizer = tokenizer or tokenizer_of(model, options)
    if model in SIZES:
        if tokenizer is None:
            raise UserError(f"A {model} model with random weights needs a tokenizer: give `tokenizer`.")
        config = _overruled(ModelConfig.of_size(str(model), tokenizer.vocab_size), options)
        checkpoint = Checkpoint(config, random_tensors(config, seed), origin="random weights")
    else:
        checkpoint = _read(locate(model), tokenizer)
        config = _overruled(checkpoint.config, options)
    if tokenizer:
        # Google pads its vocabularies by some hundred rows; a larger gap means another model's tokenizer.
        if not tokenizer.vocab_size <= config.vocab_size <= tokenizer.vocab_size + 1024:
            raise UserError(
                f"The tokenizer has {tokenizer.vocab_size:,} tokens and {model} has {config.vocab_size:,}, so they do "
                "not belong together. `t5-finetune vocab` changes a model's vocabulary."
            )
        config = config.changed(start_id=tokenizer.start_id, end_id=tokenizer.end_id)
    checkpoint = replace(checkpoint, config=config, tokenizer=tokenizer)
    overruled = ", overruled by flags" * any(getattr(options, name) is not None for name in _SWITCHES)
    say(
        f"Model {model}: {checkpoint.origin}{overruled}; {checkpoint.parameters / 1e6:.1f}M parameters\n"
        f"  {config.describe()}"
    )
    return checkpoint


def _overruled(config: ModelConfig, options: Loading) -> ModelConfig:
    config = config.as_function(options.function) if options.function else config
    return config.changed(**options.model_dump(include=set(_SWITCHES[1:]), exclude_none=True))
