"""The training loop, under both `model.fit` and the commands."""

import math
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing

import numpy as np
import psutil

from t5_finetune.console import say
from t5_finetune.engines.base import Engine, Variables
from t5_finetune.errors import UserError
from t5_finetune.feed.layout import Batch, Shape, lay_out, lengths_of, without_start
from t5_finetune.feed.planner import Planner
from t5_finetune.feed.updates import Update
from t5_finetune.model.loss import batch_totals
from t5_finetune.model.t5 import T5
from t5_finetune.settings import Memory
from t5_finetune.training.optimizers import Optimizer, schedule_factor
from t5_finetune.training.result import InputFailed, Result
from t5_finetune.workers import prefetch

_PATIENCE = 10  # updates in a row that are not finite


class Trainer:
    def __init__(self, engine: Engine, model: T5, weights: Variables, optimizer: Optimizer, memory: Memory) -> None:
        self._engine, self._model, self._optimizer, self._memory = engine, model, optimizer, memory
        self.stepper = engine.stepper(
            lambda values, batch: batch_totals(model, values, batch, gradients=True),
            optimizer.update,
            weights,
            optimizer.state,
        )
        self._described = False
        self._bad_steps: list[int] = []

    def _fits(self, shape: Shape) -> bool:
        if not self._engine.on_gpu:
            # The kernel kills a process that takes too much, so on the CPU this is reckoned instead of tried.
            config = self._model.config
            layers = 2 if self._memory.remat else config.encoder_layers + config.decoder_layers
            scores = shape.rows * config.heads * (shape.source_length + shape.target_length) ** 2
            dense = (shape.source_tokens + shape.target_tokens) * (4 * config.ffn_dim + 8 * config.hidden_dim)
            needed = 4 * layers * (2 * scores + dense) * len(self._engine.devices)
            return self._memory.accumulate is not None or shape.rows == 1 or needed < psutil.virtual_memory().available
        try:
            empty = lay_out([], [], shape, self._model.config)
            np.asarray(self.stepper.accumulate([empty] * len(self._engine.devices), True))
            np.asarray(self.stepper.apply(0.0))  # with no tokens it changes nothing
        except Exception as error:
            if self._engine.is_out_of_memory(error):
                return False
            raise
        return True

    def plan(self, lengths: np.ndarray, batch_size: int, steps: int | None, longest: Sequence[int] = (1, 1)) -> Planner:
        """Choose the shapes, with as much accumulation as the largest of them needs to fit."""
        replicas, accumulate = len(self._engine.devices), self._memory.accumulate or 1
        # Each further shape takes padding off every update, and takes a compilation, which a short run cannot repay.
        repaid_after = 10_000 if self._engine.on_gpu else 150
        shapes = 4 if steps is None else min(4, 1 + int(math.log(max(1, 3 * steps / repaid_after), 3)))
        while True:
            planner = Planner(lengths, batch_size, replicas, accumulate, shapes, longest)
            if self._fits(planner.shapes[-1]):
                if accumulate > 1:
                    say(f"Each update is accumulated over {accumulate} passes.")
                return planner
            if self._memory.accumulate or planner.shapes[-1].rows == 1:
                first = "Raise or leave out --accumulate" if self._memory.accumulate else "One example is too much"
                raise UserError(
                    f"The largest batch does not fit in the device's memory. {first}; or try --remat, "
                    "--optimizer adafactor, a lower --max-source-length, or `t5-finetune vocab prune`."
                )
            accumulate *= 2

    def _prepare(
        self, updates: Iterable[Update], planner: Planner, first_step: int
    ) -> Iterator[tuple[Update, list[list[Batch]]]]:
        config, seed = self._model.config, self._optimizer.recipe.seed
        try:
            for step, update in enumerate(updates, first_step):
                examples = without_start(update.examples, config)
                passes = planner.passes(lengths_of(examples))
                yield (
                    update,
                    [[lay_out(examples, own, shape, config, seed, step) for own in shares] for shape, shares in passes],
                )
        except UserError as error:
            raise InputFailed(str(error)) from error

    def run(
        self,
        updates: Iterable[Update],
        planner: Planner,
        done: int,
        total: int | None,
        on_begin: Callable[[int], None] = lambda step: None,
    ) -> Generator[Result]:
        """Make the updates that follow number `done`, of `total`. None is started until the last one was taken."""
        with closing(prefetch(self._prepare(updates, planner, done + 1), 4)) as prepared:
            waiting = time.perf_counter()
            for step, (update, passes) in enumerate(prepared, done + 1):
                waited = time.perf_counter() - waiting
                on_begin(step)
                for number, batches in enumerate(passes):
                    self.stepper.accumulate(batches, number == 0)
                pending = self.stepper.apply(schedule_factor(self._optimizer.recipe, step, total))
                tokens = [
                    sum(int(b[side]["mask"].sum()) for b in own for side in ("source", "target"))
                    for own in zip(*passes, strict=True)
                ]
                yield Result(step, update, tokens, {"waiting for input": waited}, pending)
                waiting = time.perf_counter()

    def check(self, result: Result) -> None:
        """Tell the user what a finished update shows. Call it for each result, in order."""
        metrics, engine = result.metrics, self._engine
        if not self._described:
            self._described = True
            shares = ", ".join(
                f"{d} {n / sum(result.tokens):.0%}" for d, n in zip(engine.devices, result.tokens, strict=True)
            )
            precision = "mixed_bfloat16" if self._model.dtype == "bfloat16" else self._model.dtype
            say(f"Training with {engine.name} in {precision}. Devices and their shares of the tokens: {shares}")
            loss, chance = metrics.summed_loss / metrics.target_tokens, math.log(self._model.config.vocab_size)
            if loss > 2 * chance:
                say(
                    f"The first loss is {loss:.1f}, far above the {chance:.1f} of guessing. An untuned mT5 starts so; "
                    "a converted model that does has the wrong --function, --scale-output or tokenizer."
                )
        if metrics.finite:
            self._bad_steps.clear()
            return
        self._bad_steps.append(result.step)
        what = "gradient" if math.isfinite(metrics.summed_loss) else "loss"
        if len(self._bad_steps) >= _PATIENCE:
            raise UserError(
                f"The {what} was not finite in updates {self._bad_steps[0]} to {result.step}. None of them reached "
                "the weights. Try a lower --learning-rate, or --precision float32."
            )
        say(f"Update {result.step} was skipped: its {what} is not finite.")
