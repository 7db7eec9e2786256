"""Scores of a model, or of predictions, against references."""

from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from t5_finetune.console import excerpt, say
from t5_finetune.errors import UserError
from t5_finetune.jobs.predicting import Cut, open_data, predictions, with_flags
from t5_finetune.settings.jobs import Evaluate
from t5_finetune.text.labels import Confusion, are_labels, confusion
from t5_finetune.text.reading.json_file import json_table
from t5_finetune.text.reading.pairs import Record
from t5_finetune.text.reading.table import BadRow, checked_text
from t5_finetune.text.reading.text_file import (
    JSON_SUFFIXES,
    LocalFile,
    encoding_of,
    head,
    lines,
    open_text,
    starts_as_json,
    suffix,
)
from t5_finetune.text.scores import VARIANTS, Scores, as_texts, score


@dataclass(frozen=True)
class Evaluation:
    scores: Scores
    predictions: list[str] = field(repr=False)
    confusion: Confusion | None  # if the references are a few labels
    cut: Cut | None  # if a model made the predictions

    def as_dict(self) -> dict[str, Any]:
        scores = self.scores
        found = {
            "rows": len(self.predictions),
            "variant": scores.variant,
            **scores.values,
            "intervals": scores.intervals,
        }
        if self.confusion:
            found["confusion"] = self.confusion._asdict()
        if self.cut:
            found |= {"cut_sources": self.cut.sources, "cut_outputs": self.cut.outputs}
        return found

    def __str__(self) -> str:
        scores = self.scores
        variants = ", and by row ".join(f"{name} ({VARIANTS[name]})" for name in scores.variant.split("+"))
        shown = [f"{len(self.predictions):,} rows; variant {variants}"]
        for name, value in scores.values.items():
            shown.append("  {:10}{:6.2f}   95% interval {:.2f} to {:.2f}".format(name, value, *scores.intervals[name]))
        if self.confusion:
            labels = [excerpt(label, 14) for label in self.confusion.labels]
            shown.append("A row for each reference, and a column for each prediction:")
            table: list[list[Any]] = [labels, *self.confusion.counts]
            for label, cells in zip(["", *labels], table, strict=True):
                shown.append(f"  {label:15}" + "".join(f"{cell:>15}" for cell in cells))
        return "\n".join(shown)


def _encoding(file: LocalFile, given: str | None) -> str:
    """`generate` writes UTF-8 whatever the data's encoding was, so --encoding applies to any other file."""
    with suppress(UserError):
        if encoding_of(file).startswith("utf"):
            return encoding_of(file)
    return encoding_of(file, given)


def _read_rows(name: str, given_encoding: str | None) -> list[dict[str, Any]]:
    file = LocalFile(name)
    encoding = _encoding(file, given_encoding)
    rows: list[tuple[int, Any]]
    is_json = suffix(file.path) in JSON_SUFFIXES
    if is_json or (starts_as_json(beginning := head(file, encoding)) and '"prediction"' in beginning):
        rows = list(json_table(file, encoding).rows())
    else:
        with open_text(file, encoding) as text:
            rows = [(number, {"prediction": line.strip()}) for number, line in enumerate(lines(text, file), 1)]
    for number, row in rows:
        if not isinstance(row, dict) or not isinstance(row.get("prediction"), str):
            raise UserError(f'{file}, line {number}: a JSON object with a "prediction" string was expected.')
        try:
            checked_text(row["prediction"])
        except BadRow as problem:
            raise UserError(f"{file}, line {number}: {problem}.") from None
    say(f"{file}: {encoding}; {len(rows):,} predictions.")
    return [row for _, row in rows]


def _matched(rows: list[dict[str, Any]], records: list[Record], name: str) -> list[str]:
    """Rows that name their source are matched by it, since `generate` also answers rows that have no reference."""
    if not all(isinstance(row.get("source"), str) for row in rows):
        return [row["prediction"] for row in rows]
    answers: dict[str, list[str]] = {}
    for row in reversed(rows):
        answers.setdefault("".join(row["source"].split()), []).append(row["prediction"])
    matched = []
    for record in records:
        if not (waiting := answers.get("".join(record.source.split()))):
            raise UserError(
                f"{name} has no prediction for this source of the data: {excerpt(record.source, 60)}\n"
                "If the predictions were made with a template, give the same --source-template."
            )
        matched.append(waiting.pop())
    return matched


def evaluate(settings: Evaluate) -> Evaluation:
    if (settings.model is None) == (settings.predictions is None):
        raise UserError("Give either --model or --predictions.")
    records = open_data(settings.data, settings, targets=True).read()
    cut = Cut()
    if isinstance(settings.predictions, str):
        outputs = _matched(_read_rows(settings.predictions, settings.encoding), records, settings.predictions)
    elif settings.predictions is not None:
        outputs = as_texts(getattr(settings.predictions, "texts", settings.predictions))
    else:
        windows = predictions(with_flags(settings), settings, records, 0, len(records), cut)
        outputs = [row["prediction"] for rows in windows for row in rows]
    references = [record.references for record in records]
    scores = score(outputs, references, settings.variant, settings.scorer)
    has_labels = are_labels([row[0] for row in references])
    return Evaluation(
        scores, outputs, confusion(outputs, references) if has_labels else None, cut if settings.model else None
    )
