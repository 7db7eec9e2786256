"""What a run's validations say: the best so far, and whether to stop. It follows from metrics.jsonl alone."""

from t5_finetune.console import clock
from t5_finetune.runs.folder import Line
from t5_finetune.settings.running import Running


def validations(lines: list[Line]) -> list[Line]:
    """The one before training is for comparison only."""
    return [line for line in lines if "valid_loss" in line and line["step"] > 0]


def _merit(figure: float, settings: Running) -> float:
    return -figure if settings.best_by == "loss" else figure


def best(lines: list[Line], settings: Running) -> Line | None:
    """A tie goes to the lower loss, and then to the earlier step."""
    return max(
        validations(lines),
        key=lambda line: (_merit(line[f"valid_{settings.best_by}"], settings), -line["valid_loss"]),
        default=None,
    )


def reason_to_stop(lines: list[Line], settings: Running) -> str | None:
    if (leader := best(lines, settings)) is None:
        return None
    figure = leader[f"valid_{settings.best_by}"]
    if settings.target is not None and _merit(figure, settings) >= _merit(settings.target, settings):
        return (
            f"Reached the target: {settings.best_by} {figure:.4g} at step {leader['step']:,}, "
            f"after {clock(leader['elapsed'])}."
        )
    if settings.patience and sum(line["step"] > leader["step"] for line in validations(lines)) >= settings.patience:
        return f"Stopped early: {settings.best_by} has not improved in {settings.patience} validations."
    return None
