"""report.html: one file, with no script and nothing to fetch."""

import base64
import io
import json
from collections.abc import Mapping
from itertools import islice
from pathlib import Path
from typing import Any

import jinja2
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from t5_finetune.console import clock, excerpt
from t5_finetune.files import replace_text
from t5_finetune.runs import history
from t5_finetune.runs.folder import Line, RunFolder
from t5_finetune.settings.running import Running

_SHOWN_ROWS = 10
_MOST_POINTS = 500
_SCORES = ("rouge1", "rouge2", "rougeL", "rougeLsum", "bleu")


def _axes(label: str) -> Any:
    axes: Any = Figure(figsize=(4.6, 2.7)).subplots(
        gridspec_kw={"left": 0.13, "right": 0.98, "top": 0.96, "bottom": 0.17}
    )
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel(label)
    axes.xaxis.get_major_locator().set_params(integer=True)
    return axes


def _image(axes: Any) -> str:
    svg = io.BytesIO()
    axes.figure.savefig(svg, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()


def _curves(lines: list[Line], names: Mapping[str, str]) -> str | None:
    axes = _axes("step")
    for name, label in names.items():
        points = [(line["step"], line[name]) for line in lines if line.get(name) is not None]
        if points := points[:: -(len(points) // _MOST_POINTS + 1)]:
            axes.plot(*zip(*points, strict=True), "o-" if len(points) < 30 else "-", label=label, markersize=3)
    if not axes.lines:
        return None
    if len(names) > 1:
        axes.legend(frameon=False, fontsize=8)
    else:
        axes.set_ylim(0, 1.1 * axes.get_ylim()[1])
        axes.yaxis.set_major_formatter(EngFormatter(sep=""))
    return _image(axes)


def _histogram(figures: dict[str, Any]) -> str:
    axes = _axes("tokens")
    axes.stairs(figures["histogram"]["counts"], figures["histogram"]["edges"], fill=True)
    axes.yaxis.set_major_formatter(EngFormatter(sep=""))
    axes.axvline(figures["limit"], color="C3", linestyle="--")
    return _image(axes)


def _rows(path: Path) -> list[dict[str, Any]]:
    if not path.exists():
        return []
    with path.open(encoding="utf-8") as file:
        return [json.loads(line) for line in islice(file, 20_000)]


def write_report(folder: RunFolder, settings: Running, about: dict[str, Any], seconds: Mapping[str, float]) -> None:
    lines, rows, test = folder.lines, _rows(folder.path / "predictions.jsonl"), folder.path / "test.json"
    charts = {
        "Loss": _curves(lines, {"loss": "training", "valid_loss": "validation"}),
        "Validation scores": _curves(lines, {f"valid_{name}": name for name in _SCORES}),
        "Token accuracy": _curves(lines, {"accuracy": "training", "valid_accuracy": "validation"}),
        "Real tokens a second": _curves(lines, {"tokens_per_second": ""}),
    }
    for side in ("source", "target"):
        figures = about["data"][0][side]
        charts[f"{side.title()} lengths: {figures['cut']:.1%} are cut at {figures['limit']}"] = _histogram(figures)
    environment = jinja2.Environment(loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True)
    environment.filters |= {"clock": clock, "excerpt": excerpt}
    page = environment.get_template("report.html").render(
        name=folder.path.resolve().name,
        about=about,
        last=lines[-1] if lines else None,
        best=history.best(lines, settings),
        validations=[line for line in lines if "valid_loss" in line],
        test=json.loads(test.read_text(encoding="utf-8")) if test.exists() else None,
        scores=_SCORES,
        charts={title: image for title, image in charts.items() if image},
        seconds=seconds,
        samples={
            "Predictions": rows[:: max(1, len(rows) // _SHOWN_ROWS)][:_SHOWN_ROWS],
            "The worst predictions": sorted(rows, key=lambda row: row["rougeL"])[:_SHOWN_ROWS],
        },
    )
    replace_text(folder.path / "report.html", page)
