"""Finds out what a model's name or folder holds, and reads it."""

import re
from dataclasses import replace
from pathlib import Path

from t5_finetune.console import say
from t5_finetune.errors import UserError, reading
from t5_finetune.model.config import SIZES, ModelConfig
from t5_finetune.settings.data import Input
from t5_finetune.settings.decoding import Decoding
from t5_finetune.settings.keywords import naming_keywords
from t5_finetune.settings.loading import Loading
from t5_finetune.text.tokenizers import kinds
from t5_finetune.text.tokenizers.base import Tokenizer
from t5_finetune.text.tokenizers.word_piece import WordPiece
from t5_finetune.weights import bert4keras, huggingface, keras_file, native, peft, vocabulary
from t5_finetune.weights.adapter import merged
from t5_finetune.weights.checkpoint import Checkpoint, random_tensors
from t5_finetune.weights.hub import locate
from t5_finetune.weights.torch_file import is_torch_file

_SWITCHES = ("cross_position_bias", "scale_output")
_WEIGHT_PATTERNS = ("*.weights", "*.h5", "*.hdf5", "*.keras", "*.ckpt", "*.pt", "*.pth")
_MOST_SPARE_ROWS = 1024  # Google pads its vocabularies by some hundred rows


def _locate_base(name: str, adapter: Path, weights: bool = True) -> Path:
    try:
        path = locate(name, weights)
    except UserError as error:
        raise UserError(
            f"{adapter} holds a PEFT adapter, whose base model cannot be found. {error} If it has moved, put its new "
            f"place in {peft.CONFIG}, or its files beside the adapter."
        ) from error
    if peft.has_adapter(path):
        raise UserError(f"{adapter} holds a PEFT adapter, and its base, {name}, is an adapter too. Merge that first.")
    return path


def _tokenizer_beside(path: Path) -> Tokenizer | None:
    """Of the model in this folder or weights file."""
    if path.suffix == keras_file.SUFFIX and path.is_file():
        return keras_file.read_config(path).tokenizer
    folder = path if path.is_dir() else path.parent
    if (folder / native.MANIFEST).exists() or huggingface.has_our_tokenizer(folder):
        return kinds.read_saved(folder)
    tokenizer = kinds.read_foreign(folder)
    if tokenizer is None and peft.has_adapter(folder) and (base := peft.base_of(folder)):
        return _tokenizer_beside(_locate_base(base, folder, weights=False))
    if tokenizer is None and path.is_dir() and len(files := list(folder.glob(f"*{keras_file.SUFFIX}"))) == 1:
        return _tokenizer_beside(files[0])
    return tokenizer


def find_tokenizer(name: str | Path) -> Tokenizer:
    path = locate(name, weights=False)
    is_tokenizer_file = path.is_file() and path.suffix != keras_file.SUFFIX
    tokenizer = kinds.read_file(path) if is_tokenizer_file else _tokenizer_beside(path)
    if tokenizer is None:
        raise UserError(f"{name} has no tokenizer: no tokenizer.json, spiece.model, vocab.txt or vocab.json.")
    return tokenizer


@naming_keywords()
def load_tokenizer(name: str | Path) -> Tokenizer:
    """From a model folder, a Hub name, a SentencePiece file, T5-PEGASUS's vocab.txt or a tokenizer.json."""
    return find_tokenizer(name)


def tokenizer_of(model: str | Path, options: Loading) -> Tokenizer | None:
    """The tokenizer that `load_checkpoint` would use, without reading any weights."""
    if options.tokenizer:
        return find_tokenizer(options.tokenizer)
    return None if model in SIZES else _tokenizer_beside(locate(model, weights=False))


def saved_settings(model: str | Path) -> tuple[Input, Decoding] | None:
    """What one of our models was saved with, without reading its weights. None for any other model."""
    if model in SIZES:
        return None
    path = locate(model, weights=False)
    if path.suffix == keras_file.SUFFIX and path.is_file():
        checkpoint = keras_file.read_config(path)
        return checkpoint.input, checkpoint.decoding
    folder = path if path.is_dir() else path.parent
    if (manifest := folder / native.MANIFEST).exists():
        return native.parse_settings(native.read_json(manifest), manifest)
    record = huggingface.our_record(folder)
    return native.parse_settings(record, folder / "config.json") if record else None


def _inner_model(folder: Path) -> Path | None:
    """The likeliest model one folder down: a run's best, or the last of Transformers' checkpoint-N."""
    inner = {path.parent for name in (native.MANIFEST, "config.json") for path in folder.glob(f"*/{name}")}
    numbered = {int(match[1]): path for path in inner if (match := re.fullmatch(r"checkpoint-(\d+)", path.name))}
    return numbered[max(numbered)] if numbered else min(inner, default=None)


def _weights_in(folder: Path) -> Path:
    for name in (native.MANIFEST, *huggingface.WEIGHT_FILES):
        if (folder / name).exists():
            return folder / name
    found = [path.with_suffix("") for path in folder.glob("*.index")]
    found += [path for pattern in _WEIGHT_PATTERNS for path in folder.glob(pattern)]
    if not found:
        hint = f" Did you mean {inner}?" if (inner := _inner_model(folder)) else ""
        raise UserError(f"{folder} holds no weights in a form that can be read.{hint}")
    steps = {
        int(match[1] or 0): path for path in found if (match := re.fullmatch(r"model\.ckpt(?:-(\d+))?", path.name))
    }
    if len(found) > 1 and not steps:
        raise UserError(f"{folder} holds several models, {sorted(path.name for path in found)}. Name the file.")
    chosen = steps[max(steps)] if steps else found[0]
    if others := sorted(path.name for path in found if path not in steps.values() and path != chosen):
        say(f"Using {chosen.name}. The folder also holds {', '.join(others)}; to use one, name the file.")
    return chosen


