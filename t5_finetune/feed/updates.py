"""What the trainer consumes: the examples of one update after another, from any place in the data."""

from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any, NamedTuple, Protocol

import numpy as np

from t5_finetune.feed.balance import balanced
from t5_finetune.feed.encoded import EncodedPairs
from t5_finetune.feed.examples import Example
from t5_finetune.feed.generator import epoch_order


class Update(NamedTuple):
    examples: list[Example]
    position: Any = None  # JSON that makes `Feed.updates` go on after this update
    epochs: float = 0.0  # done after this update; a whole number exactly when it ends one


class Feed(Protocol):
    lengths: np.ndarray  # [examples, 2] of the data or of a sample, for planning shapes
    longest: tuple[int, int]
    steps_per_epoch: int | None
    is_balanced: bool

    def updates(self, position: Any) -> Iterator[Update]:
        """Without end. A position of None is the beginning."""


class Ingredient(NamedTuple):
    """One file's part in the mix."""

    pairs: EncodedPairs
    rows: np.ndarray
    weight: float = 1.0

    @property
    def per_epoch(self) -> int:
        return max(1, round(self.weight * len(self.rows)))


class PairFeed:
    """The chosen rows of tokenized files, shuffled together.

    Unless updates are balanced, one file of weight 1 comes in the generator's order.
    """

    def __init__(self, mix: Sequence[Ingredient], batch_size: int, seed: int, is_balanced: bool = False) -> None:
        self._mix, self._batch_size, self._seed = mix, batch_size, seed
        self.is_balanced = is_balanced
        self._starts = np.cumsum([0, *(len(part.pairs) for part in mix)])
        self._size = sum(part.per_epoch for part in mix)
        self.lengths = np.concatenate([part.pairs.lengths[self._rows(part, 0)] for part in mix])
        self.longest = tuple(np.max([part.pairs.lengths[part.rows].max(axis=0) for part in mix], axis=0).tolist())
        self.steps_per_epoch: int | None = -(-self._size // batch_size)

    def _rows(self, part: Ingredient, epoch: int) -> np.ndarray:
        """An epoch goes on round the file from where the last one stopped, so that every row has its turn."""
        if part.per_epoch == len(part.rows):
            return part.rows
        turns = np.arange(epoch * part.per_epoch, (epoch + 1) * part.per_epoch) % len(part.rows)
        return np.random.default_rng(self._seed).permutation(part.rows)[turns]

    def _example(self, index: int) -> Example:
        file = int(np.searchsorted(self._starts, index, side="right")) - 1
        return self._mix[file].pairs[index - self._starts[file]]

    def updates(self, position: Any) -> Iterator[Update]:
        first_epoch, first = position or (0, 0)
        for epoch in count(first_epoch):
            rows = [
                (start + self._rows(part, epoch)).astype(np.uint32)
                for start, part in zip(self._starts, self._mix, strict=False)
            ]
            order = np.concatenate(rows)[epoch_order(self._size, self._seed, epoch)]
            del rows
            if self.is_balanced:
                tokens = np.concatenate([part.pairs.lengths.sum(axis=1, dtype=np.int32) for part in self._mix])
                order = order[balanced(tokens[order], self._batch_size)]
                del tokens
            for start in range(first if epoch == first_epoch else 0, self._size, self._batch_size):
                end = min(start + self._batch_size, self._size)
                examples = [self._example(index) for index in order[start:end]]
                yield Update(examples, [epoch, end], epoch + end / self._size)
