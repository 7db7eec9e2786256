"""Runs side by side."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from t5_finetune.console import excerpt, say
from t5_finetune.errors import UserError
from t5_finetune.files import replace_text
from t5_finetune.runs import history
from t5_finetune.runs.folder import Line, RunFolder, read_rows
from t5_finetune.runs.pages import curves, points, render
from t5_finetune.runs.record import RunRecord
from t5_finetune.settings.jobs import Compare
from t5_finetune.text.scores import Difference, paired_bootstrap

_DISTINCTIVE_ROWS = 20  # so many references in the same order are no accident, even if they are labels
_OUR_PAGE = b'content="t5-finetune comparison"'


@dataclass(frozen=True)
class ScoreTable:
    """Scores on the rows of one task that all the runs have."""

    title: str
    rows: int
    figure: str | None  # the one that fits the task
    scores: dict[str, list[tuple[float, Difference]]]  # each run's, with its difference from the first run's


@dataclass(frozen=True)
class Comparison:
    names: list[str]
    settings: dict[str, list[Any]]  # those that differ, with each run's value
    best: dict[str, list[Any]]  # the step and loss of each run's best model
    tables: list[ScoreTable]
    notes: list[str]
    page: Path

    def as_dict(self) -> dict[str, Any]:
        tables = []
        for table in self.tables:
            scores = {
                name: [{"value": value, "difference": gap._asdict()} for value, gap in cells]
                for name, cells in table.scores.items()
            }
            tables.append(vars(table) | {"scores": scores})
        return vars(self) | {"tables": tables, "page": str(self.page)}

    def __str__(self) -> str:
        rows = [["", *self.names]]
        for name, values in (self.settings | self.best).items():
            rows.append([name, *(f"{v:.5g}" if isinstance(v, float) else excerpt(str(v), 50) for v in values)])
        headings = {}
        for table in self.tables:
            headings[len(rows)] = f"\n{table.title}, {table.rows:,} rows; against the first run by paired bootstrap"
            for name, (first, *others) in table.scores.items():
                rows.append([name, f"{first[0]:.2f}", *(f"{value:.2f}  {gap}" for value, gap in others)])
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = []
        for index, row in enumerate(rows):
            if index in headings:
                lines.append(headings[index])
            lines.append("   ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())
        return "\n".join([*lines, *self.notes])


class _StoredRun:
    def __init__(self, name: str) -> None:
        self.name, self.folder = name, RunFolder(Path(name).expanduser())
        if (record := RunRecord.read(self.folder.path)) is None:
            raise UserError(f"{name} is not a run's folder: it has no run.json of ours.")
        self.record, self.lines = record, self.folder.read_metrics()
        self.best = history.best(self.lines, record.settings["best_by"])

    def described(self) -> dict[str, Any]:
        settings = dict(self.record.settings)
        for role in ("train", "valid", "test"):
            if role in settings:
                settings[role] = ", ".join(map(_file_text, settings[role])) or None
        return settings | {f"fingerprint of the {name}": value for name, value in self.record.data.items()}

    def validation_rows(self, notes: list[str]) -> list[Line]:
        if self.folder.best_predictions.exists():
            return read_rows(self.folder.best_predictions)
        rows = read_rows(self.folder.predictions)
        if rows and self.best != history.validations(self.lines)[-1]:
            notes.append(
                f"{self.name} kept only its latest predictions, so its scores are not those of its best model."
            )
        return rows


def _file_text(file: dict[str, Any]) -> str:
    more = "".join(f" {name}={value}" for name, value in file.items() if name != "path")
    return f"{file['path'] or 'data from Python or a pipe'}{more}"


def _differing(runs: list[_StoredRun]) -> dict[str, list[Any]]:
    """A setting counts only among the runs that recorded it: an older run may not have."""
    described = [run.described() for run in runs]
    names = dict.fromkeys(name for settings in described for name in settings)
    return {
        name: [settings.get(name, "not recorded") for settings in described]
        for name in names
        if len({repr(settings[name]) for settings in described if name in settings}) > 1
    }


def _by_content(rows: list[Line]) -> dict[tuple, Line]:
    """Rows are paired by their references and source, and by their turn among copies of those."""
    seen: Counter[tuple] = Counter()
    keyed = {}
    for row in rows:
        key = (row["source"], *row["references"])
        seen[key] += 1
        keyed[seen[key], *key] = row
    return keyed


def _paired(rows: list[list[Line]]) -> list[list[Line]]:
    """The rows that all runs have, in the first run's order."""
    references = [[tuple(row["references"]) for row in found] for found in rows]
    are_distinctive = len(set(references[0])) > 1 and len(references[0]) >= _DISTINCTIVE_ROWS
    if are_distinctive and all(found == references[0] for found in references):
        return rows  # the same rows, even if the runs' templates gave them other sources
    keyed = [_by_content(found) for found in rows]
    common = [key for key in keyed[0] if all(key in found for found in keyed)]
    return [[found[key] for key in common] for found in keyed]