def _read(path: Path, tokenizer: Tokenizer | None) -> Checkpoint:
    path = _weights_in(path) if path.is_dir() else path
    if path.name in (native.MANIFEST, native.WEIGHTS):
        return native.read(path.parent)
    if path.suffix == keras_file.SUFFIX:
        return keras_file.read(path)
    with reading(path, "weights"):
        is_pytorch = path.suffix in (".safetensors", ".bin", ".json", ".pt", ".pth") or is_torch_file(path)
    if is_pytorch:
        return huggingface.read(path, tokenizer)
    return bert4keras.read(path.with_name(re.sub(r"\.(index|meta|data-\d+-of-\d+)$", "", path.name)), tokenizer)


def _read_with_adapter(name: str | Path, path: Path, tokenizer: Tokenizer | None) -> Checkpoint:
    """`name` is the user's for the model at `path`."""
    folder = path.parent if path.name in (peft.CONFIG, *peft.WEIGHT_FILES) else path
    has_adapter = peft.has_adapter(folder)
    if has_adapter and (base := peft.base_of(folder)):
        name, path = base, _locate_base(base, folder)
    elif has_adapter:
        path = folder
    checkpoint = _read(path, tokenizer)
    is_transformers = any((path / file).exists() for file in huggingface.WEIGHT_FILES) and not peft.has_adapter(path)
    if is_transformers and not checkpoint.config.cross_position_bias:
        is_folder = Path(name).expanduser().exists()
        checkpoint = replace(checkpoint, transformers_name=str(path.resolve() if is_folder else name))
    return peft.read(folder, checkpoint) if has_adapter else checkpoint


def _new_ids(tokenizer: Tokenizer, path: Path) -> list[int]:
    """Of the tokens that were added to the tokenizer, those that the stored model has not been trained with."""
    if not tokenizer.options.starting_rows:
        return []
    try:
        stored = _tokenizer_beside(path)
    except UserError:  # one that we cannot read has none of our tokens
        stored = None
    return sorted(number for number in tokenizer.options.starting_rows if not stored or number >= stored.vocab_size)


def _with_tokenizer(checkpoint: Checkpoint, tokenizer: Tokenizer, new_ids: list[int], model: object) -> Checkpoint:
    rows, known = checkpoint.config.vocab_size, min(new_ids, default=tokenizer.vocab_size)
    if not known <= rows <= tokenizer.vocab_size + _MOST_SPARE_ROWS:
        raise UserError(
            f"The tokenizer has {known:,} tokens and {model} has rows for {rows:,}, so they do not belong together. "
            "`t5-finetune vocab` changes a model's vocabulary."
        )
    config = checkpoint.config.changed(end_id=tokenizer.end_id, pad_id=tokenizer.pad_id)
    if isinstance(tokenizer, WordPiece):  # T5-PEGASUS begins with [CLS], whatever its ports' configs say
        config = config.changed(start_id=tokenizer.start_id)
    return vocabulary.start_rows(
        replace(checkpoint, config=config, tokenizer=tokenizer, new_ids=tuple(new_ids)), new_ids
    )


def _overruled(config: ModelConfig, options: Loading) -> ModelConfig:
    config = config.as_function(options.function) if options.function else config
    return config.changed(**options.model_dump(include=set(_SWITCHES), exclude_none=True))


def _random_checkpoint(size: str, options: Loading, seed: int, tokenizer: Tokenizer | None) -> Checkpoint:
    if tokenizer is None:
        raise UserError(f"A {size} model with random weights needs a tokenizer: give --tokenizer.")
    config = _overruled(ModelConfig.of_size(size, tokenizer.vocab_size), options)
    config = config.changed(start_id=tokenizer.start_id, end_id=tokenizer.end_id, pad_id=tokenizer.pad_id)
    return Checkpoint(config, random_tensors(config, seed), tokenizer, origin="random weights")


def load_checkpoint(
    model: str | Path, options: Loading, seed: int = 0, tokenizer: Tokenizer | None = None, keep_adapter: bool = False
) -> Checkpoint:
    """`model` is a Hub name, a path, or a size, which gets random weights. New tokens of `tokenizer` get rows.

    An adapter is merged into the weights, unless it is to be kept.
    """
    is_models_tokenizer = tokenizer is None and not options.tokenizer
    tokenizer = tokenizer or tokenizer_of(model, options)
    if model in SIZES:
        checkpoint = _random_checkpoint(str(model), options, seed, tokenizer)
    else:
        path = locate(model)
        checkpoint = _read_with_adapter(model, path, tokenizer)
        if (config := _overruled(checkpoint.config, options)) != checkpoint.config:
            adapter = config.adapter and config.adapter.model_copy(update={"base": None})
            checkpoint = replace(checkpoint, config=config.changed(adapter=adapter), transformers_name=None)
        if tokenizer:
            new_ids = [] if is_models_tokenizer else _new_ids(tokenizer, path)
            checkpoint = _with_tokenizer(checkpoint, tokenizer, new_ids, model)
    origin = checkpoint.origin
    if any(getattr(options, name) is not None for name in ("function", *_SWITCHES)):
        origin += ", overruled by flags"
    say(f"Model {model}: {origin}; {checkpoint.parameters / 1e6:.1f}M parameters\n  {checkpoint.config.describe()}")
    return checkpoint if keep_adapter else merged(checkpoint)
