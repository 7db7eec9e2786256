"""The training loop, under both `model.fit` and a run."""

import math
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from t5_finetune.console import say
from t5_finetune.engines.base import Variables
from t5_finetune.errors import UserError
from t5_finetune.feed.examples import lengths_of
from t5_finetune.feed.layout import empty_batch
from t5_finetune.feed.planner import Planner, Workload, padded_lengths, round_up
from t5_finetune.feed.updates import Update
from t5_finetune.machine.hardware import float8_products, give_back_freed_memory
from t5_finetune.model.batch import Batch, Tensor
from t5_finetune.model.objective import Objective
from t5_finetune.training.attention_check import use_fused_attention
from t5_finetune.training.memory import MemoryNeeds, gigabytes
from t5_finetune.training.optimizers import Optimizer, schedule_factor
from t5_finetune.training.plan import plan_passes, spare_bytes
from t5_finetune.training.result import InputFailed, Metrics, Result
from t5_finetune.training.used_rows import UsedRows
from t5_finetune.workers import prefetch

_PATIENCE = 10  # updates in a row that are not finite
Passes = list[list[Batch]]  # for each pass of an update, a batch for each of this machine's replicas


class _Started(NamedTuple):
    """An update that the device may still be working on."""

    step: int
    update: Update
    tokens: list[int]
    metrics: Tensor
    seconds: float
    waited: float  # for its input


