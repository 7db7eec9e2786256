"""The one loop of generation: rows that have ended give their place to waiting texts.

Each shape is sized by a reckoning of its memory. One that proves too large harms nothing: its rows start again in a
smaller one, and since a search depends only on its request, they give the same tokens again.
"""

from collections import deque
from collections.abc import Iterable, Sequence
from itertools import islice

from t5_finetune.decoding.batch import RunningBatch
from t5_finetune.decoding.encoder import Encoder
from t5_finetune.decoding.memory import encoder_bytes, encoder_kernel_bytes
from t5_finetune.decoding.request import Request
from t5_finetune.decoding.runtime import Runtime
from t5_finetune.decoding.search import Method, Vocabulary
from t5_finetune.decoding.shapes import BatchShape, EncoderShape, encoder_length
from t5_finetune.decoding.sizing import Sizing
from t5_finetune.engines.base import Held, OutOfMemory

_STEPS = 4  # in one call. A row that has ended is idle until the call returns
_STEPS_WITH_NONE_WAITING = 8
_OUTPUTS_LEARNED_FROM = 8  # after one call
_REMEDY = "Lower --max-source-length, --max-length or --beams."


class PreparedModel:
    """The weights as they were when generation began. They take memory on the devices until `release`."""

    def __init__(self, runtime: Runtime) -> None:
        self.runtime, self._free = runtime, min(runtime.engine.free_bytes())
        self._weights: Held | None = None
        self._has_encoder = False
        self._encoder_bytes = encoder_kernel_bytes(runtime.model.config, runtime.model.dtype)

    @property
    def _with_encoder(self) -> bool:
        return 8 * self._encoder_bytes < min(self._free, self.runtime.too_much)

    @property
    def budget(self) -> float:
        """For what `memory.generation_bytes` counts."""
        return min(self._free - self._with_encoder * self._encoder_bytes, self.runtime.too_much - 1)

    @property
    def weights(self) -> Held:
        if self._weights is None:
            self._has_encoder = self._with_encoder
            self._weights = self.runtime.prepare(self._has_encoder)
        return self._weights

    def encoder(self) -> Encoder:
        weights = self.weights
        return Encoder(self.runtime, self.runtime.encode(self._has_encoder), weights)

    def release(self) -> None:
        if self._weights is not None:
            self._weights.value = None  # a traceback may still refer to it
        self._weights = None


