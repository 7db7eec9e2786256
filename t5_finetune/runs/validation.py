"""Scores a model on held-out tasks: each by itself, and in the mean."""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from t5_finetune.feed.examples import Example
from t5_finetune.settings.decoding import Decoding
from t5_finetune.settings.jobs import Scorer
from t5_finetune.text.reading.pairs import Record
from t5_finetune.text.scores import NAMES, score

if TYPE_CHECKING:
    from t5_finetune.training.keras_model import T5Model

Figures = dict[str, Any]


@dataclass(frozen=True)
class Task:
    name: str
    examples: Sequence[Example]
    records: Sequence[Record] = ()  # if there are any, outputs are generated and scored
    figure: str = "loss"  # the one that fits the task
    has_labels: bool = False


@dataclass(frozen=True)
class Assessment:
    figures: Figures  # the mean over the tasks; if there are several, each one's stand under "tasks"
    rows: list[dict[str, Any]]  # one for each prediction

    def without_intervals(self) -> Figures:
        figures = _without_intervals(self.figures)
        if "tasks" in figures:
            figures["tasks"] = {name: _without_intervals(task) for name, task in figures["tasks"].items()}
        return figures


def _without_intervals(figures: Figures) -> Figures:
    return {name: value for name, value in figures.items() if name != "intervals"}


def _one_line(figures: Figures) -> str:
    scores = [f"{name} {figures[name]:.2f}" for name in NAMES if name in figures]
    shown = [*scores, f"({figures['variant']})"] if scores else [f"token accuracy {figures['token_accuracy']:.3f}"]
    return "  ".join([f"loss {figures['loss']:.4f}", *shown])


def describe(figures: Figures, remark: str = "") -> str:
    """`remark` ends the first line."""
    if "tasks" not in figures:
        return _one_line(figures) + remark
    lines = [f"loss {figures['loss']:.4f}  score {figures['score']:.2f}, the mean of the tasks{remark}"]
    for name, task in figures["tasks"].items():
        lines.append(f"  {name}, by {task['figure']} {task['score']:.2f}: {_one_line(task)}")
    return "\n".join(lines)


@dataclass(frozen=True)
class Validation:
    tasks: Sequence[Task]
    variant: str = "auto"
    scorer: Scorer | None = None

    @property
    def examples(self) -> list[Example]:
        return [example for task in self.tasks for example in task.examples]

    def decoding(self, model: "T5Model") -> Decoding | None:
        """None if nothing is generated."""
        return model.decoding.changed({"outputs": 1}) if self.tasks[0].records else None

    def warm_ups(self, model: "T5Model", batch_size: int, spare_bytes: int) -> list[Callable[[], None]]:
        """What compiles the programs of `assess`; nothing, unless that fits twice over in `spare_bytes`."""
        assert model.tokenizer is not None
        tasks = [task.examples for task in self.tasks]
        found = model.predictor.warm_ups(tasks, batch_size, model.tokenizer, self.decoding(model))
        return [one.run for one in found] if 2 * sum(one.reckoned_bytes for one in found) < spare_bytes else []

    def _assess_task(self, model: "T5Model", task: Task, found: dict[str, float]) -> Assessment:
        figures: Figures = {"loss": found["loss"], "token_accuracy": found["accuracy"]}
        if not task.records or not math.isfinite(figures["loss"]):
            return Assessment(figures, [])
        sources, decoding = [record.source for record in task.records], self.decoding(model)
        assert model.tokenizer is not None and decoding is not None
        generated = model.predictor.generate(sources, model.tokenizer, model.input_settings, decoding)
        outputs = [best for best, *_ in generated.outputs]
        scores = score(outputs, [record.references for record in task.records], self.variant, self.scorer)
        rows = []
        for index, (record, output) in enumerate(zip(task.records, outputs, strict=True)):
            row: Figures = {"source": record.source, "references": record.references, "prediction": output}
            row |= {name: values[index] for name, values in scores.rows.items()}
            rows.append((record.kept or {}) | row | ({"task": task.name} if len(self.tasks) > 1 else {}))
        figures |= scores.values | {"score": scores.values[task.figure], "figure": task.figure}
        return Assessment(figures | {"variant": scores.variant, "intervals": scores.intervals}, rows)

    def assess(self, model: "T5Model", batch_size: int) -> Assessment:
        losses = model.predictor.losses([task.examples for task in self.tasks], batch_size)
        found = {task.name: self._assess_task(model, task, loss) for task, loss in zip(self.tasks, losses, strict=True)}
        if len(found) == 1:
            return found[self.tasks[0].name]
        tasks = {name: assessment.figures for name, assessment in found.items()}
        means = {
            name: statistics.fmean(figures[name] for figures in tasks.values())
            for name in ("loss", "token_accuracy", *NAMES, "score")
            if all(name in figures for figures in tasks.values())
        }
        return Assessment(means | {"tasks": tasks}, [row for assessment in found.values() for row in assessment.rows])
