"""The evaluate command."""

import json

from t5_finetune.console import excerpt
from t5_finetune.errors import UserError
from t5_finetune.settings.data import Reading
from t5_finetune.settings.jobs import Evaluate
from t5_finetune.text.reading.pairs import PairFile, Record
from t5_finetune.text.reading.structured import json_rows
from t5_finetune.text.reading.text_file import JSON_SUFFIXES, existing_file, lines, open_text, starts_as_json, suffix
from t5_finetune.text.scores import VARIANTS, score


def _read_predictions(name: str, records: list[Record]) -> list[str]:
    """Rows that name their source are matched by it, since `generate` also answers rows that have no reference."""
    path = existing_file(name)
    with open_text(path) as file:
        texts = [line.strip() for line in lines(file, path)]
    if suffix(path) not in JSON_SUFFIXES and not starts_as_json("".join(texts[:3])):
        return texts
    rows = []
    for number, row in json_rows(path, None):
        if not isinstance(row, dict) or not isinstance(row.get("prediction"), str):
            raise UserError(f'{path}, line {number}: a JSON object with a "prediction" string was expected.')
        rows.append(row)
    if not all(isinstance(row.get("source"), str) for row in rows):
        return [row["prediction"] for row in rows]
    answers: dict[str, list[str]] = {}
    for row in reversed(rows):
        answers.setdefault("".join(row["source"].split()), []).append(row["prediction"])
    matched = []
    for source, _ in records:
        if not (own := answers.get("".join(source.split()))):
            raise UserError(f"{path} has no prediction for this source of the data: {excerpt(source, 60)}")
        matched.append(own.pop())
    return matched


def evaluate(settings: Evaluate) -> None:
    if (settings.model is None) == (settings.predictions is None):
        raise UserError("Give either --model or --predictions.")
    records = PairFile(settings.data, Reading.of(settings)).read()
    if settings.predictions is not None:
        outputs = _read_predictions(settings.predictions, records)
    else:
        from t5_finetune.jobs.generate import predictions, with_flags

        windows = predictions(with_flags(settings), settings, [record.source for record in records], 0, len(records))
        outputs = [row["prediction"] for rows in windows for row in rows]
    scores = score(outputs, [record.references for record in records], settings.variant)
    if settings.as_json:
        print(
            json.dumps(
                {"rows": len(records), "variant": scores.variant, **scores.values, "intervals": scores.intervals},
                indent=2,
            )
        )
        return
    print(f"{len(records):,} rows; variant {scores.variant} ({VARIANTS[scores.variant]})")
    for name, value in scores.values.items():
        print("  {:10}{:6.2f}   95% interval {:.2f} to {:.2f}".format(name, value, *scores.intervals[name]))
