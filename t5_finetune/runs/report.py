"""report.html: a run at a glance."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from t5_finetune.files import replace_text
from t5_finetune.runs import history
from t5_finetune.runs.folder import Line, RunFolder, read_rows, with_current_names
from t5_finetune.runs.pages import curves, histogram, points, render
from t5_finetune.runs.validation import Task
from t5_finetune.text.labels import confusion
from t5_finetune.text.scores import NAMES

_SHOWN_ROWS = 10  # of each kind, divided among the tasks
_SHOWN_VALIDATIONS = 20


def _figures(line: Line) -> Line:
    return {name.removeprefix("valid_"): value for name, value in line.items()}


def _charts(lines: list[Line], tasks: Sequence[Task], about: dict[str, Any]) -> list[dict[str, Any]]:
    if len(tasks) > 1:
        scores = {f"{task.name} ({task.figure})": points(lines, "score", task.name) for task in tasks[:9]}
        scores["mean"] = points(lines, "valid_score")
    else:
        names = ("exact", "f1") if tasks[0].has_labels else NAMES
        scores = {name: points(lines, f"valid_{name}") for name in dict.fromkeys([*names, "custom"])}
    accuracy = {"training": points(lines, "token_accuracy"), "validation": points(lines, "valid_token_accuracy")}
    charts = [
        curves("Loss", {"training": points(lines, "loss"), "validation": points(lines, "valid_loss")}),
        curves("Validation scores", scores),
        curves("Token accuracy", accuracy),
        curves("Real tokens a second", {"": points(lines, "tokens_per_second")}, from_zero=True),
    ]
    for side, figures in about["lengths"].items():
        title = f"{side.title()} lengths: {figures['cut']:.1%} are cut at {figures['limit']}"
        charts.append(histogram(title, figures))
    return [chart for chart in charts if chart]


def _task_section(task: Task, rows: list[Line], count: int) -> dict[str, Any]:
    figure = task.figure if task.figure in rows[0] else "rougeL"
    imperfect = [row for row in rows if row[figure] != 100]
    predictions, references = [row["prediction"] for row in rows], [row["references"] for row in rows]
    return {
        "name": task.name,
        "figure": figure,
        "confusion": confusion(predictions, references) if task.has_labels else None,
        "samples": {
            "Predictions": rows[:: max(1, len(rows) // count)][:count],
            "The worst predictions": sorted(imperfect, key=lambda row: row[figure])[:count],
        },
    }


def write_report(
    folder: RunFolder, best_by: str | None, tasks: Sequence[Task], about: dict[str, Any], seconds: Mapping[str, float]
) -> None:
    lines, best = folder.lines, history.best(folder.lines, best_by)
    validations = history.validations(lines)
    shown = [line for line in validations if line in (validations[0], best, *validations[-_SHOWN_VALIDATIONS:])]
    rows_are_the_bests = folder.best_predictions.exists()
    rows = read_rows(folder.best_predictions if rows_are_the_bests else folder.predictions)
    rows_by_task = [(task, [row for row in rows if len(tasks) == 1 or row.get("task") == task.name]) for task in tasks]
    count = max(3, _SHOWN_ROWS // len(tasks))
    page = render(
        "report.html",
        name=folder.path.resolve().name,
        about=about,
        last=lines[-1] if lines else None,
        best=best and _figures(best),
        best_by=best_by,
        fall=history.fall_from_the_start(lines, best_by),
        validations=[_figures(line) for line in shown],
        test=with_current_names(json.loads(folder.test.read_bytes())) if folder.test.exists() else None,
        scores=[name for name in NAMES if any(f"valid_{name}" in line for line in shown)],
        charts=_charts(lines, tasks, about),
        seconds=seconds,
        sections=[_task_section(task, found, count) for task, found in rows_by_task if found],
        rows_from="best/" if rows_are_the_bests else "the latest validation",
    )
    replace_text(folder.report, page)
