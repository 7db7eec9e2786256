"""What the jobs that run a trained model do alike."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from t5_finetune.console import Bar, say
from t5_finetune.engines import start_engine
from t5_finetune.settings.data import Input, Prompt, Reading
from t5_finetune.settings.decoding import Decoding
from t5_finetune.settings.jobs import Evaluate, Export, Generate, Serve
from t5_finetune.settings.training import Predicting
from t5_finetune.signals import stop_afterwards
from t5_finetune.text.reading.pairs import PairFile, Record, readable_again
from t5_finetune.training.builder import place
from t5_finetune.weights.checkpoint import Checkpoint
from t5_finetune.weights.load import load_checkpoint, saved_settings
from t5_finetune.workers import batched

Rows = list[dict[str, Any]]
_WINDOW_BATCHES = 16  # are generated together, and written together


def with_flags(settings: Generate | Evaluate | Export | Serve, keep_adapter: bool = False) -> Checkpoint:
    """The model, with the user's flags over its saved input and decoding settings."""
    checkpoint = load_checkpoint(str(settings.model), settings, keep_adapter=keep_adapter)
    input_settings = Input.parse(checkpoint.input.model_dump() | Prompt.given_in(settings))
    return replace(checkpoint, input=input_settings, decoding=checkpoint.decoding.changed(Decoding.given_in(settings)))


def saved_templates(settings: Generate | Evaluate) -> dict[str, str]:
    saved = saved_settings(settings.model) if settings.model else None
    return (saved[0] if saved else Input()).templates(settings.task)


def open_data(data: Any, settings: Generate | Evaluate, targets: bool, keep: Sequence[str] = ()) -> PairFile:
    """Read with the model's template, if it has one. How it is read is said."""
    file = PairFile(readable_again(data), Reading.of(settings), targets, saved_templates(settings), keep)
    say(file.describe())
    return file


def _row(record: Record, outputs: list[str]) -> dict[str, Any]:
    row: dict[str, Any] = {"source": record.source, "prediction": outputs[0]}
    if len(outputs) > 1:
        row["predictions"] = outputs
    return row | (record.kept or {})


@dataclass
class Cut:
    """How many texts have met a length limit."""

    sources: int = 0
    outputs: int = 0


class Generating:
    """A model on its devices, which answers one window of records after another. `first` records are done already."""

    def __init__(self, checkpoint: Checkpoint, settings: Generate | Evaluate, first: int, cut: Cut) -> None:
        self._checkpoint, self._settings, self._cut, self.done = checkpoint, settings, cut, first
        self._tokenizer = checkpoint.need_tokenizer()
        self._predictor = place(checkpoint, start_engine(settings), Predicting.of(settings)).predictor
        self._batch_size = settings.batch_size or self._predictor.batch_size(checkpoint.decoding)
        self.window_size = _WINDOW_BATCHES * self._batch_size

    def rows(self, window: Sequence[Record]) -> Rows:
        checkpoint, texts = self._checkpoint, [record.source for record in window]
        found = self._predictor.generate(
            texts,
            self._tokenizer,
            checkpoint.input,
            checkpoint.decoding,
            self._batch_size,
            self._settings.seed,
            self.done,
        )
        self.done += len(window)
        self._cut.sources += found.cut_sources
        self._cut.outputs += found.cut_outputs
        return [_row(record, outputs) for record, outputs in zip(window, found.outputs, strict=True)]

    def say_what_was_cut(self) -> None:
        cut, total = self._cut, self.done
        if cut.sources:
            limit = self._checkpoint.input.max_source_length
            say(f"{cut.sources:,} of {total:,} texts were cut at {limit} tokens (--max-source-length).")
        if cut.outputs:
            say(
                f"{cut.outputs:,} of {total:,} outputs reached the length limit and were cut there. Raise --max-length."
            )


def predictions(
    checkpoint: Checkpoint, settings: Generate | Evaluate, records: Iterable[Record], first: int, total: int, cut: Cut
) -> Iterator[Rows]:
    """Rows in input order, a window at a time. Ctrl-C takes effect once the window in hand has been taken."""
    generating = Generating(checkpoint, settings, first, cut)
    with Bar("Generating") as bar:
        for window in batched(records, generating.window_size):
            with stop_afterwards():
                yield generating.rows(window)
            if total > len(window):
                bar.show(generating.done / total, f"{generating.done:,} of {total:,}")
    generating.say_what_was_cut()