def _tables(title: str, runs: list[_StoredRun], rows: list[list[Line]], notes: list[str]) -> list[ScoreTable]:
    paired = _paired(rows)
    if any(len(found) != len(paired[0]) for found in rows):
        counts = ", ".join(f"{len(found):,}" for found in rows)
        notes.append(f"{title}: the runs have {counts} rows, and {len(paired[0]):,} in common. Only those are scored.")
    tables, known = [], runs[0].record.tasks
    for task in dict.fromkeys(row.get("task") for row in paired[0]):
        chosen = [index for index, row in enumerate(paired[0]) if row.get("task") == task]
        systems = [[found[index] for index in chosen] for found in paired]
        has_custom = all("custom" in found[0] for found in systems)
        scores = paired_bootstrap(
            [[row["prediction"] for row in found] for found in systems],
            [row["references"] for row in systems[0]],
            runs[0].record.settings.get("variant", "auto"),
            [[row["custom"] for row in found] for found in systems] if has_custom else (),
        )
        figure = known.get(task, {}).get("figure") if task else runs[0].record.settings["best_by"]
        by_name = {name: [found[name] for found in scores] for name in scores[0]}
        tables.append(ScoreTable(f"{title}: {task}" if task else title, len(chosen), figure, by_name))
    return tables


def _charts(runs: list[_StoredRun]) -> list[dict[str, Any]]:
    first = runs[0].record
    figures: dict[str, tuple[str, str | None]] = {"Training loss": ("loss", None)}
    for name in ("loss", first.settings["best_by"]):
        figures[f"Validation {name}"] = f"valid_{name}", None
    for task, known in list(first.tasks.items())[:9] if len(first.tasks) > 1 else ():
        figures[f"{task}: {known['figure']}"] = known["figure"], task
    charts = [curves(title, {run.name: points(run.lines, *where) for run in runs}) for title, where in figures.items()]
    return [chart for chart in charts if chart]


def compare(settings: Compare) -> Comparison:
    page = Path(settings.output).expanduser()
    if page.is_file() and page.stat().st_size and not settings.overwrite:
        with page.open("rb") as file:
            if _OUR_PAGE not in file.read(1000):
                raise UserError(f"{page} already exists. Name another --output, or give --overwrite.")
    runs, notes = [_StoredRun(name) for name in settings.runs], list[str]()
    tables = _tables("Validation", runs, [run.validation_rows(notes) for run in runs], notes)
    tables += _tables("Test", runs, [read_rows(run.folder.test_predictions) for run in runs], notes)
    best = {
        "best step": [run.best and run.best["step"] for run in runs],
        "its validation loss": [run.best and run.best["valid_loss"] for run in runs],
    }
    comparison = Comparison(list(settings.runs), _differing(runs), best, tables, notes, page)
    name = f"{len(runs)} runs side by side"
    replace_text(page, render("comparison.html", name=name, comparison=comparison, charts=_charts(runs)))
    say(f"The curves and scores are in {page}")
    return comparison
