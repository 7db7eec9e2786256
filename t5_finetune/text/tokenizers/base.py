"""What the rest of the program knows of a tokenizer."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import xxhash
from pydantic import BaseModel

from t5_finetune.errors import UserError
from t5_finetune.text.scripts import WIDE
from t5_finetune.text.tokenizers.restore import UNKNOWN, UNTRAINED, Habits, restore

OPTIONS_FILE = "t5_finetune_tokenizer.json"


class Options(BaseModel, frozen=True, extra="forbid", defer_build=True):
    """What a tokenizer's file has no place for."""

    # These decide ids.
    added: dict[str, int] = {}  # tokens that a vocab.txt's tokenizer finds whole in a text
    transformers_class: str = ""  # the class of Transformers that a tokenizer.json is run as, if not as it is
    split_special_tokens: bool = False
    # These do not.
    pad_id: int = 0
    clean_up: bool = False  # Transformers' clean_up_tokenization_spaces
    starting_rows: dict[int, list[int]] = {}  # for each token that we added: the ids whose mean row it starts from
    target_specials: list[str] = []  # sentinels and other special tokens that the training targets held
    habits: Habits | None = None


def check_text(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise UserError(
            f"A text holds U+{ord(text[error.start]):04X}, a lone surrogate, which is not a character. It was "
            f"probably decoded with the wrong encoding: {text[max(0, error.start - 30) : error.start + 10]!r}"
        ) from None


class Tokenizer(ABC):
    file_name: ClassVar[str]
    keeps_spacing: bool = True
    vocab_size: int
    pad_id: int = 0
    start_id: int  # the decoder's first input, unless the model names another
    end_id: int
    unknown_id: int
    opening: list[int]  # ids that begin every encoded text
    sentinels: dict[str, int]  # as they are typed in a text, in the order of use

    def __init__(self, data: bytes, options: Options | None = None) -> None:
        self.data, self.options = data, options or Options()
        self._round_trips: dict[str, str] = {}

    def __reduce__(self) -> tuple[type, tuple[bytes, Options]]:
        return type(self), (self.data, self.options)

    @property
    def identity(self) -> bytes:
        """All that decides the ids of a text."""
        deciding = {"added", "transformers_class", "split_special_tokens"}
        options = self.options.model_dump_json(include=deciding, exclude_defaults=True)
        return self.data if options == "{}" else self.data + options.encode()

    @property
    def fingerprint(self) -> str:
        return xxhash.xxh3_64_hexdigest(self.identity)

    def files(self) -> dict[str, bytes]:
        options = self.options.model_dump_json(exclude_defaults=True)
        return {self.file_name: self.data} | ({} if options == "{}" else {OPTIONS_FILE: options.encode()})

    def save(self, folder: Path) -> None:
        for name, data in self.files().items():
            (folder / name).write_bytes(data)

    def with_options(self, **changes: Any) -> Self:
        """A copy with other values for options that do not decide ids."""
        changed = object.__new__(type(self))
        vars(changed).update(vars(self), options=self.options.model_copy(update=changes))
        return changed

    @abstractmethod
    def ids(self, text: str) -> list[int]:
        """Without the opening and end tokens."""

    def ids_of_all(self, texts: Sequence[str]) -> list[np.ndarray]:
        return [np.array(self.ids(text), np.int32) for text in texts]

    @abstractmethod
    def text(self, ids: Sequence[int]) -> str:
        """What restoration starts from: no special tokens but sentinels, and UNKNOWN for each unknown token."""

    def plain_text(self, ids: Sequence[int]) -> str:
        """The tokenizer's text, with nothing restored."""
        return self.text([number for number in ids if number != self.unknown_id])

    def extended(self, characters: Sequence[str], tokens: Sequence[str], sentinels: bool) -> "Tokenizer":
        """A tokenizer that also has these characters and tokens, and with `sentinels` reads those in a text.

        Every token keeps its id, and new ones follow.
        """
        raise UserError(f"{type(self).__name__} takes no new tokens.")

    def round_trip(self, character: str) -> str:
        """What a character comes back as: "" if it is dropped, UNKNOWN if the vocabulary lacks it."""
        if character not in self._round_trips:
            ids = self.ids(character)
            self._round_trips[character] = UNKNOWN if self.unknown_id in ids else "".join(self.text(ids).split())
        return self._round_trips[character]

    @property
    def sentinel_ids(self) -> list[int]:
        return list(self.sentinels.values())

    @property
    def reads_sentinels(self) -> bool:
        """Whether a sentinel that is typed in a text becomes its token."""
        return all(self.ids(name) == [number] for name, number in self.sentinels.items())

    def special_tokens(self) -> list[str]:
        """Tokens that an output shows only if the task uses them."""
        return list(self.sentinels)

    def hidden_ids(self) -> set[int]:
        """The tokens that decoding leaves out."""
        return {self.pad_id, self.unknown_id, *self.opening}

    def uses_sentinels(self, source_ids: Iterable[int]) -> bool:
        """Whether an output for this source may hold sentinels: if the source does, or the training targets did."""
        in_targets = not self.sentinels.keys().isdisjoint(self.options.target_specials)
        return in_targets or not set(self.sentinels.values()).isdisjoint(source_ids)

    def unwritten(self, model_vocab_size: int, sentinels: bool = False) -> np.ndarray:
        """A mask of the tokens that are never generated: rows that stand for no text, and sentinels unless allowed."""
        mask = np.arange(model_vocab_size) >= self.vocab_size
        mask[[number for number in self.sentinel_ids if number < model_vocab_size]] = not sentinels
        return mask

    def _room(self, max_length: int | None) -> int | None:
        return max_length and max_length - len(self.opening) - 1

    def wrap(self, ids: list[int], max_length: int | None = None) -> list[int]:
        """Add the opening and end tokens. A text that is cut keeps its end token."""
        return [*self.opening, *ids[: self._room(max_length)], self.end_id]

    def wrap_all(self, texts: Iterable[np.ndarray], max_length: int | None = None) -> list[np.ndarray]:
        opening, end = np.split(np.array(self.wrap([]), np.int32), [-1])
        return [np.concatenate([opening, ids[: self._room(max_length)], end]) for ids in texts]

    def encode(self, text: str, max_length: int | None = None) -> list[int]:
        return self.wrap(self.ids(text), max_length)

    def decode(self, ids: Iterable[int], source: str | None = None) -> str:
        """With `source`, what tokenizing loses (capitals, spacing, width, unknown characters) is restored."""
        numbers = [int(number) for number in ids]
        restored = None if source is None else self._restored(self.text(numbers), source)
        return self.plain_text(numbers) if restored is None else restored

    def _restored(self, text: str, source: str) -> str | None:
        habits = self.options.habits
        if habits is None:
            # SentencePiece takes little from other languages than Chinese, so only unknown characters are restored.
            habits = Habits() if self.keeps_spacing and not WIDE.search(text) else UNTRAINED
        if self.keeps_spacing and not (habits.spellings or habits.evidence or UNKNOWN in text):
            return None
        return restore(text, source, self.round_trip, habits, self.keeps_spacing)
