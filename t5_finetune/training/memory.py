"""Reckons what training needs of each device, and says what would fit when it does not.

What is held between updates is exact. A pass's working memory is a guess, which chooses what to compile first;
on a GPU the engine then checks the compiled program.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Any

from t5_finetune.engines.base import Engine, Footprint, OutOfMemory
from t5_finetune.feed.layout import Shape
from t5_finetune.model.config import Adapter, ModelConfig
from t5_finetune.model.objective import chunk_count
from t5_finetune.model.parameters import KERNEL_ROLES, Parameter
from t5_finetune.model.tuning import kernels_to_adapt, parameters_to_train
from t5_finetune.settings.base import flag
from t5_finetune.settings.training import Building
from t5_finetune.training.optimizers import OPTIMIZERS
from t5_finetune.training.used_rows import WHOLE

# Bytes for each value that a pass keeps for its backward half, fitted to XLA's figures for GPUs. The CPU's is fitted
# to the peaks of whole runs, since the kernel kills a process that takes too much.
_VALUE_BYTES = {"bfloat16": 1.35, "float32": 2.0}
_CPU_VALUE_BYTES = {"bfloat16": 3, "float32": 6}
_ITEM_BYTES = {"bfloat16": 2, "float32": 4}
_LEAST_ROOM = 2**26  # the margin that the engines keep
_USUAL_TARGET_LENGTH = 128
_REMEDY_MARGIN = 1.3  # a remedy is named only if it fits with this much more than the guess
# In the order in which they are offered: those that leave the run's losses as they are come first.
_REMEDIES: list[dict[str, Any]] = [
    {"remat": True},
    {"shard": True},
    {"optimizer": "adam-mini"},
    {"optimizer": "adafactor"},
    {"offload": True},
]


def one_example(source_length: int, target_length: int) -> Shape:
    return Shape(1, source_length, target_length, source_length, target_length, 1)


def gigabytes(size: float) -> str:
    return f"{size / 1e9:.2f} GB"


@dataclass(frozen=True)
class MemoryNeeds:
    engine: Engine
    config: ModelConfig
    parameters: Mapping[str, Parameter]
    settings: Building
    dtype: str
    capacities: list[int]  # what each replica had free before the model came
    used_rows: int | None = None  # of the embedding, if only those are trained
    fused_attention: bool = False
    sums_dtype: str = "float32"

    def with_passes(self, passes: int) -> "MemoryNeeds":
        """A lone pass's gradients are kept and all-reduced as they were computed. Longer sums need float32."""
        # Sharding sends weights through the sums.
        is_narrow = passes == 1 and self.engine.sums_in_bfloat16 and not self.settings.shard
        return replace(self, sums_dtype=self.dtype if is_narrow else "float32")

    @property
    def step_parameters(self) -> Mapping[str, Parameter]:
        """As the step and the optimizer see them."""
        if self.used_rows is None:
            return self.parameters
        return {**self.parameters, "embedding": Parameter((self.used_rows, self.config.hidden_dim), "embedding")}

    def held_bytes(self) -> list[int]:
        """On each replica: weights, gradient sums and optimizer state."""
        footprints, optimizer = {}, OPTIMIZERS[self.settings.optimizer]
        if self.used_rows is not None:
            whole = self.parameters["embedding"]
            footprints[WHOLE] = Footprint(whole.shape, 4 * whole.size, gradient=0, state=0)
        for name, parameter in self.step_parameters.items():
            weight = parameter.size * _ITEM_BYTES[parameter.stored_dtype(self.dtype)]
            footprints[name] = Footprint(parameter.shape, weight, gradient=0, state=0)
            if parameter.trainable:
                state = sum(map(math.prod, optimizer.slot_shapes(parameter, self.config).values()))
                gradient = parameter.size * _ITEM_BYTES[parameter.gradient_dtype(self.sums_dtype)]
                footprints[name] = Footprint(parameter.shape, weight, gradient, 4 * state)
        return self.engine.will_hold(footprints, self.settings)

    def room(self) -> int:
        """What the fullest replica has left for a pass."""
        return min(capacity - held for capacity, held in zip(self.capacities, self.held_bytes(), strict=True))

    def pass_bytes(self, shape: Shape) -> int:
        config, remat = self.config, self.settings.remat
        source, target = shape.source_length, shape.target_length
        scores = config.heads * (shape.packed_rows * source**2 + shape.rows * target * (2 * source + target))
        if self.fused_attention:  # it keeps no scores, but its inputs and output on the padded grid
            scores = 2 * config.heads * config.head_dim * shape.rows * (source + target)
        dense = (shape.source_tokens + shape.target_tokens) * (4 * config.ffn_dim + 8 * config.hidden_dim)
        depth = config.encoder_layers + config.decoder_layers
        if not self.engine.on_gpu:
            # A checkpoint is written from a copy of the trained weights and their state, while training goes on.
            copy = 12 * sum(parameter.size for parameter in self.parameters.values() if parameter.trainable)
            return _CPU_VALUE_BYTES[self.dtype] * (2 if remat else depth) * (2 * scores + dense) + copy
        # Beside the values that are kept, one layer's are being worked on, which takes about as much as two.
        values = _VALUE_BYTES[self.dtype] * ((2 if remat else depth) + 2) * (2 * scores + dense)
        kernels = [parameter for parameter in self.parameters.values() if parameter.role in KERNEL_ROLES]
        # Trained kernels are cast. Under remat all kernels are stacked, and so are the gradients.
        copies = sum(kernel.size * (kernel.trainable + remat) for kernel in kernels)
        matrix = self.parameters["embedding" if config.tied else "output"]
        chunks = chunk_count(shape.target_tokens, config.vocab_size, config.hidden_dim, matrix.trainable)
        output = matrix.size * matrix.trainable + shape.target_tokens * config.vocab_size // chunks
        return int(values + _ITEM_BYTES[self.dtype] * copies + 4 * output)

    def _would_fit(self, changes: dict[str, Any], shape: Shape, correction: float) -> bool:
        changed = replace(self, settings=self.settings.model_copy(update=changes))
        if changes.get("optimizer") == "adafactor" or "lora_rank" in changes:
            changed = replace(changed, used_rows=None)
        if rank := changes.get("lora_rank"):
            adapter = Adapter(rank=rank, kernels=kernels_to_adapt(changed.settings, self.config))
            config = self.config.changed(adapter=adapter)
            changed = replace(changed, config=config, parameters=parameters_to_train(changed.settings, config))
        return changed.pass_bytes(shape) * correction * _REMEDY_MARGIN <= changed.room()

    def _remedy(self, shape: Shape, correction: float) -> str:
        options = [
            change
            for change in _REMEDIES
            if not change.items() <= self.settings.model_dump().items()
            and ("shard" not in change or len(self.capacities) > 1)
        ]
        remedies: list[str] = []
        for count in range(1, 4):
            for chosen in combinations(options, count):
                changes = {name: value for change in chosen for name, value in change.items()}
                if len(changes) == count and self._would_fit(changes, shape, correction):
                    words = (
                        flag(name) if value is True else f"{flag(name)} {value}" for name, value in changes.items()
                    )
                    remedies.append(" ".join(words))
            if remedies:
                break
        if not self.config.adapter and self._would_fit({"lora_rank": 16}, shape, correction):
            remedies.append("--lora-rank 16")
        length = 1 << (shape.source_length - 1).bit_length()
        while (length := length // 2) >= 64:
            if self._would_fit({}, one_example(length, shape.target_length), correction):
                remedies.append(f"--max-source-length {length}")
                break
        if remedies:
            return f"It should fit with {', or with '.join(remedies)}."
        return "No flag makes it fit: take a smaller model, or shrink this one with `t5-finetune vocab prune`."

    def check_for_training(self, max_source_length: int) -> None:
        """Before the variables are made, when the data's lengths are not known."""
        if self.engine.on_gpu and self.room() < _LEAST_ROOM:
            raise self.refusal(one_example(max_source_length, _USUAL_TARGET_LENGTH))

    def check_for_prediction(self) -> None:
        weights = 4 * sum(parameter.size for parameter in self.parameters.values())
        if self.engine.on_gpu and weights > min(self.capacities):
            device = self.engine.devices[self.capacities.index(min(self.capacities))]
            raise OutOfMemory(
                f"The model's weights take {gigabytes(weights)} of memory, and {device} has "
                f"{gigabytes(min(self.capacities))} free. Choose other --gpus, or --gpus none for the CPU."
            )

    def refusal(self, shape: Shape, correction: float = 1.0) -> OutOfMemory:
        """For a `shape` of one example. `correction` is how far the guess at its pass has proved too low."""
        rooms = [capacity - held for capacity, held in zip(self.capacities, self.held_bytes(), strict=True)]
        fullest = rooms.index(min(rooms))
        return OutOfMemory(
            f"Training does not fit in the memory of {self.engine.devices[fullest]}, which has "
            f"{gigabytes(self.capacities[fullest])} free. The weights, their gradients and the optimizer's state take "
            f"{gigabytes(self.held_bytes()[fullest])}, and one example of {shape.source_length:,} and "
            f"{shape.target_length:,} tokens takes about {gigabytes(self.pass_bytes(shape) * correction)} more. "
            f"{self._remedy(shape, correction)}"
        )
