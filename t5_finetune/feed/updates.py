"""What the trainer consumes: the examples of one update after another, from any place in the data."""

from collections.abc import Iterable, Iterator
from itertools import count, islice
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

from t5_finetune.feed.encoded import EncodedPairs
from t5_finetune.feed.generator import epoch_order
from t5_finetune.feed.layout import Example

Item = TypeVar("Item")


class Update(NamedTuple):
    examples: list[Example]
    position: Any = None  # JSON that makes `Feed.updates` go on after this update
    epochs: float = 0.0  # done after this update; a whole number exactly when it ends one


class Feed(Protocol):
    lengths: np.ndarray  # [examples, 2] of the data or of a sample, for planning shapes
    longest: tuple[int, int]
    steps_per_epoch: int | None

    def updates(self, position: Any) -> Iterator[Update]:
        """Without end. A position of None is the beginning."""


def batched(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    iterator = iter(items)
    while batch := list(islice(iterator, size)):
        yield batch


class PairFeed:
    """The chosen rows of a tokenized file, in the generator's order."""

    def __init__(self, pairs: EncodedPairs, rows: np.ndarray, batch_size: int, seed: int) -> None:
        self._pairs, self._rows, self._batch_size, self._seed = pairs, rows, batch_size, seed
        self.lengths, self.longest = pairs.lengths[rows], (1, 1)
        self.steps_per_epoch: int | None = -(-len(rows) // batch_size)

    def updates(self, position: Any) -> Iterator[Update]:
        first_epoch, first = position or (0, 0)
        size = len(self._rows)
        for epoch in count(first_epoch):
            order = self._rows[epoch_order(size, self._seed, epoch)]
            for start in range(first if epoch == first_epoch else 0, size, self._batch_size):
                end = min(start + self._batch_size, size)
                yield Update([self._pairs[row] for row in order[start:end]], [epoch, end], epoch + end / size)
