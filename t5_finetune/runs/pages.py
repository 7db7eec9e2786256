"""What the report and the comparison are made of: charts as images, in a page with no script and nothing to fetch."""

import base64
import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, cast

import jinja2
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from t5_finetune.console import clock, excerpt
from t5_finetune.runs.folder import Line

Points = list[tuple[int, float]]
_MOST_POINTS = 500
_COLOURS = (
    "#1f77b4",
    "#ff7f0e",
    "#2ca02c",
    "#d62728",
    "#9467bd",
    "#8c564b",
    "#e377c2",
    "#7f7f7f",
    "#bcbd22",
    "#17becf",
)


def _axes(label: str) -> Axes:
    axes = Figure(figsize=(4.6, 2.7)).subplots(gridspec_kw={"left": 0.13, "right": 0.98, "top": 0.96, "bottom": 0.17})
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel(label)
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    return axes


def _image(axes: Axes) -> str:
    svg = io.BytesIO()
    cast(Figure, axes.figure).savefig(svg, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()


def points(lines: Sequence[Line], name: str, task: str | None = None) -> Points:
    found = [(line["step"], (line.get("tasks", {}).get(task, {}) if task else line).get(name)) for line in lines]
    return [(step, value) for step, value in found if value is not None]


def curves(title: str, series: Mapping[str, Points], from_zero: bool = False) -> dict[str, Any] | None:
    """A chart, or None if it would be empty. Its legend is set in the page, whose fonts have every script."""
    axes, legend = _axes("step"), {}
    for index, (label, every) in enumerate(series.items()):
        if shown := every[:: -(len(every) // _MOST_POINTS + 1)]:
            legend[label] = _COLOURS[index % len(_COLOURS)]
            axes.plot(*zip(*shown, strict=True), "o-" if len(shown) < 30 else "-", color=legend[label], markersize=3)
    if not legend:
        return None
    if from_zero:
        axes.set_ylim(0, 1.1 * axes.get_ylim()[1])
        axes.yaxis.set_major_formatter(EngFormatter(sep=""))
    return {"title": title, "image": _image(axes), "legend": legend if len(series) > 1 else {}}


def histogram(title: str, figures: dict[str, Any]) -> dict[str, Any]:
    axes = _axes("tokens")
    axes.stairs(figures["histogram"]["counts"], figures["histogram"]["edges"], fill=True)
    axes.yaxis.set_major_formatter(EngFormatter(sep=""))
    axes.axvline(figures["limit"], color="C3", linestyle="--")
    return {"title": title, "image": _image(axes), "legend": {}}


def render(template: str, **values: Any) -> str:
    environment = jinja2.Environment(loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True)
    environment.filters |= {"clock": clock, "excerpt": excerpt}
    return environment.get_template(template).render(**values)
