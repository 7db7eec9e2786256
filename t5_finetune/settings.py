"""Typed, validated settings. Each field is at once a flag, a config key and a Python keyword."""

from collections.abc import Mapping
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from t5_finetune.errors import UserError


def option(default: Any, description: str, **limits: Any) -> Any:
    return Field(default, description=description, **limits)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


class Settings(BaseModel):
    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True, defer_build=True
    )

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        try:
            return cls.model_validate(dict(values))
        except ValidationError as error:
            first = error.errors()[0]
            message = first["msg"].removeprefix("Value error, ")
            if first["loc"]:
                name = flag(str(first["loc"][0]))
                special = {"missing": f"{name} is required", "extra_forbidden": f"{name} is not a setting"}
                message = special.get(first["type"], f"{name} {first['input']}: {message}")
            raise UserError(message) from None

    @classmethod
    def given_in(cls, settings: BaseModel) -> dict[str, Any]:
        """The fields of this class that the user set in a wider group of settings."""
        return {name: getattr(settings, name) for name in cls.model_fields if name in settings.model_fields_set}

    @classmethod
    def of(cls, settings: BaseModel) -> Self:
        return cls.parse({name: getattr(settings, name) for name in cls.model_fields})


class _Files(Settings):
    """Reading files"""

    encoding: str | None = option(None, "the text encoding, such as gbk (default: detected)")
    skip_bad_rows: bool = option(False, "leave out malformed rows instead of stopping")


class CorpusReading(_Files):
    """Reading files"""

    text_column: str | None = option(None, "the key that holds a JSON line's text (default: found by name)")
    documents: Literal["lines", "paragraphs"] | None = option(
        None, "whether plain text has a document a line, or between blank lines (default: detected)"
    )


class Reading(_Files):
    """Reading files"""

    source_column: str | None = option(None, "the column to read from: a name, or a number from 0")
    target_column: str | None = option(None, "the column to learn to write: a name, or a number from 0")
    quotes: Literal["spreadsheet", "literal"] | None = option(
        None, "whether a quote that opens a cell is spreadsheet syntax or text (default: detected)"
    )
    header: bool | None = option(None, "whether the first row names the columns (default: detected)")
    sheet: str | None = option(None, "the sheet of a workbook (default: the one that holds pairs)")


class Loading(Settings):
    """Loading a model"""

    tokenizer: str | None = option(None, "a SentencePiece file, vocab.txt, folder or Hub name (default: the model's)")
    function: Literal["google", "bert4keras"] | None = option(
        None, "which library's T5 the weights were trained as (default: found from the checkpoint)"
    )
    cross_position_bias: bool | None = option(
        None, "add the decoder's position bias in cross-attention, as bert4keras does (default: the checkpoint's)"
    )
    scale_output: bool | None = option(
        None, "divide the decoder's output by the square root of its width (default: the checkpoint's)"
    )


class Devices(Settings):
    """Devices"""

    gpus: str = option("all", "all, none, or GPU numbers such as 0,2")
    cpu_replicas: int | None = option(None, "use this many logical CPU devices in place of GPUs", ge=1, le=64)
    backend: Literal["tensorflow", "jax"] | None = option(None, "the engine (default: tensorflow)")
    precision: Literal["auto", "bfloat16", "float32", "float8"] = option(
        "auto", "auto trains in mixed_bfloat16 where the hardware has it, and predicts in float32"
    )

    @property
    def predicting_precision(self) -> str:
        """Float32 unless asked for otherwise, so that a run's scores are those of `evaluate`."""
        return "bfloat16" if self.precision == "bfloat16" else "float32"

    @field_validator("gpus", mode="before")
    @classmethod
    def _check_gpus(cls, value: Any) -> str:
        text = ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value).lower().replace(" ", "")
        numbers = text.split(",")
        if text not in ("all", "none") and not (all(map(str.isdecimal, numbers)) and len(set(numbers)) == len(numbers)):
            raise ValueError("give all, none, or different GPU numbers such as 0,2")
        return text

    @model_validator(mode="after")
    def _one_kind_of_device(self) -> Self:
        if self.cpu_replicas and self.gpus not in ("all", "none"):
            raise ValueError("--cpu-replicas takes the place of GPUs, so it cannot go with GPU numbers")
        return self


class Memory(Settings):
    """Fitting in memory"""

    accumulate: int | None = option(None, "passes that make up one update (default: as few as fit)", ge=1)
    remat: bool = option(False, "recompute each layer in the backward pass instead of storing its activations")
    shard: bool = option(False, "divide optimizer state among a machine's replicas; on JAX, weights and gradients too")
    offload: bool = option(False, "keep optimizer state in host memory, and compute the update there")


