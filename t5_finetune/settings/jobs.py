"""Each job's settings. The first line of a class's docstring is its help."""

from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, field_validator

from t5_finetune.settings.base import POSITIONAL, PYTHON_ONLY, Settings, option
from t5_finetune.settings.data import CorpusReading, DataFile, Lengths, Prompt, Reading
from t5_finetune.settings.decoding import Decoding
from t5_finetune.settings.loading import Loading
from t5_finetune.settings.running import Figure, Running, Variant
from t5_finetune.settings.training import Building, Predicting
from t5_finetune.settings.vocabulary import NewTokens

DEFAULT_MODEL = "google/mt5-small"
_REQUIRED: Any = ...
_MODEL = "a Hub name, a folder or a weights file"
_MODEL_OR_SIZE = f"{_MODEL}; or tiny, small or base, for random weights"
_CORPUS = "JSON Lines or plain text: files, folders or globs, gzip too"
_VARIANT = "how to score; auto goes by each row's script"
_JSON = "print the result as JSON"
_TASK = "whose template to use, if the model learned several (default: the one that fits)"
_KEEP = "a column to copy into each prediction's line, such as an id; repeatable"
_SCORER = "a function of a prediction and its list of references; its mean is the score named custom"


def _paths_or_data(value: Any) -> list[Any]:
    """A list of paths, or of the rows of data in memory; or a list of one DataFrame or data set."""
    return list(value) if isinstance(value, list | tuple) else [value]


Corpora = Annotated[list[Any], BeforeValidator(_paths_or_data)]
DataFiles = Annotated[list[DataFile], BeforeValidator(DataFile.list_from)]
Scorer = Callable[[str, list[str]], float]


class Finetune(Running, Lengths, NewTokens, Building, Reading, Decoding):
    """Fine-tune a model on pairs of texts. With no --train, run the demo."""

    model: str = option(DEFAULT_MODEL, _MODEL_OR_SIZE)
    train: DataFiles = option([], "the training pairs: TSV, CSV, JSON Lines, JSON, Parquet or xlsx; repeatable")
    valid: DataFiles = option([], "the validation pairs; repeatable (default: a seeded part of --train)")
    test: DataFiles = option([], "pairs to score once, with the best model; repeatable")
    valid_source_column: str | None = option(None, "--source-column for --valid alone")
    valid_target_column: list[str] = option([], "--target-column for --valid alone")
    test_source_column: str | None = option(None, "--source-column for --test alone")
    test_target_column: list[str] = option([], "--target-column for --test alone")
    keep_column: list[str] = option([], _KEEP)
    balance_batches: bool = option(True, "shuffle so that all updates have about as many tokens, which saves padding")
    scorer: Scorer | None = option(None, _SCORER, **PYTHON_ONLY)
    variant: Variant = option("auto", _VARIANT)
    max_length: int = option(64, "the most tokens to generate (default: the longest training target)", ge=1, le=32768)


class Pretrain(Running, Lengths, NewTokens, Building, CorpusReading):
    """Pretrain on a corpus. With no --corpus, run the demo."""

    model: str = option(DEFAULT_MODEL, _MODEL_OR_SIZE)
    corpus: Corpora = option([], _CORPUS)
    objective: Literal["pseudo-summary", "span-corruption"] = option("pseudo-summary", "T5-PEGASUS's task, or T5's")
    max_source_length: int = option(384, "tokens of a source that are kept", ge=8, le=32768)
    best_by: Figure | None = option("loss", "loss or token_accuracy: the validation figure that chooses best/")
    validate_every: int | None = option(1000, "validate after this many updates, as well as after each epoch", ge=1)


class _Inference(Predicting, Prompt, Decoding, Reading):
    """Predicting"""

    batch_size: int | None = option(None, "texts in one batch, over all devices (default: by device)", ge=1)
    seed: int = option(0, "seeds sampling", ge=0, lt=2**32)
    task: str | None = option(None, _TASK)


class Generate(_Inference):
    """Write the model's output for each text. Decoding flags default to those saved with the model."""

    model: str = option(_REQUIRED, _MODEL)
    text: list[str] = option([], "the texts themselves", **POSITIONAL)
    input: Any = option(None, "a file with a text a line, or a table (default: standard input)")
    keep_column: list[str] = option([], _KEEP)
    output: str | None = option(None, "a JSON Lines file, which the same command goes on with (default: print)")
    overwrite: bool = option(False, "start --output afresh")

    @field_validator("text", mode="before")
    @classmethod
    def _not_a_table(cls, value: Any) -> Any:
        if hasattr(value, "columns"):  # which would give the names of its columns
            raise ValueError("give a table as --input")
        return value


