"""Each job's settings. The first line of a class's docstring is its help."""

from typing import Any, Literal

from t5_finetune.settings.base import option
from t5_finetune.settings.data import CorpusReading, Input, Lengths, Reading
from t5_finetune.settings.decoding import Decoding
from t5_finetune.settings.loading import Loading
from t5_finetune.settings.running import Figure, Running, Variant
from t5_finetune.settings.training import Building, Predicting

DEFAULT_MODEL = "google/mt5-small"
_REQUIRED: Any = ...
_MODEL = "a Hub name, a folder or a weights file"
_MODEL_OR_SIZE = f"{_MODEL}; or tiny, small or base, for random weights"
_CORPUS = "JSON Lines or plain text: files, folders or globs, gzip too"
_VARIANT = "how to score; auto goes by the references' script"
_JSON = "print the result as JSON"


class Finetune(Running, Lengths, Building, Reading, Decoding):
    """Fine-tune a model on pairs of texts. With no --train, run the demo."""

    model: str = option(DEFAULT_MODEL, _MODEL_OR_SIZE)
    train: str | None = option(None, "the training pairs: TSV, CSV, JSON Lines, JSON, Parquet or xlsx")
    valid: str | None = option(None, "the validation pairs (default: a seeded part of --train)")
    test: str | None = option(None, "pairs to score once, with the best model")
    variant: Variant = option("auto", _VARIANT)
    max_length: int = option(64, "the most tokens to generate (default: the longest training target)", ge=1, le=32768)


class Pretrain(Running, Lengths, Building, CorpusReading):
    """Pretrain on a corpus. With no --corpus, run the demo."""

    model: str = option(DEFAULT_MODEL, _MODEL_OR_SIZE)
    corpus: list[str] = option([], _CORPUS)
    objective: Literal["pseudo-summary", "span-corruption"] = option("pseudo-summary", "T5-PEGASUS's task, or T5's")
    max_source_length: int = option(384, "tokens of a source that are kept", ge=8, le=32768)
    best_by: Figure = option("loss", "loss or accuracy: the validation figure that chooses best/")
    validate_every: int | None = option(1000, "validate after this many updates, as well as after each epoch", ge=1)


class _Inference(Predicting, Input, Decoding, Reading):
    """Predicting"""

    batch_size: int | None = option(None, "texts in one batch, over all devices (default: by device)", ge=1)
    seed: int = option(0, "seeds sampling", ge=0, lt=2**32)


class Generate(_Inference):
    """Write a title or summary for each text. Decoding flags default to those saved with the model."""

    model: str = option(_REQUIRED, _MODEL)
    text: list[str] = option([], "the texts themselves", json_schema_extra={"positional": True})
    input: str | None = option(None, "a file with a text a line, or a pair file (default: standard input)")
    output: str | None = option(None, "a JSON Lines file, which the same command goes on with (default: print)")
    overwrite: bool = option(False, "start --output afresh")


class Evaluate(_Inference):
    """Score a model, or a file of predictions, against references."""

    model: str | None = option(None, _MODEL)
    predictions: str | None = option(None, "what `generate` wrote, or a text file with a prediction a line")
    data: str = option(_REQUIRED, "the pairs")
    variant: Variant = option("auto", _VARIANT)
    as_json: bool = option(False, _JSON, validation_alias="json")


class Inspect(Lengths, Reading):
    """Show what a run would read from a file."""

    file: str = option(_REQUIRED, "the pairs", json_schema_extra={"positional": True})
    valid: str | None = option(None, "a second file, to check for overlap with the first")
    model: str | None = option(None, "count in this model's tokens (default: in characters)")
    tokenizer: str | None = option(None, "count in this tokenizer's tokens")
    as_json: bool = option(False, _JSON, validation_alias="json")


class PseudoSummaries(CorpusReading):
    """Write the pairs that pretraining makes of a corpus."""

    corpus: list[str] = option(_REQUIRED, _CORPUS)
    output: str | None = option(None, "a JSON Lines file (default: print)")
    overwrite: bool = option(False, "replace --output")
    workers: int | None = option(None, "processes; 0 for none (default: one a core, to 16)", ge=0)


class _Converting(Loading):
    """Models"""

    model: str = option(_REQUIRED, _MODEL)
    output: str = option(_REQUIRED, "a new folder")


class Prune(_Converting, Reading, CorpusReading):
    """Cut a vocabulary down to the tokens that some texts need."""

    corpus: list[str] = option([], _CORPUS)
    train: list[str] = option([], "pair files, both sides of which count")
    min_count: int = option(1, "keep a token that the texts use this often", ge=1)
    keep: str | None = option(None, "a ready JSON list of the ids to keep, in place of texts")
    keep_tokenizer: str | None = option(None, "the tokenizer that was cut to --keep (default: cut the model's)")


class Transfer(_Converting):
    """Move a model to a word vocabulary, as T5-PEGASUS was made."""

    vocab: str = option(_REQUIRED, "the new vocab.txt")


class Export(_Converting, Input, Decoding, Reading):
    """Write a model in another format. Decoding flags default to those saved with the model."""

    format: Literal["huggingface", "bert4keras", "saved-model"] = option(_REQUIRED, "the format")
    batch_size: int = option(8, "texts that a saved-model decodes at once; it takes any number", ge=1)
    data: str | None = option(None, "pairs to check the exported tokenizer on (default: the run's validation texts)")


class Probe(Lengths, Building, Reading):
    """Measure memory and speed of each way to fit a model, and write the fastest that fits as a config."""

    model: str = option(DEFAULT_MODEL, f"{_MODEL_OR_SIZE}, which need --tokenizer")
    train: str | None = option(None, "pairs whose lengths to use (default: the greatest lengths)")
    batch_size: int = option(32, "examples in one update", ge=1)
    steps: int = option(10, "updates to time in each trial", ge=1)
    choices: list[str] = option([], "only these of: plain accumulate remat shard offload adam-mini adafactor float8")
    memory_limit: float | None = option(None, "count a peak above this many GB as not fitting", gt=0)
    scaling: bool = option(False, "measure 1, 2, 4, ... devices instead, with --batch-size on each")
    output: str = option("hardware.toml", "the config to write")
    overwrite: bool = option(False, "replace --output")
