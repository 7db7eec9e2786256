"""Where a run stands, what its updates since the last logged line add up to, and what its time went on."""

from dataclasses import dataclass, field
from typing import Any

from t5_finetune.training.result import Result

_SUMS = ("summed_loss", "target_tokens", "correct", "tokens", "examples", "seconds", "skipped")


@dataclass
class Progress:
    """All that a checkpoint holds beside the model and the optimizer."""

    step: int = 0
    epochs: float = 0.0
    position: Any = None
    validation_due: bool = False
    window: dict[str, float] = field(default_factory=lambda: dict.fromkeys(_SUMS, 0.0))  # since the last line
    seconds: dict[str, float] = field(default_factory=dict)  # by what they were spent on

    def spend(self, on: str, seconds: float) -> None:
        self.seconds[on] = self.seconds.get(on, 0.0) + seconds

    def add(self, result: Result, timed: bool) -> None:
        """Count an update. If it is `timed`, its seconds have been spent on "compute", and are divided here."""
        self.step, self.epochs, self.position = result.step, result.update.epochs, result.update.position
        totals = result.metrics.totals
        added = {"summed_loss": totals.loss, "target_tokens": totals.tokens, "correct": totals.correct}
        if not result.metrics.finite:
            added = {"skipped": 1}
        if timed:
            added |= {"tokens": result.all_tokens, "examples": len(result.update.examples), "seconds": result.seconds}
            for name, part in result.other_seconds.items():
                part = min(part, self.seconds["compute"])
                self.spend(name, part)
                self.spend("compute", -part)
        for name, value in added.items():
            self.window[name] += value

    def _ratio(self, name: str, per: str) -> float | None:
        return self.window[name] / self.window[per] if self.window[per] else None

    def figures(self) -> str:
        loss, speed = self._ratio("summed_loss", "target_tokens"), self._ratio("tokens", "seconds")
        parts = [f"step {self.step:,}"]
        if loss is not None:
            parts.append(f"loss {loss:.3f}")
        if speed:
            parts.append(f"{speed:,.0f} tokens/s")
        return "  ".join(parts)

    def close_line(self, last: Result) -> dict[str, Any]:
        """The window's figures, for the log. A new window begins."""
        line = {
            "loss": self._ratio("summed_loss", "target_tokens"),
            "token_accuracy": self._ratio("correct", "target_tokens"),
            "learning_rate": last.metrics.learning_rate,
            "gradient_norm": last.metrics.gradient_norm if last.metrics.finite else None,
            "tokens_per_second": self._ratio("tokens", "seconds"),
            "examples_per_second": self._ratio("examples", "seconds"),
        }
        skipped, self.window = int(self.window["skipped"]), dict.fromkeys(_SUMS, 0.0)
        return line | ({"skipped": skipped} if skipped else {})

    def time_of_a_step(self) -> str:
        parts = {name: self.seconds.get(name, 0.0) for name in ("compute", "input", "transfer")}
        total = sum(parts.values())
        return ", ".join(f"{name} {seconds / total:.0%}" for name, seconds in parts.items()) if total else ""