class Evaluate(_Inference):
    """Score a model, or a file of predictions, against references."""

    model: str | None = option(None, _MODEL)
    predictions: Any = option(None, "what `generate` wrote, or a text file with a prediction a line")
    data: Any = option(_REQUIRED, "the pairs")
    scorer: Scorer | None = option(None, _SCORER, **PYTHON_ONLY)
    variant: Variant = option("auto", _VARIANT)
    as_json: bool = option(False, _JSON, validation_alias="json")


class Serve(Predicting, Prompt, Decoding):
    """Serve a model over HTTP, with OpenAI's completions API. Decoding flags default to those saved with the model."""

    model: str = option(_REQUIRED, _MODEL)
    host: str = option("127.0.0.1", "the address to listen on; any but loopback needs a key", min_length=1)
    port: int = option(8000, "0 takes a free one", ge=0, le=65535)
    api_key_file: str | None = option(
        None, "a file with the key that clients must give (default: $T5_FINETUNE_API_KEY)"
    )
    name: str | None = option(None, "the model's name in answers (default: the folder's)")
    batch_size: int | None = option(
        None, "the most texts that run at once, over all devices (default: by device)", ge=1
    )
    max_queue: int = option(256, "the most texts that may wait or run; more are refused", ge=1)
    max_request_bytes: int = option(1_000_000, "a larger request is refused", ge=1)
    task: str | None = option(None, "whose template to use, if the model learned several and a request names none")


class Inspect(Lengths, Reading):
    """Show what a run would read from a file."""

    file: Any = option(_REQUIRED, "the pairs", **POSITIONAL)
    valid: Any = option(None, "a second file, to check for overlap with the first")
    model: str | None = option(None, "count in this model's tokens (default: in characters)")
    tokenizer: str | None = option(None, "count in this tokenizer's tokens")
    task: str | None = option(None, _TASK)
    as_json: bool = option(False, _JSON, validation_alias="json")


class Compare(Settings):
    """Put runs side by side: the settings that differ, curves, and scores against the first run's."""

    runs: list[str] = option(_REQUIRED, "two or more run folders", min_length=2, **POSITIONAL)
    output: str = option("comparison.html", "the page to write")
    overwrite: bool = option(False, "replace --output, even if it is not an earlier comparison")
    as_json: bool = option(False, _JSON, validation_alias="json")


class PseudoSummaries(CorpusReading):
    """Write the pairs that pretraining makes of a corpus."""

    corpus: Corpora = option(_REQUIRED, _CORPUS)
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


class Export(_Converting, Prompt, Decoding, Reading):
    """Write a model in another format. Decoding flags default to those saved with the model."""

    format: Literal["huggingface", "peft", "bert4keras", "saved-model"] = option(_REQUIRED, "the format")
    batch_size: int = option(8, "texts that a saved-model decodes at once; it takes any number", ge=1)
    data: str | None = option(None, "pairs to check the exported tokenizer on (default: the run's validation texts)")


class Selftest(Settings):
    """Check this machine's GPUs against its CPU. It needs no data or network, and takes at most five minutes."""

    gpus: str = option("all", "all, none, or GPU numbers such as 0,2")
    cpu_replicas: int | None = option(None, "check this many logical CPU devices in place of GPUs", ge=1, le=64)
    backend: Literal["tensorflow", "jax"] | None = option(None, "the engine (default: tensorflow)")
    checks: list[str] = option([], "only these of: logits generation precision replicas resume memory")


class Probe(Lengths, Building, Reading):
    """Measure memory and speed of each way to fit a model, and write the fastest that fits as a config."""

    model: str = option(DEFAULT_MODEL, f"{_MODEL_OR_SIZE}, which need --tokenizer")
    train: str | None = option(None, "pairs whose lengths to use (default: the greatest lengths)")
    batch_size: int = option(32, "examples in one update", ge=1)
    steps: int = option(10, "updates to time in each trial", ge=1)
    choices: list[str] = option([], "only these of: plain accumulate remat shard offload adam-mini adafactor float8")
    scaling: bool = option(False, "measure 1, 2, 4, ... devices instead, with --batch-size on each")
    output: str = option("hardware.toml", "the config to write")
    overwrite: bool = option(False, "replace --output")
