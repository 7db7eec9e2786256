"""A run: the trainer with logging, checkpoints, validation and stopping around it."""

import math
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing, contextmanager
from dataclasses import asdict
from functools import partial
from typing import TYPE_CHECKING, Any

from t5_finetune.console import Bar, say
from t5_finetune.errors import UserError
from t5_finetune.feed.examples import Example
from t5_finetune.feed.planner import Workload
from t5_finetune.feed.updates import Feed, Update
from t5_finetune.files import json_lines, replace_text
from t5_finetune.machine.cluster import chiefs_word
from t5_finetune.runs import history
from t5_finetune.runs.board import Board
from t5_finetune.runs.folder import RunFolder
from t5_finetune.runs.progress import Progress
from t5_finetune.runs.validation import Validation, describe
from t5_finetune.settings.running import Running
from t5_finetune.signals import stop_afterwards, stop_at_once
from t5_finetune.training.result import InputFailed, Result
from t5_finetune.weights.checkpoint import Checkpoint
from t5_finetune.workers import InOrder

if TYPE_CHECKING:
    from t5_finetune.training.keras_model import T5Model

_REPORT_SECONDS = 120


class Run:
    def __init__(
        self,
        folder: RunFolder,
        settings: Running,
        feed: Feed,
        validation: Validation,
        progress: Progress,
        about: dict[str, Any],
    ) -> None:
        """`about` is what the report says of the model and the data. `settings.epochs` is None for no limit."""
        self.folder, self.settings, self.feed, self.validation = folder, settings, feed, validation
        self.progress, self.about = progress, about
        limits = [settings.max_steps, (settings.epochs or 0) * (feed.steps_per_epoch or 0)]
        self.total = min(filter(None, limits), default=None)
        self._saved = self._reported = time.monotonic()
        self._mark = time.perf_counter()
        # Training goes on while files are written. They keep their order, so a kill leaves what it would have left
        # a moment earlier without the thread.
        self._writer = InOrder()

    def _fraction_done(self, step: int, epochs: float) -> float:
        settings = self.settings
        return max(step / (settings.max_steps or math.inf), epochs / (settings.epochs or math.inf))

    def _validates_after(self, step: int, update: Update) -> bool:
        epochs = update.epochs
        return (
            self._fraction_done(step, epochs) >= 1
            or epochs % 1 == 0
            or step % (self.settings.validate_every or math.inf) == 0
        )

    def _validation_owed(self) -> bool:
        made = any(line["step"] == self.progress.step and "valid_loss" in line for line in self.folder.lines)
        return not made and (
            self.progress.validation_due or self._fraction_done(self.progress.step, self.progress.epochs) >= 1
        )

    def _ended(self) -> bool:
        reached = self._fraction_done(self.progress.step, self.progress.epochs) >= 1
        return reached or history.reason_to_stop(self.folder.lines, self.settings) is not None

    @property
    def complete(self) -> bool:
        return self._ended() and not self._validation_owed()

    def _spend(self, on: str) -> None:
        """Put the time since the last call down to one thing."""
        self._mark, before = time.perf_counter(), self._mark
        self.progress.spend(on, self._mark - before)

    def _updates(self) -> Iterator[Update]:
        for step, update in enumerate(self.feed.updates(self.progress.position), self.progress.step + 1):
            yield update
            if self._fraction_done(step, update.epochs) >= 1:
                return

    def _log(self, figures: dict[str, Any]) -> None:
        progress = self.progress
        line = {"step": progress.step, "epoch": round(progress.epochs, 4), **figures}
        self.folder.lines.append(line)
        self._writer.submit(self.folder.write_line, line)
        self._writer.submit(self._board.add, [line])

    def _account(self, result: Result, first: bool) -> None:
        self._spend("starting and compiling" if first else "compute")
        self.progress.add(result, timed=not first)
        if self._validates_after(result.step, result.update) or result.step % self.settings.log_every == 0:
            self._log(self.progress.close_line(result))

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            try:
                yield
            finally:
                with stop_afterwards():
                    self._writer.wait()
        except OSError as error:
            kept = f"The checkpoint in {self.folder.last} is whole; the" if self.folder.last.exists() else "The"
            raise UserError(
                f"Cannot write to {self.folder.path}: {error.strerror or error}. "
                f"{kept} same command goes on once there is room."
            ) from error

    def _checkpoint(self) -> Checkpoint:
        """A copy of the trained weights. It waits for earlier writes, so that copies do not pile up."""
        model = self._model
        self._writer.wait()
        if model.frozen and not self.folder.frozen:
            self.folder.save_frozen(model.tensors(model.frozen))
        return model.checkpoint(trained_only=True)

    def _save(self) -> Checkpoint:
        checkpoint = self._checkpoint()
        self._writer.submit(self.folder.save_last, checkpoint, self._model.optimizer_state(), asdict(self.progress))
        self._saved = time.monotonic()
        self._spend("saving")
        return checkpoint

    def _validate(self, saved: Checkpoint | None = None) -> None:
        """`saved` is the copy of this step's weights, if one has been made."""
        folder, step = self.folder, self.progress.step
        wait(self._warm_ups)
        found = self.validation.assess(self._model, self.settings.batch_size)
        if not math.isfinite(found.figures["loss"]):
            raise UserError(f"The validation loss at step {step:,} is not finite. Try a lower --learning-rate.")
        self._spend("validating")
        figures = found.without_intervals().items()
        line = {f"valid_{name}" if isinstance(value, float) else name: value for name, value in figures}
        line["elapsed"] = sum(self.progress.seconds.values())
        if not step:
            line["saved"] = True
        leader = history.best([*folder.lines, {"step": step, **line}], self.settings.best_by)
        is_best = leader is not None and leader["step"] == step
        # The line comes last: a run that dies before it validates again.
        if is_best:
            self._writer.submit(folder.save_best, saved or self._checkpoint())
        if found.rows:
            path = folder.predictions if step else folder.first_predictions
            self._writer.submit(replace_text, path, json_lines(found.rows))
        if found.rows and is_best:
            self._writer.submit(replace_text, folder.best_predictions, json_lines(found.rows))
        self._log(line)
        described = describe(found.figures, "  best" if is_best else "")
        say(f"Step {step:,}, epoch {self.progress.epochs:.3g}: validation {described}")
        self._spend("saving")
        self._report_later()

    def report(self) -> None:
        from t5_finetune.runs.report import write_report  # Matplotlib is slow to import, and need not delay the start

        seconds = dict(self.progress.seconds)
        write_report(self.folder, self.settings.best_by, self.validation.tasks, self.about, seconds)

    def _report_later(self) -> None:
        self._writer.submit(self.report)
        self._reported = time.monotonic()

    def _saves_after(self, step: int, update: Update, signals: list[int]) -> bool:
        settings = self.settings
        return (
            self._validates_after(step, update)
            or bool(signals)
            or step % (settings.save_every or math.inf) == 0
            or time.monotonic() - self._saved > 60 * settings.save_minutes
        )

    def _loop(self, signals: list[int], bar: Bar) -> None:
        progress, first_step = self.progress, self.progress.step + 1
        saves_after = partial(self._saves_after, signals=signals)
        with closing(self._trainer.run(self._updates(), progress.step, self.total, saves_after)) as results:
            for result in results:
                step, update = result.step, result.update
                self._account(result, step == first_step)
                bar.show(min(self._fraction_done(step, update.epochs), 1.0), progress.figures())
                validate, saved = self._validates_after(step, update), None
                if result.paused and saves_after(step, update):
                    progress.validation_due = validate
                    saved = self._save()
                    if signals:
                        self._writer.wait()
                        say(f"Saved step {step:,}. The same command goes on from there.")
                        return
                if validate:
                    with stop_at_once():
                        self._validate(saved)
                    if self._verdict():
                        return
                elif time.monotonic() - self._reported > _REPORT_SECONDS:
                    self._report_later()

    def _verdict(self) -> bool:
        """Whether the run ends here. In a cluster, all go by the chief's word."""
        return chiefs_word(self._model.engine.cluster, self._ended())

    def _begin(self, model: "T5Model") -> None:
        self._model, self._trainer = model, model.make_trainer()
        if self.progress.step:
            say(f"Resuming after step {self.progress.step:,}.")

    @property
    def _workload(self) -> Workload:
        feed, batch_size = self.feed, self.settings.batch_size
        if feed.steps_per_epoch == 1:  # so an update is the whole data
            batch_size = len(feed.lengths)
        return Workload(feed.lengths, batch_size, self.total, feed.longest, feed.is_balanced)

    @contextmanager
    def _compiling_validation(self) -> Iterator[None]:
        """In threads, while the step compiles: much of compiling runs on one core."""
        spare_bytes = self._trainer.spare_bytes(self._workload)
        with ThreadPoolExecutor() as threads:
            # Validation does all that a warm-up does, so it will meet any failure again, and deal with it.
            warm_ups = self.validation.warm_ups(self._model, self.settings.batch_size, spare_bytes)
            self._warm_ups = [threads.submit(warm_up) for warm_up in warm_ups]
            yield

    def follow(self, model: "T5Model") -> None:
        """Train as a worker other than the chief: the same updates, and nothing written."""
        self._begin(model)
        if self._verdict():
            return
        self._trainer.plan(self._workload)
        asked, cluster = False, model.engine.cluster
        assert cluster is not None
        results = self._trainer.run(self._updates(), self.progress.step, self.total, self._validates_after)
        with closing(results), stop_afterwards() as signals:
            for result in results:
                if signals and not asked:  # the chief saves and ends, which ends the others
                    asked = True
                    cluster.ask_chief_to_stop()
                if self._validates_after(result.step, result.update) and self._verdict():
                    return

    def train(self, model: "T5Model", later: Sequence[Example] = ()) -> None:
        """`later` are examples that must fit in memory after training, such as the test set's longest."""
        self._begin(model)
        progress, validation = self.progress, self.validation
        with self._writing(), self._compiling_validation():
            self._board = Board(self.folder.path / "tensorboard", self.folder.lines)
            self._spend("starting and compiling")
            if self._validation_owed() or (self.settings.validate_first and not progress.step):
                self._validate()
            if self._verdict():
                return
            self._trainer.plan(self._workload)
            if not model.engine.predicts_beside_updates:
                wait(self._warm_ups)
            model.predictor.check_memory([*validation.examples, *later], model.tokenizer, validation.decoding(model))
            with Bar("Training") as bar, stop_afterwards() as signals:
                try:
                    self._loop(signals, bar)
                except InputFailed as error:
                    if not progress.step:
                        raise
                    progress.validation_due = False
                    self._save()
                    raise UserError(f"{error} Step {progress.step:,} is saved.") from error
        if memory := self._trainer.describe_memory():
            say(memory)