class Scheduler:
    """For requests that share a method. `most_rows` of them run at once, over all replicas."""

    def __init__(self, model: PreparedModel, method: Method, vocabulary: Vocabulary, most_rows: int) -> None:
        self._model, self._runtime, self._beams, self._most_rows = model, model.runtime, method.beams, most_rows
        self._program, chooser = self._runtime.advance(method, vocabulary)
        self.sizing = Sizing(self._runtime, method.beams, chooser)
        self.waiting: deque[Request] = deque()
        self._batch: RunningBatch | None = None
        self._trying = 0  # the reckoning of the work in hand

    @property
    def running(self) -> list[Request]:
        return list(self._batch.running) if self._batch else []

    def drop_cancelled(self) -> set[Request]:
        dropped = {request for request in [*self.running, *self.waiting] if request.cancelled}
        self.waiting = deque(request for request in self.waiting if request not in dropped)
        for request in dropped.intersection(self.running):
            assert self._batch is not None
            self._batch.release(request)
        return dropped

    def release(self) -> None:
        """Give the batch's memory back. Its rows wait again."""
        self._start_again(self.running)
        self._batch = None

    def close(self) -> None:
        """Leave nothing on the devices."""
        self.release()
        self._model.release()

    def _start_again(self, requests: Iterable[Request]) -> None:
        for request in reversed(list(requests)):
            request.position = 0
            self.waiting.appendleft(request)

    def _reshape(self, shape: BatchShape) -> RunningBatch:
        if self._batch and self._batch.shape.has_pools_of(shape):
            self._batch.shape = shape
        else:
            saved, self._batch = self._batch.save() if self._batch else [], None
            try:
                self._batch = RunningBatch(self._runtime, self._beams, shape, saved)
            finally:
                kept = set(self.running)
                self._start_again(row.request for row in saved if row.request not in kept)
        return self._batch

    def encoder_shape(self, requests: Sequence[Request]) -> EncoderShape:
        """That these would be encoded in first, given the memory."""
        return self._model.encoder().choose(requests, len(requests), lambda shape: True)

    def _encode(self, admitted: Sequence[Request], batch_bytes: int) -> None:
        """Texts that are still waiting fill the room that these leave in the encoder's rows."""
        encoder, config = self._model.encoder(), self._runtime.model.config

        def reckon(shape: EncoderShape) -> int:
            one_source = EncoderShape(1, encoder_length(len(requests[0].source)))
            return batch_bytes + encoder_bytes(config, shape) - encoder_bytes(config, one_source)

        while requests := [request for request in admitted if request.encoded is None]:
            requests += [request for request in islice(self.waiting, self._most_rows) if request.encoded is None]
            shape = encoder.choose(requests, len(self.waiting), lambda shape: reckon(shape) <= self._model.budget)
            self._trying = max(batch_bytes, reckon(shape))
            encoder.run(requests, shape)
        self._trying = batch_bytes

    def _step(self, requests: Sequence[Request], steps: int) -> list[Request]:
        longest = max(len(request.source) for request in requests)

        def fits(shape: BatchShape) -> bool:
            return self.sizing.reckon(shape, longest) <= self._model.budget

        current = self._batch.shape if self._batch else None
        if not fits(self.sizing.ideal(requests[:1], steps)):
            requests, longest = requests[:1], len(requests[0].source)
        running = min(len(self.running), len(requests))
        shape = self.sizing.choose(current, requests, running, len(self.waiting), steps, fits)
        self._trying = self.sizing.reckon(shape, longest)
        prepared, batch, steps = self._model.weights, self._reshape(shape), shape.steps_of(steps)
        self._start_again(reversed(batch.make_room(steps)))
        admitted = []
        while self.waiting and len(batch.running) < len(requests) and batch.admit(self.waiting[0]):
            admitted.append(self.waiting.popleft())
        if admitted:
            self._encode(admitted, self._trying)
            batch.insert(admitted, prepared)
        advanced = batch.advance(self._program, steps, prepared)
        self.sizing.chooser.add(shape)
        for request in islice((request for request in advanced if request.ended), _OUTPUTS_LEARNED_FROM):
            self._runtime.hit_rate.learn(request.source, request.outputs[0])
        return advanced

    def step(self) -> list[Request]:
        """Fill the free rows and take a few steps. Returns the requests that took them."""
        running = self.running
        requests = [*running, *islice(self.waiting, self._most_rows - len(running))]
        if not requests:
            return []
        steps = _STEPS if self.waiting else _STEPS_WITH_NONE_WAITING
        try:
            return self._step(requests, steps)
        except OutOfMemory as error:
            failure = OutOfMemory(needed=error.needed)  # the traceback would keep the batch's memory
        first = requests[0]
        least = self.sizing.reckon(self.sizing.ideal([first], steps), len(first.source))
        self.close()
        if self._trying <= least:
            raise self._refusal(len(first.source), least, failure)
        self._runtime.too_much = min(self._runtime.too_much, self._trying)
        return []

    def _refusal(self, source_length: int, reckoned: int, error: OutOfMemory) -> OutOfMemory:
        return self._runtime.refusal(f"Generating for one text of {source_length:,} tokens", reckoned, error, _REMEDY)

    def warm_up(self, shape: BatchShape, encoder_shapes: Sequence[EncoderShape], longest: int) -> None:
        """Compile the programs for these shapes, and raise OutOfMemory unless they fit. No row may be running.

        `longest` is the longest source that they are for. An encoder's shape of several rows is left out if too large.
        """
        config = self._runtime.model.config
        room = self._model.budget - self.sizing.reckon(shape, longest)
        try:
            prepared = self._model.weights
            self._reshape(shape).insert([], prepared)
            for encoder_shape in encoder_shapes:
                if encoder_shape.rows == 1 or encoder_bytes(config, encoder_shape) <= room:
                    self._model.encoder().run([], encoder_shape)
            self._reshape(shape).advance(self._program, 1, prepared)
            self.sizing.chooser.add(shape)
            return
        except OutOfMemory as error:
            failure = OutOfMemory(needed=error.needed)
        self.close()
        raise self._refusal(longest, self.sizing.reckon(shape, longest), failure)