class Recipe(Settings):
    """The recipe"""

    optimizer: Literal["adamw", "adam-mini", "adafactor"] = option("adamw", "the optimizer")
    learning_rate: float = option(3e-4, "the peak learning rate", ge=0, le=1e30)
    warmup_steps: int = option(0, "updates over which the rate rises to its peak", ge=0)
    schedule: Literal["constant", "linear", "cosine", "rsqrt"] = option("constant", "the rate after warm-up")
    weight_decay: float = option(0.0, "decoupled decay, on all but norms and position biases", ge=0)
    clip_norm: float = option(1.0, "the limit on the whole update's gradient norm; 0 for none", ge=0)
    dropout: float = option(0.1, "the dropout rate", ge=0, lt=1)
    seed: int = option(0, "seeds the order of the data, dropout, random weights and sampling", ge=0, lt=2**32)


class Input(Settings):
    """The model's input"""

    prefix: str = option("", "text put before every source, such as 'summarize: '")
    max_source_length: int = option(512, "tokens of a source that are kept", ge=3, le=32768)


class Decoding(Settings):
    """Decoding"""

    beams: int = option(1, "the beam width; 1 is greedy", ge=1, le=256)
    max_length: int = option(64, "the most tokens to generate, the end token included", ge=1, le=32768)
    min_length: int = option(0, "tokens to generate before the end token is allowed", ge=0)
    length_penalty: float = option(1.0, "a beam's log-probability is divided by its length to this power")
    no_repeat_ngram: int = option(0, "never repeat a run of this many tokens; 0 for no limit", ge=0)
    sample: bool = option(False, "draw tokens at random instead of searching")
    temperature: float = option(1.0, "divides the logits when sampling", gt=0)
    top_k: int = option(50, "sample among this many likeliest tokens; 0 for all", ge=0)
    top_p: float = option(1.0, "sample among the likeliest tokens that hold this much probability", gt=0, le=1)
    outputs: int = option(1, "outputs for each input: the best beams, or samples", ge=1, le=256)
    restore: bool = option(True, "take capitals, spacing, width and unknown characters from the source")

    def changed(self, changes: Mapping[str, Any]) -> "Decoding":
        """These settings with `changes`. Combinations are checked here, where flags meet a model's saved values."""
        new = Decoding.parse(self.model_dump() | dict(changes))
        if new.sample and new.beams > 1:
            raise UserError(f"--sample needs --beams 1, and the beam width is {new.beams}")
        if not new.sample and new.outputs > new.beams:
            raise UserError(f"--outputs {new.outputs} needs --sample, or at least as many --beams")
        if not new.sample and (idle := sorted({"temperature", "top_k", "top_p"} & set(changes))):
            raise UserError(f"{flag(idle[0])} has no effect without --sample")
        if new.min_length > new.max_length:
            raise UserError(f"--min-length {new.min_length} is over --max-length {new.max_length}")
        return new


Variant = Literal["auto", "character", "english", "word", "t5-pegasus"]
Figure = Literal["loss", "accuracy", "rouge1", "rouge2", "rougeL", "rougeLsum", "bleu"]


class Lengths(Input):
    """The model's input"""

    max_target_length: int = option(128, "tokens of a target that are kept", ge=3, le=32768)


class Running(Settings):
    """The run"""

    output: str | None = option(None, "the run folder (default: under checkpoints/, named after the data and recipe)")
    batch_size: int = option(32, "examples in one update, over all devices", ge=1)
    epochs: int | None = option(None, "passes over the data (default: 3 to fine-tune, 1 to pretrain)", ge=1)
    max_steps: int | None = option(None, "stop after this many updates, however many epochs it takes", ge=1)
    log_every: int = option(10, "updates in one line of metrics.jsonl", ge=1)
    save_every: int | None = option(None, "also save after this many updates", ge=1)
    save_minutes: float = option(10.0, "also save after this much time", gt=0)
    validate_every: int | None = option(None, "validate after this many updates, as well as after each epoch", ge=1)
    validate_first: bool = option(False, "also validate before the first update")
    best_by: Figure = option("rougeL", "the validation figure that chooses best/")
    patience: int | None = option(None, "stop after this many validations without a new best", ge=1)
    target: float | None = option(None, "stop when the --best-by figure reaches this, and report the time taken")
    max_unknown: float = option(0.15, "refuse data in which more than this share of tokens is unknown", ge=0, le=1)
    workers: int | None = option(None, "processes that prepare data; 0 for none (default: one a core, to 16)", ge=0)


class Predicting(Loading, Devices):
    """What `load_model` takes."""


class Building(Loading, Recipe, Devices, Memory):
    """What `build_model` takes."""
