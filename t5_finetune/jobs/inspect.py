"""What a run would read from a file."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from t5_finetune.feed.encoded import Encoder, encode_files
from t5_finetune.feed.survey import SIDES, describe, survey
from t5_finetune.model.config import SIZES
from t5_finetune.settings.data import Input, Lengths, Reading
from t5_finetune.settings.jobs import Inspect
from t5_finetune.text.reading.pairs import PairFile, readable_again
from t5_finetune.text.tokenizers.adapt import unwritable_note
from t5_finetune.text.tokenizers.base import Tokenizer
from t5_finetune.weights.load import find_tokenizer, saved_settings


@dataclass(frozen=True)
class Inspection:
    figures: dict[str, Any]
    valid: dict[str, Any] | None  # the second file's
    unit: str  # of the lengths: tokens or characters

    @property
    def rows(self) -> int:
        return self.figures["rows"]

    def _without_detail(self, figures: dict[str, Any]) -> dict[str, Any]:
        sides = {side: {name: value for name, value in figures[side].items() if name != "histogram"} for side in SIDES}
        if self.unit != "tokens":
            sides = {side: found | dict.fromkeys(("limit", "cut", "unknown")) for side, found in sides.items()}
        return figures | sides

    def as_dict(self) -> dict[str, Any]:
        found = self._without_detail(self.figures) | {"unit": self.unit}
        return found | ({"valid": self._without_detail(self.valid)} if self.valid else {})

    def __str__(self) -> str:
        return "\n".join(describe(figures, self.unit) for figures in (self.figures, self.valid) if figures)


class _Characters(Tokenizer):
    """Counts characters, where no model says what a token is."""

    vocab_size = 1
    unknown_id = -1

    def ids(self, text: str) -> list[int]:
        return [0] * len(text)

    def wrap(self, ids: list[int], max_length: int | None = None) -> list[int]:
        return ids[:1]

    def text(self, ids: Sequence[int]) -> str:
        return ""


def inspect(settings: Inspect) -> Inspection:
    data = [readable_again(item) for item in (settings.file, settings.valid) if item is not None]
    saved = saved_settings(settings.model) if settings.model else None
    model_input = saved[0] if saved else Input()
    files = [PairFile(item, Reading.of(settings), templates=model_input.templates(settings.task)) for item in data]
    lengths = Lengths.parse(model_input.lengths() | Lengths.given_in(settings))
    named = settings.tokenizer or (None if settings.model in SIZES else settings.model)
    tokenizer, unit = (find_tokenizer(named), "tokens") if named else (_Characters(b""), "characters")
    first, *others = encode_files(files, Encoder.of(tokenizer, lengths))
    figures = survey(first)
    if named and (note := unwritable_note(tokenizer, (record.references[0] for record in first.file))):
        figures["notes"].append(note)
    return Inspection(figures, survey(others[0], [first]) if others else None, unit)
