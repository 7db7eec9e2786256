"""A run's length, logging and choice of the best model."""

from typing import Literal

from pydantic import field_validator

from t5_finetune.settings.base import Settings, option

Variant = Literal["auto", "character", "english", "word", "t5-pegasus"]
Score = Literal["rouge1", "rouge2", "rougeL", "rougeLsum", "bleu", "chrf", "exact", "f1", "custom"]
Figure = Literal[Score, "score", "loss", "token_accuracy", "accuracy"]


class Running(Settings):
    """The run"""

    output: str | None = option(None, "the run folder (default: under checkpoints/, named after the data and recipe)")
    batch_size: int = option(32, "examples in one update, over all devices", ge=1)
    epochs: int | None = option(None, "passes over the data (default: 3 to fine-tune, 1 to pretrain)", ge=1)
    max_steps: int | None = option(None, "stop after this many updates, however many epochs it takes", ge=1)
    log_every: int = option(10, "updates in one line of metrics.jsonl", ge=1)
    save_every: int | None = option(None, "also save after this many updates", ge=1)
    save_minutes: float = option(10.0, "also save after this much time", gt=0)
    validate_every: int | None = option(None, "validate after this many updates, as well as after each epoch", ge=1)
    validate_first: bool = option(False, "also validate before the first update")
    best_by: Figure | None = option(
        None, "what chooses best/ (default: exact for labels, f1 for answers, else rougeL; score is their mean by task)"
    )
    patience: int | None = option(None, "stop after this many validations without a new best", ge=1)
    target: float | None = option(None, "stop when the --best-by figure reaches this, and report the time taken")
    max_unknown: float = option(0.15, "refuse data in which more than this fraction of tokens is unknown", ge=0, le=1)
    workers: int | None = option(None, "processes that prepare data; 0 for none (default: one a core, to 16)", ge=0)

    @field_validator("best_by")
    @classmethod
    def _accuracy_counts_tokens(cls, figure: Figure | None) -> Figure | None:
        return "token_accuracy" if figure == "accuracy" else figure
