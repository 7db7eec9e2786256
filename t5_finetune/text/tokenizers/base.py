"""What the rest of the program knows of a tokenizer."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import ClassVar

import numpy as np
import xxhash

UNKNOWN = "\ufffc"  # stands for an unknown token in decoded text, until it is restored or dropped


class Tokenizer(ABC):
    file_name: ClassVar[str]
    keeps_spacing: ClassVar[bool]
    vocab_size: int
    start_id: int  # the decoder's first input
    end_id: int
    unknown_id: int
    opening: list[int]  # ids that begin every encoded text
    sentinel_ids: list[int]  # for span corruption, in the order of use
    unwritten_ids: list[int]  # never generated

    def __init__(self, data: bytes) -> None:
        self.data = data

    def __reduce__(self) -> tuple[type, tuple[bytes]]:
        return type(self), (self.data,)

    @property
    def fingerprint(self) -> str:
        return xxhash.xxh3_64_hexdigest(self.data)

    def save(self, folder: Path) -> None:
        (folder / self.file_name).write_bytes(self.data)

    @abstractmethod
    def ids(self, text: str) -> list[int]:
        """Without special tokens."""

    def ids_of_all(self, texts: Sequence[str]) -> list[np.ndarray]:
        """`ids` of each text. A tokenizer may be faster so, given some thousands of characters."""
        return [np.array(self.ids(text), np.int32) for text in texts]

    @abstractmethod
    def text(self, ids: Sequence[int]) -> str:
        """Without special tokens, and with UNKNOWN for each unknown one."""

    @abstractmethod
    def fold(self, character: str) -> str:
        """What a character comes back as: "" if it is dropped, UNKNOWN if the vocabulary lacks it."""

    def unwritten(self, model_vocab_size: int) -> np.ndarray:
        """A mask of the model's tokens that are never generated: sentinels, and rows that stand for no text."""
        numbers = np.arange(model_vocab_size)
        return (numbers >= self.vocab_size) | np.isin(numbers, self.unwritten_ids)

    def _room(self, max_length: int | None) -> int | None:
        return max_length and max_length - len(self.opening) - 1

    def wrap(self, ids: list[int], max_length: int | None = None) -> list[int]:
        """Add the special tokens. A text that is cut keeps its end token."""
        return [*self.opening, *ids[: self._room(max_length)], self.end_id]

    def wrap_all(self, texts: Iterable[np.ndarray], max_length: int | None = None) -> list[np.ndarray]:
        opening, end = np.split(np.array(self.wrap([]), np.int32), [-1])
        return [np.concatenate([opening, ids[: self._room(max_length)], end]) for ids in texts]

    def encode(self, text: str, max_length: int | None = None) -> list[int]:
        return self.wrap(self.ids(text), max_length)

    def decode(self, ids: Iterable[int], source: str | None = None) -> str:
        """With `source`, what tokenizing loses (capitals, spacing, width, unknown characters) is taken from it."""
        from t5_finetune.text.tokenizers.restore import restore

        return restore(self.text([int(token) for token in ids]), source or "", self)
