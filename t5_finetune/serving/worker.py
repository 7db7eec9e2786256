"""The thread that runs the model. Requests of all clients share its batches."""

import logging
import queue
import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple

from t5_finetune.decoding.predictor import Predictor
from t5_finetune.decoding.request import Request
from t5_finetune.decoding.scheduler import PreparedModel, Scheduler
from t5_finetune.decoding.search import Method
from t5_finetune.decoding.shapes import BatchShape, EncoderShape, encoder_length
from t5_finetune.decoding.sizing import Sizing
from t5_finetune.settings.decoding import Decoding
from t5_finetune.text.tokenizers.base import Tokenizer

_USUAL_SOURCE, _USUAL_OUTPUT = 256, 64  # tokens that a batch has room for in each row
_HIT_RATES = 0.0, 0.7  # of guesses: for outputs that do not copy from their source, and for those that do


class Watcher(NamedTuple):
    """Its functions are called on the worker's thread."""

    on_progress: Callable[[], object]  # when a request has ended; with `every_step`, also when it has more tokens
    on_failure: Callable[[], object]
    every_step: bool


class Limits(NamedTuple):
    source_tokens: int
    output_tokens: int
    rows: int | None  # that run at once, over all devices; None goes by the device


def _batch_shapes(sizing: Sizing, most_rows: int, limits: Limits, usual_output: int) -> list[BatchShape]:
    """For 1, 4, 16 and so on rows. Each also has room for the longest source with the longest output."""
    longest = sizing.shape_for(1, [limits.source_tokens], [limits.output_tokens], limits.output_tokens)
    counts = [4**power for power in range(most_rows.bit_length()) if 4**power < most_rows]
    usual = [min(_USUAL_SOURCE, limits.source_tokens)], [usual_output]
    shapes = [sizing.shape_for(rows, *usual, limits.output_tokens) for rows in [*counts, most_rows]]
    shapes = [BatchShape(*map(max, shape, longest)) for shape in shapes]
    return list(dict.fromkeys(sizing.at_best_width(shape, rate) for shape in shapes for rate in _HIT_RATES))


def _encoder_shapes(longest: int, busy_tokens: int) -> list[EncoderShape]:
    """One row of each length, and several rows of the usual lengths for when many texts wait."""
    lengths = sorted({encoder_length(tokens) for tokens in [*range(64, longest, 64), longest]})
    shapes = [EncoderShape(1, length) for length in lengths]
    for length in {min(lengths[-1], _USUAL_SOURCE), min(lengths[-1], 2 * _USUAL_SOURCE)}:
        counts = {busy_tokens // length, busy_tokens // length // 8}
        shapes += [EncoderShape(rows, length) for rows in sorted(counts) if rows > 1]
    return shapes


class Worker:
    def __init__(self, predictor: Predictor, tokenizer: Tokenizer, decoding: Decoding, limits: Limits) -> None:
        """Compiles all that any request within `limits` can need."""
        self.runtime, self.running = predictor.runtime, 0
        self._model, vocabulary = PreparedModel(self.runtime), predictor.vocabulary(tokenizer)
        self._inbox: queue.SimpleQueue[tuple[Sequence[Request], int, Watcher] | None] = queue.SimpleQueue()
        self._watchers: dict[Request, Watcher] = {}
        self._thread = threading.Thread(target=self._run, name="t5-finetune worker", daemon=True)
        # Greedy and sampled rows share a batch. Beams have one of their own.
        self._schedulers: dict[int, Scheduler] = {}
        widths = sorted({1, decoding.beams})
        usual_output = min(_USUAL_OUTPUT, decoding.max_length or _USUAL_OUTPUT)
        for beams in widths:
            method = Method.of(decoding)._replace(beams=beams, samples=beams == 1)
            rows = limits.rows or predictor.batch_size(Decoding(beams=beams))
            self._schedulers[beams] = scheduler = Scheduler(self._model, method, vocabulary, rows)
            least, *larger = _batch_shapes(scheduler.sizing, -(-rows // self.runtime.replicas), limits, usual_output)
            budget = self._model.budget / len(widths)
            fitting = [shape for shape in larger if scheduler.sizing.reckon(shape, limits.source_tokens) <= budget]
            encoder_shapes = _encoder_shapes(limits.source_tokens, self.runtime.costs.encoder_tokens)
            for shape in reversed(fitting):
                scheduler.warm_up(shape, [], limits.source_tokens)
            scheduler.warm_up(least, encoder_shapes, limits.source_tokens)
            scheduler.sizing.chooser.frozen = True
        self.runtime.encoder_shapes.frozen = True

    def start(self) -> None:
        self._thread.start()

    @property
    def is_alive(self) -> bool:
        return self._thread.is_alive()

    def submit(self, requests: Sequence[Request], beams: int, watcher: Watcher) -> None:
        """To withdraw a request, set its `cancelled`."""
        self._inbox.put((requests, beams, watcher))

    def stop(self) -> None:
        self._inbox.put(None)
        self._thread.join()
        for scheduler in self._schedulers.values():
            scheduler.close()

    def _run(self) -> None:
        while True:
            while not self._watchers or not self._inbox.empty():
                if (submitted := self._inbox.get()) is None:
                    return
                requests, beams, watcher = submitted
                self._schedulers[beams].waiting.extend(requests)
                self._watchers.update(dict.fromkeys(requests, watcher))
            for scheduler in self._schedulers.values():
                self._step(scheduler)
            self.running = sum(len(scheduler.running) for scheduler in self._schedulers.values())

    def _step(self, scheduler: Scheduler) -> None:
        for request in scheduler.drop_cancelled():
            del self._watchers[request]
        in_hand = [*scheduler.running, *scheduler.waiting]
        try:
            advanced = scheduler.step()
        except Exception:  # these requests are lost, and the server goes on
            logging.getLogger(__name__).exception("Generation failed.")
            scheduler.release()
            scheduler.waiting.clear()
            for watcher in {self._watchers.pop(request) for request in in_hand}:
                watcher.on_failure()
            return
        news = [request for request in advanced if request.ended or self._watchers[request].every_step]
        for watcher in {self._watchers[request] for request in news if not request.cancelled}:
            watcher.on_progress()
        for request in advanced:
            if request.ended:
                del self._watchers[request]
