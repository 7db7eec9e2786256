"""Devices, memory and the recipe."""

import re
from typing import Any, Literal, Self

from pydantic import field_validator, model_validator

from t5_finetune.errors import UserError
from t5_finetune.settings.base import Settings, flag, option
from t5_finetune.settings.loading import Loading

FROZEN_PART = re.compile(r"embedding|output|(?P<stack>encoder|decoder)(:(?P<first>\d+)(-(?P<last>\d+))?)?")
_LORA_RATE = 1e-3


class Devices(Settings):
    """Devices"""

    gpus: str = option("all", "all, none, or GPU numbers such as 0,2")
    cpu_replicas: int | None = option(None, "use this many logical CPU devices in place of GPUs", ge=1, le=64)
    backend: Literal["tensorflow", "jax"] | None = option(None, "the engine (default: tensorflow)")
    precision: Literal["auto", "bfloat16", "float32", "float8"] = option(
        "auto", "auto trains in bfloat16 where the hardware has it, and predicts in float32"
    )
    memory_limit: float | None = option(
        None, "use at most this many GB of each device (default: all that is free)", gt=0
    )

    @property
    def memory_limit_bytes(self) -> int | None:
        return None if self.memory_limit is None else int(self.memory_limit * 1e9)

    @property
    def predicting_precision(self) -> str:
        """Of outputs, losses and logits: float32 unless asked for otherwise."""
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
    attention: Literal["auto", "plain"] = option(
        "auto", "auto trains with cuDNN's fused kernel where a check on the card finds it right; plain never does"
    )


class Recipe(Settings):
    """The recipe"""

    optimizer: Literal["adamw", "adam-mini", "adafactor"] = option("adamw", "the optimizer")
    learning_rate: float = option(3e-4, "the peak learning rate (default: 3e-4; 1e-3 with --lora-rank)", ge=0, le=1e30)
    warmup_steps: int = option(0, "updates over which the rate rises to its peak", ge=0)
    warmup_ratio: float = option(0.0, "the warm-up as a share of the run, in place of --warmup-steps", ge=0, le=1)
    schedule: Literal["constant", "linear", "cosine", "rsqrt"] = option("constant", "the rate after warm-up")
    weight_decay: float = option(0.0, "decoupled decay, on all but norms and position biases", ge=0)
    clip_norm: float = option(1.0, "the limit on the whole update's gradient norm; 0 for none", ge=0)
    dropout: float = option(0.1, "the dropout rate", ge=0, lt=1)
    seed: int = option(0, "seeds the order of the data, dropout, random weights and sampling", ge=0, lt=2**32)
    label_smoothing: float = option(0.0, "the share of each label that is spread over the vocabulary", ge=0, lt=1)
    freeze: list[str] = option([], "parts not to train: embedding, output, encoder, decoder, or layers as encoder:0-5")
    lora_rank: int | None = option(
        None, "train a LoRA adapter of this rank, and freeze the rest (default: the model's adapter, if any)", ge=0
    )
    lora_alpha: float | None = option(None, "LoRA's change is scaled by alpha / rank (default: twice the rank)", gt=0)
    lora_dropout: float = option(0.0, "the dropout rate on LoRA's inputs", ge=0, lt=1)
    lora_on: list[Literal["attention", "ffn", "query", "key", "value", "out", "gate", "up", "down"]] = option(
        [], "the projections that get LoRA: attention (query key value out), ffn (gate up down) (default: all)"
    )

    @model_validator(mode="before")
    @classmethod
    def _raise_the_rate_for_lora(cls, values: Any) -> Any:
        if isinstance(values, dict) and str(values.get("lora_rank") or 0) != "0":
            return {"learning_rate": _LORA_RATE} | values
        return values

    @field_validator("freeze")
    @classmethod
    def _check_parts(cls, parts: list[str]) -> list[str]:
        if not all(map(FROZEN_PART.fullmatch, parts)):
            raise ValueError("give embedding, output, encoder, decoder, or layers from 0 such as encoder:0-5")
        return parts

    @model_validator(mode="after")
    def _one_kind_of_warmup(self) -> Self:
        if self.warmup_steps and self.warmup_ratio:
            raise ValueError("Give either --warmup-steps or --warmup-ratio")
        return self

    def refuse_idle_lora_settings(self) -> None:
        """For a model that trains without LoRA."""
        for name in ("lora_alpha", "lora_dropout", "lora_on"):
            if getattr(self, name):
                raise UserError(f"{flag(name)} has no effect without --lora-rank.")


class Predicting(Loading, Devices):
    """What `load_model` takes."""


class Building(Loading, Recipe, Devices, Memory):
    """What `build_model` takes."""