class Trainer:
    """`plan` first, then `run`."""

    planner: Planner

    def __init__(
        self,
        objective: Objective,
        weights: Variables,
        optimizer: Optimizer,
        needs: MemoryNeeds,
        used_rows: UsedRows | None = None,
    ) -> None:
        self.model, self._optimizer, self._needs = objective.model, optimizer, needs
        self._engine = engine = needs.engine
        self._used_rows = used_rows
        if used_rows:
            weights = used_rows.in_place_of_embedding(weights)
        sums_dtype = needs.with_passes(needs.settings.accumulate or 1).sums_dtype
        self.stepper = engine.stepper(objective, optimizer, weights, needs.settings, sums_dtype)
        self._workers, self._worker = (engine.cluster.size, engine.cluster.index) if engine.cluster else (1, 0)
        self._transfer_seconds: float | None = None
        self._tried_fusing = False
        self._bad_steps: list[int] = []

    def spare_bytes(self, workload: Workload) -> int:
        """On each replica, for work beside `plan` and `run`."""
        return spare_bytes(workload, self._needs)

    def plan(self, workload: Workload) -> None:
        """Choose the shapes, with as much accumulation as they need to fit. Raises OutOfMemory if nothing does."""
        engine, fused = self._engine, self.model.fused
        if fused and not self._tried_fusing:
            lengths = padded_lengths(workload.lengths, workload.longest)
            fused.enabled, self._tried_fusing = use_fused_attention(engine, self.model.config, *lengths), True
            self._needs = replace(self._needs, fused_attention=fused.enabled)
        self._workload, self.planner = workload, plan_passes(workload, self._needs, self.stepper)
        self._needs = self._needs.with_passes(self.planner.accumulate)
        if self.planner.accumulate > 1:
            say(f"Each update is accumulated over {self.planner.accumulate} passes.")
        if self.model.float8:
            batch = empty_batch(self.planner.shapes[-1], self.model.config)
            if not (engine.on_gpu and float8_products(self.stepper.compiled_text(batch))):
                lacking = "The compiled program" if engine.on_gpu else "This hardware"
                say(f"{lacking} has no float8 kernel: values are rounded, then multiplied as usual, which is slower.")

    def describe_memory(self) -> str | None:
        """None on the CPU."""
        if (peak := self._engine.peak_bytes()) is None:
            return None
        return (
            f"GPU memory: {gigabytes(peak)} at the peak, of which {gigabytes(max(self._needs.held_bytes()))} is held "
            f"between updates. The fullest card had {gigabytes(min(self._needs.capacities))} free."
        )

    def _lay_out(self, update: Update, step: int) -> Passes | None:
        """None if an example is longer than the plan allows."""
        planner, seed = self.planner, self._optimizer.recipe.seed
        if not planner.holds(lengths_of(update.examples)):
            return None
        replicas = slice(self._worker, None, self._workers)
        passes = planner.batches(update.examples, self.model.config, seed, step, replicas)
        return [list(map(self._used_rows.renumbered, batches)) for batches in passes] if self._used_rows else passes

    def _prepare(self, updates: Iterable[Update], first_step: int) -> Iterator[tuple[Update, Passes | None]]:
        try:
            for step, update in enumerate(updates, first_step):
                yield update, self._lay_out(update, step)
        except UserError as error:
            raise InputFailed(str(error)) from error

    def _plan_again_for(self, update: Update, step: int) -> Passes:
        """Only a user's own stream, whose sample did not show its longest examples, gets here."""
        while (passes := self._lay_out(update, step)) is None:
            longest = [round_up(length, 2) for length in lengths_of(update.examples).max(axis=0)]
            self.plan(self._workload._replace(longest=np.maximum(longest, self._workload.longest).tolist()))
        return passes

    def run(
        self,
        updates: Iterable[Update],
        done: int,
        total: int | None,
        pause_after: Callable[[int, Update], bool] = lambda step, update: False,
        on_begin: Callable[[int], None] = lambda step: None,
    ) -> Generator[Result]:
        """Make the updates that follow number `done`, of `total`, and yield each one's result.

        A result comes after the next update has been queued, so that the device never waits for the host. Where
        `pause_after` says so, it comes at once and is `paused`: only then may the caller use the model, or stop.
        """
        previous: _Started | None = None
        with closing(prefetch(self._prepare(updates, done + 1), 4)) as prepared:
            asked_at = time.perf_counter()
            try:
                for step, (update, passes) in enumerate(prepared, done + 1):
                    waited = time.perf_counter() - asked_at
                    on_begin(step)
                    passes = passes or self._plan_again_for(update, step)
                    metrics = self._start(passes, schedule_factor(self._optimizer.recipe, step, total))
                    started = _Started(step, update, _tokens(passes), metrics, time.perf_counter() - asked_at, waited)
                    if previous:
                        yield self._finish(previous, paused=False)
                    previous = None if step == done + 1 or pause_after(step, update) else started
                    if previous is None:
                        yield self._finish(started, paused=True)
                    asked_at = time.perf_counter()
            except InputFailed:
                if previous:
                    yield self._finish(previous, paused=False)
                if self._used_rows:
                    self._used_rows.write_back()
                raise
        if previous:
            yield self._finish(previous, paused=True)

    def _start(self, passes: Passes, rate_factor: float) -> Tensor:
        for number, batches in enumerate(passes):
            self.stepper.accumulate(batches, first=number == 0)
        return self.stepper.apply(rate_factor)

    def _finish(self, started: _Started, paused: bool) -> Result:
        waiting_since = time.perf_counter()
        metrics = Metrics.of(started.metrics)
        seconds = started.seconds + time.perf_counter() - waiting_since
        if self._transfer_seconds is None:  # the first update, after which there is always a pause
            self._describe(metrics, started.tokens)
            give_back_freed_memory()
            moves = len(started.tokens) * self._workers > 1 or self._needs.settings.offload
            self._transfer_seconds = self.stepper.transfer_seconds() if moves else 0.0
        self._check_finite(started.step, metrics)
        if self._used_rows and metrics.finite:
            self._used_rows.decay(metrics.learning_rate * self._optimizer.recipe.weight_decay)
        if self._used_rows and paused:
            self._used_rows.write_back()
        other_seconds = {"input": started.waited, "transfer": self._transfer_seconds}
        return Result(started.step, started.update, metrics, started.tokens, seconds, other_seconds, paused)

    def _describe(self, metrics: Metrics, tokens: list[int]) -> None:
        engine, model = self._engine, self.model
        how = "mixed_bfloat16" if model.dtype == "bfloat16" else model.dtype
        if model.float8:
            how += " with float8"
        if self._needs.fused_attention:
            how += ", with fused attention"
        if self._workers > 1:
            how += f", as worker {self._worker} of {self._workers}"
        parts = (
            f"{device} {count / max(1, sum(tokens)):.0%}" for device, count in zip(engine.devices, tokens, strict=True)
        )
        say(f"Training with {engine.name} in {how}. Shares of the tokens: {', '.join(parts)}")
        if model.frozen:
            sizes = [(parameter.size, parameter.trainable) for parameter in self._needs.parameters.values()]
            trained, total = sum(size for size, trainable in sizes if trainable), sum(size for size, _ in sizes)
            say(f"{trained:,} of {total:,} parameters are trained ({trained / total:.2%}).")
        loss, guessing = metrics.totals.loss / max(1, metrics.totals.tokens), math.log(model.config.vocab_size)
        if loss > 2 * guessing:
            say(
                f"The first loss is {loss:.1f}, far above the {guessing:.1f} of guessing. An untuned mT5 starts so; "
                "a converted model that does has the wrong --function, --scale-output or tokenizer."
            )

    def _check_finite(self, step: int, metrics: Metrics) -> None:
        if metrics.finite:
            self._bad_steps.clear()
            return
        self._bad_steps.append(step)
        what = "gradient" if math.isfinite(metrics.totals.loss) else "loss"
        if len(self._bad_steps) >= _PATIENCE:
            raise UserError(
                f"The {what} was not finite in updates {self._bad_steps[0]} to {step}. None of them reached "
                "the weights. Try a lower --learning-rate, or --precision float32."
            )
        say(f"Update {step} was skipped: its {what} is not finite.")


def _tokens(passes: Passes) -> list[int]:
    """The real ones on each replica."""
    return [
        sum(int(batch.source.grid.lengths.sum() + batch.target.grid.lengths.sum()) for batch in batches)
        for batches in zip(*passes, strict=True)
    ]
