"""Chooses a few compiled shapes for a data set, and deals each update's examples into them.

The loss is a sum, so an update may be split over replicas and passes in any way. The rare update that is too big
for the largest shape takes one more pass: memory never exceeds what was planned, and nothing compiles in the middle
of a run.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from t5_finetune.feed.examples import Example, lengths_of, without_start
from t5_finetune.feed.layout import Microbatch, Shape, lay_out, pack
from t5_finetune.model.batch import Batch
from t5_finetune.model.config import ModelConfig

_COVERED = 0.99  # of updates fit the largest shape
_WORTH_A_SHAPE = 0.93  # of the next larger one's tokens
_SIMULATED_UPDATES = 200
_SORTED_LENGTHS = 100_000


class Workload(NamedTuple):
    lengths: np.ndarray  # [examples, 2], of the data or of a sample
    batch_size: int
    steps: int | None = None  # None if the run's length is not known
    longest: Sequence[int] = (1, 1)  # bounds the lengths that a sample may lack
    is_balanced: bool = False  # whether updates are made by `feed.balance`


class Pass(NamedTuple):
    shape: Shape
    microbatches: list[Microbatch]  # one for each replica


def round_up(value: float, precision: int = 5) -> int:
    """Up to a multiple of 8 with few significant bits, so that like data sets share cached programs."""
    unit = max(8, 2 ** (int(value).bit_length() - precision))
    return int(-(-max(value, 1) // unit) * unit)


def padded_lengths(lengths: np.ndarray, longest: Sequence[int]) -> list[int]:
    """Of attention's grid, for sources and for targets."""
    return [round_up(most, 4) for most in np.maximum(lengths.max(axis=0), longest)]


def _deal(lengths: np.ndarray, count: int, shape: Shape) -> list[Microbatch] | None:
    """Longest first, each example to the emptiest of `count` microbatches that has room; None if one finds no room."""
    chosen: list[list[int]] = [[] for _ in range(count)]
    sources, targets = [0] * count, [0] * count
    pairs = lengths.tolist()
    for number in np.argsort(-lengths.sum(axis=1), kind="stable").tolist():
        source, target = pairs[number]
        with_room = [
            place
            for place in range(count)
            if len(chosen[place]) < shape.rows
            and sources[place] + source <= shape.source_tokens
            and targets[place] + target <= shape.target_tokens
        ]
        if not with_room:
            return None
        emptiest = min(with_room, key=lambda place: sources[place] + targets[place])
        chosen[emptiest].append(number)
        sources[emptiest] += source
        targets[emptiest] += target
    return [Microbatch(numbers, pack(lengths[numbers, 0], shape.source_length)) for numbers in chosen]


def _packed_rows(microbatches: list[Microbatch], shape: Shape) -> int:
    last_start = max(int(microbatch.packed_starts.max(initial=0)) for microbatch in microbatches)
    return last_start // shape.source_length + 1


def _simulated_updates(lengths: np.ndarray, batch_size: int, is_balanced: bool) -> np.ndarray:
    """[updates, examples, 2]."""
    count = min(_SIMULATED_UPDATES, max(20, 50_000 // batch_size))
    random = np.random.default_rng(0)
    places = random.random((count, batch_size))  # as shares of the way through the data
    if is_balanced:
        sample = lengths[random.integers(len(lengths), size=_SORTED_LENGTHS)]
        places, lengths = (places + np.arange(batch_size)) / batch_size, sample[np.argsort(sample.sum(axis=1))]
    return lengths[(places * len(lengths)).astype(int)]


class Planner:
    def __init__(
        self,
        lengths: np.ndarray,
        batch_size: int,
        replicas: int,
        accumulate: int = 1,
        shapes: int = 1,
        longest: Sequence[int] = (1, 1),
        is_balanced: bool = False,
    ) -> None:
        """`lengths` is [examples, 2], of the data or of a sample; `longest` bounds what the sample may lack."""
        self.replicas, self.accumulate = replicas, accumulate
        count = replicas * accumulate
        rows = -(-batch_size // count)
        source_length, target_length = padded_lengths(lengths, longest)
        full = Shape(rows, source_length, target_length, rows * source_length, rows * target_length, rows)
        needs = []
        for update in _simulated_updates(lengths, batch_size, is_balanced):
            microbatches = _deal(update, count, full) or []
            tokens = np.max([update[microbatch.numbers].sum(axis=0) for microbatch in microbatches], axis=0)
            needs.append([*tokens, _packed_rows(microbatches, full)])
        sources, targets, packed = np.transpose(needs)
        # Targets are the lesser cost, so all shapes have the same room for them.
        target_tokens = max(target_length, round_up(np.quantile(targets, _COVERED)))
        levels = np.quantile(sources, np.linspace(0, _COVERED, shapes + 1)[1:])
        capacities: list[int] = []
        for room in (max(source_length, round_up(level, 6)) for level in reversed(levels)):
            if not capacities or room < _WORTH_A_SHAPE * capacities[0]:
                capacities.insert(0, room)
        self.shapes = [
            full._replace(
                source_tokens=room, target_tokens=target_tokens, packed_rows=int(packed[sources <= room].max())
            )
            for room in capacities
        ]

    def holds(self, lengths: np.ndarray) -> bool:
        """False only for a user's own stream, whose sample did not show its longest examples."""
        shape = self.shapes[0]
        return bool((lengths <= (shape.source_length, shape.target_length)).all())

    def passes(self, lengths: np.ndarray) -> list[Pass]:
        if not self.holds(lengths):
            raise ValueError("An example is longer than the planned shapes.")
        count = self.accumulate
        while True:
            for shape in self.shapes:
                dealt = _deal(lengths, count * self.replicas, shape)
                if dealt and _packed_rows(dealt, shape) <= shape.packed_rows:
                    groups = [dealt[start : start + self.replicas] for start in range(0, len(dealt), self.replicas)]
                    return [Pass(shape, group) for group in groups if any(part.numbers for part in group)]
            count += 1

    def batches(
        self,
        examples: Sequence[Example],
        config: ModelConfig,
        seed: int = 0,
        step: int = 0,
        replicas: slice = slice(None),
    ) -> list[list[Batch]]:
        """For each pass of an update, a batch for each of these replicas."""
        examples = without_start(examples, config)
        return [
            [lay_out(examples, microbatch, shape, config, seed, step) for microbatch in microbatches[replicas]]
            for shape, microbatches in self.passes(lengths_of(examples))
        ]
