"""The generator of (source_ids, target_ids)."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from t5_finetune.errors import UserError
from t5_finetune.text.tokenizers.base import Tokenizer


def epoch_order(count: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(count)


class DataGenerator:
    """Yields one example at a time, as two lists of ids with their special tokens and no padding.

    A pass is an epoch, in an order fixed by the seed and the epoch's number. A pass that is broken off does not
    count; to go on from where it stopped, give `state_dict()` to `load_state_dict`.
    """

    def __init__(
        self,
        pairs: Sequence[tuple[str, str]],
        tokenizer: Tokenizer,
        max_source_length: int = 512,
        max_target_length: int = 128,
        *,
        prefix: str = "",
        shuffle: bool = True,
        seed: int = 0,
    ) -> None:
        if min(max_source_length, max_target_length) <= len(tokenizer.wrap([])):
            raise UserError("max_source_length and max_target_length must leave room beside the special tokens.")
        self.pairs = pairs if hasattr(pairs, "__getitem__") else list(pairs)
        for number, pair in enumerate(self.pairs):
            if not isinstance(pair, tuple | list) or [isinstance(text, str) for text in pair] != [True, True]:
                raise UserError(f"Pair {number} is not two strings, (source, target): {pair!r:.100}")
        self.tokenizer, self.prefix, self.shuffle, self.seed = tokenizer, prefix, shuffle, seed
        self.max_source_length, self.max_target_length = max_source_length, max_target_length
        self._epoch = self._position = self._start = 0

    def with_pairs(self, pairs: Sequence[tuple[str, str]]) -> "DataGenerator":
        """A new generator with these settings."""
        lengths = self.max_source_length, self.max_target_length
        return DataGenerator(pairs, self.tokenizer, *lengths, prefix=self.prefix, shuffle=self.shuffle, seed=self.seed)

    def __len__(self) -> int:
        return len(self.pairs)

    def __getitem__(self, index: int) -> tuple[list[int], list[int]]:
        source, target = self.pairs[index]
        encode = self.tokenizer.encode
        return encode(self.prefix + source, self.max_source_length), encode(target, self.max_target_length)

    def __iter__(self) -> Iterator[tuple[list[int], list[int]]]:
        epoch, start = self._epoch, self._start
        order = epoch_order(len(self), self.seed, epoch) if self.shuffle else np.arange(len(self))
        for position in range(start, len(order)):
            self._position = position + 1
            yield self[int(order[position])]
        self._epoch, self._position, self._start = epoch + 1, 0, 0

    def state_dict(self) -> dict[str, int]:
        return {"seed": self.seed, "epoch": self._epoch, "position": self._position}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        self.seed, self._epoch = state["seed"], state["epoch"]
        self._position = self._start = state["position"]

    def to_dataset(self, batch_size: int = 32) -> Any:
        """A tf.data.Dataset of (source_ids, target_ids) batches, padded. Each pass over it is an epoch."""
        from t5_finetune.feed.dataset import to_dataset

        dataset = to_dataset(self, batch_size, None if self._start else len(self), self.tokenizer.pad_id)
        dataset.generator = self  # `fit` saves its prefix and lengths with the model
        return dataset
