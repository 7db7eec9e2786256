"""The training loop, under both `model.fit` and the commands."""

import math
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from functools import partial

import numpy as np
import psutil

from t5_finetune.console import say
from t5_finetune.engines.base import Engine, Variables
from t5_finetune.errors import UserError
from t5_finetune.feed.layout import Batch, Shape, lay_out, lengths_of, without_start
from t5_finetune.feed.planner import Planner
from t5_finetune.feed.updates import Update
from t5_finetune.machine.hardware import float8_products
from t5_finetune.model.loss import batch_totals
from t5_finetune.model.t5 import T5
from t5_finetune.settings.training import Memory
from t5_finetune.training.optimizers import Optimizer, schedule_factor
from t5_finetune.training.result import InputFailed, OutOfMemory, Result
from t5_finetune.workers import prefetch

_PATIENCE = 10  # updates in a row that are not finite


class Trainer:
    def __init__(self, engine: Engine, model: T5, weights: Variables, optimizer: Optimizer, memory: Memory) -> None:
        self._engine, self._model, self._optimizer, self._memory = engine, model, optimizer, memory
        self.stepper = engine.stepper(partial(batch_totals, model, gradients=True), optimizer, weights, memory)
        self._workers, self._worker = (engine.cluster.size, engine.cluster.index) if engine.cluster else (1, 0)
        self._transfer: float | None = None
        self._described = False
        self._bad_steps: list[int] = []

    def _empty(self, shape: Shape) -> list[Batch]:
        return [lay_out([], [], shape, self._model.config)] * len(self._engine.devices)

    def _fits(self, shape: Shape) -> bool:
        if not self._engine.on_gpu:
            # The kernel kills a process that takes too much, so on the CPU this is reckoned instead of tried.
            config = self._model.config
            layers = 2 if self._memory.remat else config.encoder_layers + config.decoder_layers
            source, target = shape.source_length, shape.target_length
            scores = config.heads * (shape.packed_rows * source**2 + shape.rows * target * (2 * source + target))
            dense = (shape.source_tokens + shape.target_tokens) * (4 * config.ffn_dim + 8 * config.hidden_dim)
            # Four bytes a value, and as much again for saving and validating, which do not reuse a pass's memory.
            needed = 8 * layers * (2 * scores + dense) * len(self._engine.devices)
            return self._memory.accumulate is not None or shape.rows == 1 or needed < psutil.virtual_memory().available
        try:
            np.asarray(self.stepper.accumulate(self._empty(shape), True))
            if not self._engine.cluster:  # whose workers may each need another number of tries
                np.asarray(self.stepper.apply(0.0))  # with no tokens it changes nothing
        except Exception as error:
            if self._engine.is_out_of_memory(error):
                return False
            raise
        return True

    def plan(self, lengths: np.ndarray, batch_size: int, steps: int | None, longest: Sequence[int] = (1, 1)) -> Planner:
        """Choose the shapes, with as much accumulation as the largest of them needs to fit."""
        replicas, accumulate = len(self._engine.devices) * self._workers, self._memory.accumulate or 1
        # Each further shape takes padding off every update, and takes a compilation, which a short run cannot repay.
        repaid_after = 10_000 if self._engine.on_gpu else 150
        shapes = 4 if steps is None else min(4, 1 + int(math.log(max(1, 3 * steps / repaid_after), 3)))
        while True:
            planner = Planner(lengths, batch_size, replicas, accumulate, shapes, longest)
            if self._fits(planner.shapes[-1]):
                break
            if self._memory.accumulate or planner.shapes[-1].rows == 1:
                first = "Raise or leave out --accumulate" if self._memory.accumulate else "One example is too much"
                raise OutOfMemory(
                    f"The largest batch does not fit in the device's memory. {first}; or try --remat, "
                    "--optimizer adafactor, a lower --max-source-length, or `t5-finetune vocab prune`."
                )
            accumulate *= 2
        if cluster := self._engine.cluster:  # all must deal examples in the same way
            accumulate = max(map(int, cluster.gather(b"%d" % accumulate)))
            planner = Planner(lengths, batch_size, replicas, accumulate, shapes, longest)
        if accumulate > 1:
            say(f"Each update is accumulated over {accumulate} passes.")
        if self._model.float8 and not (
            self._engine.on_gpu and float8_products(self.stepper.compiled_text(self._empty(planner.shapes[-1])))
        ):
            lacking = "The compiled program" if self._engine.on_gpu else "This hardware"
            say(f"{lacking} has no float8 kernel: values are rounded, then multiplied as usual, which is slower.")
        return planner

    def _prepare(
        self, updates: Iterable[Update], planner: Planner, first_step: int
    ) -> Iterator[tuple[Update, list[list[Batch]]]]:
        config, seed = self._model.config, self._optimizer.recipe.seed
        try:
            for step, update in enumerate(updates, first_step):
                examples = without_start(update.examples, config)
                passes = planner.passes(lengths_of(examples))
                own = [(shape, shares[self._worker :: self._workers]) for shape, shares in passes]
                yield (
                    update,
                    [[lay_out(examples, s, shape, config, seed, step) for s in shares] for shape, shares in own],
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
                if self._transfer is None:
                    np.asarray(pending)
                    moves = len(tokens) * self._workers > 1 or self._memory.offload
                    self._transfer = self.stepper.transfer_seconds() if moves else 0.0
                yield Result(
                    step,
                    update,
                    tokens,
                    {"input": waited, "transfer": self._transfer},
                    pending,
                    time.perf_counter() - waiting,
                )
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
            precision += " with float8" * self._model.float8
            precision += f", as worker {self._worker} of {self._workers}" * (self._workers > 1)
            say(f"Training with {engine.name} in {precision}. Shares of the tokens: {shares}")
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
