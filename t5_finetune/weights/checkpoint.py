"""A model in memory, whatever form it came from."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import numpy as np
import xxhash

from t5_finetune.errors import UserError
from t5_finetune.model.config import ModelConfig
from t5_finetune.model.parameters import parameters_of
from t5_finetune.settings.data import Input
from t5_finetune.settings.decoding import Decoding
from t5_finetune.text.tokenizers.base import Tokenizer

Tensors = dict[str, np.ndarray]
# Our name for a weight, to a format's name for it and whether the format stores it transposed.
Naming = Mapping[str, tuple[str, bool]]


@dataclass(frozen=True)
class Checkpoint:
    config: ModelConfig
    tensors: Tensors
    tokenizer: Tokenizer | None = None
    input: Input = field(default_factory=Input)
    decoding: Decoding = field(default_factory=Decoding)
    origin: str = ""  # the form that it was read from, and what that says of its function
    transformers_name: str | None = None  # a Hub name or folder from which Transformers loads this very model
    new_ids: tuple[int, ...] = ()  # of tokens whose rows have only just been started

    @property
    def parameters(self) -> int:
        return sum(tensor.size for tensor in self.tensors.values())

    @property
    def fingerprint(self) -> str:
        digest = xxhash.xxh3_64(self.config.identity().encode() + (self.tokenizer.identity if self.tokenizer else b""))
        for tensor in self.tensors.values():
            digest.update(tensor.data)
        return digest.hexdigest()

    def need_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise UserError("This model's folder has no tokenizer. Name one with --tokenizer.")
        return self.tokenizer


def _some(names: Iterable[str]) -> str:
    listed = sorted(names)
    return ", ".join(listed[:5]) + (f" and {len(listed) - 5} more" if len(listed) > 5 else "")


def take_all(stored: Tensors, naming: Naming, config: ModelConfig, path: object) -> Tensors:
    """Our weights from a format's. Every stored tensor is used exactly once, or this fails and names it."""
    wanted = {theirs for theirs, _ in naming.values()}
    if missing := wanted - set(stored):
        raise UserError(f"{path} lacks tensors that its architecture needs: {_some(missing)}.")
    if spare := set(stored) - wanted:
        raise UserError(f"{path} has tensors that have no place in its architecture: {_some(spare)}.")
    tensors = {}
    for name, (shape, _, _) in parameters_of(config).items():
        theirs, transposed = naming[name]
        tensor = stored.pop(theirs)
        expected = shape[::-1] if transposed else shape
        if tensor.shape != expected:
            raise UserError(f"{path}: {theirs} has the shape {tensor.shape}, and the architecture needs {expected}.")
        tensors[name] = np.ascontiguousarray(tensor.T if transposed else tensor, np.float32)
        if not np.isfinite(tensors[name]).all():
            raise UserError(f"{path}: {theirs} holds values that are not finite.")
    return tensors


def give_all(tensors: Tensors, naming: Naming) -> Tensors:
    return {
        theirs: np.ascontiguousarray(tensors[name].T if transposed else tensors[name])
        for name, (theirs, transposed) in naming.items()
    }


def with_output_scale(checkpoint: Checkpoint, scaled: bool) -> tuple[ModelConfig, Tensors]:
    """The same function with a separate output matrix, for a format whose output scale is `scaled`."""
    config, tensors = checkpoint.config, checkpoint.tensors
    factor = np.float32(config.hidden_dim ** (0.5 * (scaled - config.scale_output)))
    output = tensors["embedding" if config.tied else "output"] * factor
    return config.changed(tied=False, scale_output=scaled), tensors | {"output": output}


def random_tensors(config: ModelConfig, seed: int) -> Tensors:
    """T5's initialization: unit embeddings, kernels by fan-in, and queries that hold attention's 1/sqrt(head_dim)."""
    random = np.random.default_rng(seed)
    hidden = config.hidden_dim
    spreads = {"embedding": 1.0, "query": (hidden * config.head_dim) ** -0.5, "position_bias": hidden**-0.5}
    spreads["output"] = 1.0 if config.scale_output else hidden**-0.5
    return {
        name: np.ones(shape, np.float32)
        if role == "norm"
        else random.standard_normal(shape, np.float32) * np.float32(spreads.get(role, shape[0] ** -0.5))
        for name, (shape, role, _) in parameters_of(config).items()
    }
