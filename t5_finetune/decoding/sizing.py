"""Chooses the shape of the running batch, for the requests that run and those that are next."""

from collections.abc import Callable, Sequence
from functools import cache

import numpy as np

from t5_finetune.decoding.guessing import WIDTHS, tokens_per_step
from t5_finetune.decoding.memory import generation_bytes
from t5_finetune.decoding.request import Request
from t5_finetune.decoding.runtime import Runtime
from t5_finetune.decoding.shapes import BatchShape, ShapeChooser, power_of_two, rounded_up, source_pages, target_pages

_USUAL_OUTPUT = 64  # tokens that a row gets room for, until it shows that it needs more
_USUAL_STEPS = 16  # that a waiting text is expected to take, at the least


def recorded_length(max_length: int) -> int:
    """Recording a long output costs little, so a few lengths serve all."""
    return max(1024, power_of_two(max_length)) if max_length > 256 else 256


class Sizing:
    def __init__(self, runtime: Runtime, beams: int, chooser: ShapeChooser[BatchShape]) -> None:
        self._runtime, self._beams, self.chooser = runtime, beams, chooser
        # With fewer queries XLA's CPU compiler takes other kernels, which round differently, and are no faster.
        is_bfloat16_on_cpu = runtime.model.dtype == "bfloat16" and not runtime.engine.on_gpu
        self._least_queries = power_of_two(8 / beams) if is_bfloat16_on_cpu else 1
        self._is_float32_on_cpu = runtime.model.dtype == "float32" and not runtime.engine.on_gpu
        self._waste = 0.0  # since the batch was last in the best shape

    def reckon(self, shape: BatchShape, longest_source: int) -> int:
        model = self._runtime.model
        return generation_bytes(model.config, model.dtype, self._beams, shape, longest_source)

    def shape_for(self, rows: int, sources: Sequence[int], targets: Sequence[int], max_length: int) -> BatchShape:
        """With `rows` on each replica, for sources and outputs of about these lengths. It holds the longest."""
        rows = power_of_two(rows)
        pools = []
        for pages in ([source_pages(n) for n in sources], [target_pages(n, self._beams) for n in targets]):
            # A pool that is a little too small only keeps a few texts waiting, and one too large slows every step.
            pools.append(rounded_up(max(*pages, self._least_queries, 0.9 * rows * sum(pages) / len(pages))))
        if self._beams > 1:
            return BatchShape(max(rows, self._least_queries), pools[0], pools[1], recorded_length(max_length))
        return self.at_best_width(BatchShape(rows, pools[0], pools[1], recorded_length(max_length)))

    def _step_cost(self, shape: BatchShape) -> float:
        cost = self._runtime.costs.step(self._runtime.model.config, self._beams, shape)
        # With one query, XLA multiplies by the weights as they lie, and does not lay them out anew.
        return cost / 2 if self._is_float32_on_cpu and shape.rows * self._beams * shape.width == 1 else cost

    def _token_cost(self, shape: BatchShape, hit_rate: float | None = None) -> float:
        """Of one more token in every row."""
        hit_rate = float(self._runtime.hit_rate) if hit_rate is None else hit_rate
        return self._step_cost(shape) / tokens_per_step(shape.width, hit_rate)

    def at_best_width(self, shape: BatchShape, hit_rate: float | None = None) -> BatchShape:
        """For this share of right guesses; by default, that of the outputs so far. Beams are not guessed at."""
        if self._beams > 1:
            return shape
        shapes = [shape._replace(width=width) for width in WIDTHS if shape.rows * width >= self._least_queries]
        return min(shapes, key=lambda shape: self._token_cost(shape, hit_rate))

    def ideal(self, requests: Sequence[Request], steps: int) -> BatchShape:
        return self.shape_for(
            -(-len(requests) // self._runtime.replicas),
            [len(request.source) for request in requests],
            [min(request.max_length, max(_USUAL_OUTPUT, 2 * (request.position + steps))) for request in requests],
            max(request.max_length for request in requests),
        )

    def _counter(self, requests: Sequence[Request], steps: int) -> Callable[[BatchShape], int]:
        """How many of these requests, from the first on, a shape holds through their next steps."""
        replicas = self._runtime.replicas
        limits = np.array([request.max_length for request in requests])
        positions = np.array([request.position for request in requests])
        sources = np.array([source_pages(len(request.source)) for request in requests])

        @cache
        def held(shape: BatchShape) -> int:
            reached = np.minimum(positions + shape.steps_of(steps) * shape.width, limits)
            targets = np.array([target_pages(position, self._beams) for position in reached.tolist()])
            fit = (limits <= shape.length) & (sources <= shape.source_pages) & (targets <= shape.target_pages)
            fit &= sources.cumsum() <= replicas * shape.source_pages
            fit &= targets.cumsum() <= replicas * shape.target_pages
            return min(int(np.logical_and.accumulate(fit).sum()), replicas * shape.rows)

        return held

    def choose(
        self,
        current: BatchShape | None,
        requests: Sequence[Request],
        running: int,
        backlog: int,
        steps: int,
        fits: Callable[[BatchShape], bool],
    ) -> BatchShape:
        """The first `running` of `requests` are in the `current` batch, and `backlog` texts are waiting in all."""
        runtime, held = self._runtime, self._counter(requests, steps)
        count = len(requests)
        while not fits(ideal := self.ideal(requests[:count], steps)) and count > 1:
            if fits(ideal := ideal._replace(width=1)):  # rows are worth more than guesses
                break
            count //= 2

        def cost(shape: BatchShape) -> float:
            return self._token_cost(shape) / max(1, held(shape))

        # A running row that finds no room starts again, so that is only for when nothing else can be had.
        usable = [shape for shape in self.chooser.compiled if held(shape) and fits(shape)]
        most = max(map(held, usable if self.chooser.frozen else [*usable, ideal]), default=0)
        usable = [shape for shape in usable if held(shape) >= min(running, most)]
        if usable and held(ideal) < min(running, most):
            ideal = usable[0]
        # An output that is already long is likely to go on for as long again.
        still_to_run = sum(min(request.position, request.max_length - request.position) for request in requests)
        now, ahead = held(ideal) * steps, backlog * _USUAL_STEPS + still_to_run // 2
        best = self.chooser.choose(ideal, usable, cost, now, ahead)
        if current is None or current not in usable or best == current:
            self._waste = 0.0
            return best
        saving = cost(current) - cost(best)
        self._waste += saving * now
        moving = runtime.costs.moving * self._step_cost(current if running else best)
        return best if best.has_pools_of(current) or self._waste + saving * ahead > moving else current
