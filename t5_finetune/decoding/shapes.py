"""Chooses the shape of each batch of texts: one that fits in memory, wastes little, and is seldom a new one."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

from t5_finetune.feed.planner import round_up


class BatchShape(NamedTuple):
    """On one replica."""

    rows: int
    length: int


class Costs(NamedTuple):
    """Each is counted in the source tokens that would take as long."""

    compiling: int
    one_call: int


CPU_COSTS, GPU_COSTS = Costs(30_000, 2_000), Costs(3_000_000, 30_000)


def _halved(rows: int) -> int:
    """The greatest power of two below `rows`."""
    return 1 << ((rows - 1).bit_length() - 1)


def padded_length(length: int) -> int:
    return max(32, round_up(length, 2 if length < 128 else 3))


class ShapeChooser:
    """For one way of decoding. It remembers the shapes that have been compiled."""

    def __init__(self, replicas: int, costs: Costs) -> None:
        self._replicas, self._costs = replicas, costs
        self._compiled: set[BatchShape] = set()
        self._waste: Counter[BatchShape] = Counter()  # what each shape's absence has cost so far

    def _ideal(self, lengths: Sequence[int], most_rows: int, fits: Callable[[BatchShape], bool]) -> BatchShape:
        length = padded_length(lengths[0])
        rows = min(most_rows, 1 << (-(-len(lengths) // self._replicas) - 1).bit_length())
        while rows > 1:
            taken = lengths[: rows * self._replicas]
            # A few long texts get a batch of their own, if padding the others would take longer than compiling it.
            padding = (len(taken) * lengths[0] - sum(taken)) / self._replicas
            if fits(BatchShape(rows, length)) and padding <= self._costs.compiling:
                break
            rows = _halved(rows)
        return BatchShape(rows, length)

    def choose(self, lengths: Sequence[int], most_rows: int, fits: Callable[[BatchShape], bool]) -> BatchShape:
        """For the first of the texts that are left, whose `lengths` fall. It has one row if nothing else fits."""
        ideal = self._ideal(lengths, most_rows, fits)

        def cost(shape: BatchShape) -> int:
            """Of as many texts as the ideal shape holds."""
            return -(-ideal.rows // shape.rows) * (shape.rows * shape.length + self._costs.one_call)

        usable = [shape for shape in self._compiled if shape.length >= lengths[0] and fits(shape)]
        best = min(usable, key=cost, default=ideal)
        self._waste[ideal] += (cost(best) - cost(ideal)) * min(best.rows, ideal.rows) // ideal.rows
        if self._waste[ideal] > self._costs.compiling:
            best = ideal
        self._compiled.add(best)
        return best
