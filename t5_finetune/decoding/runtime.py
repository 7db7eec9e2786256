"""What generation keeps of a model from one use to the next: programs, and what it has learned of shapes and memory."""

import math
import re
from collections.abc import Callable, Hashable
from functools import partial

import xxhash

from t5_finetune.decoding import programs
from t5_finetune.decoding.guessing import HitRate
from t5_finetune.decoding.search import Method, Vocabulary
from t5_finetune.decoding.shapes import CPU_COSTS, GPU_COSTS, BatchShape, EncoderShape, ShapeChooser
from t5_finetune.engines.base import Engine, Held, OutOfMemory, Program, Variables
from t5_finetune.model.t5 import T5


class Runtime:
    """It holds no memory on a device."""

    def __init__(self, engine: Engine, model: T5, weights: Variables) -> None:
        self.engine, self.model, self._weights = engine, model, weights
        self.replicas = len(engine.devices)
        self.costs = GPU_COSTS if engine.on_gpu else CPU_COSTS
        self.too_much = math.inf  # the least reckoning of a batch that did not fit
        self.hit_rate = HitRate()
        self.encoder_shapes = ShapeChooser[EncoderShape](self.costs.compiling / 2)
        self._batch_shapes: dict[Hashable, ShapeChooser[BatchShape]] = {}
        self._programs: dict[Hashable, Program] = {}

    def _program(self, key: Hashable, function: Callable, reads: str) -> Program:
        """It is given only the weights whose names match `reads`, since each one slows a call."""
        if key not in self._programs:
            weights = {name: variable for name, variable in self._weights.items() if re.match(reads, name)}
            self._programs[key] = self.engine.program(function, weights)
        return self._programs[key]

    def prepare(self, encoder_too: bool) -> Held:
        """The weights as they are now, in the form that the other programs take."""
        prepared, function = Held(), partial(programs.prepare, self.model, encoder_too)
        self._program(("prepare", encoder_too), function, "")([None] * self.replicas, prepared)
        return prepared

    def encode(self, layers_are_prepared: bool) -> Program:
        reads = r"(?!(en|de)coder\.\d)" if layers_are_prepared else r"(?!decoder\.\d)"
        return self._program(("encode", layers_are_prepared), partial(programs.encode, self.model), reads)

    def insert(self) -> Program:
        return self._program("insert", partial(programs.insert, self.model), "$")

    def advance(self, method: Method, vocabulary: Vocabulary) -> tuple[Program, ShapeChooser[BatchShape]]:
        masks = [mask.tobytes() for mask in (vocabulary.banned, vocabulary.sentinels) if mask is not None]
        key = method, xxhash.xxh3_64_intdigest(b"".join(masks)), vocabulary.first_sentinel
        function = partial(programs.advance, self.model, method, vocabulary)
        chooser = self._batch_shapes.setdefault(key, ShapeChooser(self.costs.compiling))
        return self._program(key, function, r"(?!(en|de)coder\.\d)"), chooser

    @property
    def compiled_shapes(self) -> int:
        batch_shapes = sum(len(chooser.compiled) for chooser in self._batch_shapes.values())
        return batch_shapes + len(self.encoder_shapes.compiled)

    def budget(self) -> float:
        return min(self.too_much - 1, *self.engine.free_bytes())

    def refusal(self, work: str, reckoned: int, error: OutOfMemory, remedy: str) -> OutOfMemory:
        free = min(self.engine.free_bytes())
        needed = error.needed if error.needed and error.needed > free else max(reckoned, free)
        return OutOfMemory(
            f"{work} needs about {needed / 1e9:.2f} GB of memory, and the fullest device has {free / 1e9:.2f} GB "
            f"beside the model. {remedy}"
        )
