"""What a run's validations say: the best so far, and whether to stop. It follows from metrics.jsonl alone."""

from t5_finetune.console import clock
from t5_finetune.runs.folder import Line
from t5_finetune.settings.running import Running


def validations(lines: list[Line]) -> list[Line]:
    return [line for line in lines if "valid_loss" in line]


def _merit(figure: float, best_by: str | None) -> float:
    return -figure if best_by == "loss" else figure


def best(lines: list[Line], best_by: str | None) -> Line | None:
    """A tie goes to the lower loss, and then to the earlier step.

    The start counts only if it was saved, which runs of format version 1 did not do.
    """
    return max(
        (line for line in validations(lines) if line["step"] > 0 or line.get("saved")),
        key=lambda line: (_merit(line[f"valid_{best_by}"], best_by), -line["valid_loss"]),
        default=None,
    )


def fall_from_the_start(lines: list[Line], best_by: str | None) -> str | None:
    """A warning, if the latest validation is worse than the one before training."""
    found, leader = validations(lines), best(lines, best_by)
    if not leader or found[0]["step"] > 0:
        return None
    start, end = found[0][f"valid_{best_by}"], found[-1][f"valid_{best_by}"]
    if _merit(end, best_by) >= _merit(start, best_by):
        return None
    kept = f"step {leader['step']:,}" if leader["step"] else "the model from before training"
    return (
        f"The run ends worse than it began: {best_by} was {start:.4g} before training, and is {end:.4g} at step "
        f"{found[-1]['step']:,}. best/ holds {kept}."
    )


def reason_to_stop(lines: list[Line], settings: Running) -> str | None:
    best_by = settings.best_by
    if (leader := best(lines, best_by)) is None:
        return None
    figure = leader[f"valid_{best_by}"]
    if settings.target is not None and _merit(figure, best_by) >= _merit(settings.target, best_by):
        return (
            f"Reached the target: {best_by} {figure:.4g} at step {leader['step']:,}, after {clock(leader['elapsed'])}."
        )
    if settings.patience and sum(line["step"] > leader["step"] for line in validations(lines)) >= settings.patience:
        return f"Stopped early: {best_by} has not improved in {settings.patience} validations."
    return None
