"""The loss on held-out examples. Each batch is sized by a reckoning of its memory, and made smaller if it fails."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from t5_finetune.decoding.memory import loss_bytes
from t5_finetune.decoding.runtime import Runtime
from t5_finetune.decoding.shapes import EncoderShape
from t5_finetune.engines.base import OutOfMemory, Variables
from t5_finetune.feed.balance import shuffled_batches
from t5_finetune.feed.examples import Example, lengths_of
from t5_finetune.feed.layout import empty_batch
from t5_finetune.feed.planner import Planner
from t5_finetune.model.batch import Totals
from t5_finetune.model.objective import Objective

Examples = Sequence[Example]


class Batching(NamedTuple):
    size: int  # over all replicas
    planner: Planner


class HeldOutLoss:
    def __init__(self, runtime: Runtime, weights: Variables) -> None:
        self._runtime, self._config = runtime, runtime.model.config
        self._program = runtime.engine.replicate(Objective(runtime.model).totals, weights)

    def reckon(self, batching: Batching) -> int:
        return loss_bytes(self._config, self._runtime.model.dtype, batching.planner.shapes[0])

    def _that_fits(self, lengths: np.ndarray, batch_size: int) -> Batching:
        size, replicas = min(batch_size, len(lengths)), self._runtime.replicas
        while True:
            batching = Batching(size, Planner(lengths, size, replicas, is_balanced=True))
            if size <= replicas or self.reckon(batching) <= self._runtime.budget():
                return batching
            size = -(-size // 2)

    def _cost(self, lengths: np.ndarray, batching: Batching) -> float:
        """The decoder is taken to cost as much as the encoder."""
        shape = batching.planner.shapes[0]
        batches = max(len(lengths) / batching.size, lengths[:, 0].sum() / shape.source_tokens / self._runtime.replicas)
        encoder_shape = EncoderShape(shape.packed_rows, shape.source_length)
        return 2 * batches * self._runtime.costs.encoding(self._config, encoder_shape)

    def plan(self, tasks: Sequence[Examples], batch_size: int) -> list[Batching]:
        """The tasks share one program, except any for which another would save more time than it takes to compile."""
        lengths = [lengths_of(examples) for examples in tasks]
        shared = self._that_fits(np.concatenate(lengths), batch_size)
        batchings = []
        for own_lengths in lengths:
            own = self._that_fits(own_lengths, batch_size) if len(tasks) > 1 else shared
            saving = self._cost(own_lengths, shared) - self._cost(own_lengths, own)
            batchings.append(own if saving > self._runtime.costs.compiling else shared)
        return batchings

    def warm_up(self, batching: Batching) -> None:
        self._program([empty_batch(batching.planner.shapes[0], self._config)] * self._runtime.replicas)

    def _totals(self, examples: Examples, batching: Batching) -> Totals:
        sums = np.zeros(len(Totals._fields))
        for group in shuffled_batches(examples, batching.size, is_balanced=True):
            for batches in batching.planner.batches(group, self._config):
                sums += np.sum(self._program(batches), axis=0)
        return Totals(*sums.tolist())

    def _figures(self, examples: Examples, batching: Batching) -> dict[str, float]:
        lengths = lengths_of(examples)
        while True:
            try:
                totals = self._totals(examples, batching)
                return {"loss": totals.loss / totals.tokens, "accuracy": totals.correct / totals.tokens}
            except OutOfMemory as error:
                if batching.size <= self._runtime.replicas:
                    work = "The loss of one example of {:,} and {:,} tokens".format(*lengths.max(axis=0))
                    remedy = "Lower --max-source-length or --max-target-length."
                    raise self._runtime.refusal(work, self.reckon(batching), error, remedy) from error
                self._runtime.too_much = self.reckon(batching)
            batching = self._that_fits(lengths, -(-batching.size // 2))

    def __call__(self, tasks: Sequence[Examples], batch_size: int) -> list[dict[str, float]]:
        """For each task, the mean over all target tokens, and the share of them that is predicted right."""
        return list(map(self._figures, tasks, self.plan(tasks, batch_size)))
