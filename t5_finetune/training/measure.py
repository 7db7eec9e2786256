"""Times training with given settings, in a process of its own: memory peaks and failures then belong to one trial."""

import os
import resource
import sys
import time
from functools import partial
from itertools import cycle, islice
from typing import Any, NamedTuple

import numpy as np

from t5_finetune.feed.updates import Update
from t5_finetune.settings.training import Building
from t5_finetune.training.result import OutOfMemory
from t5_finetune.weights.load import load_checkpoint
from t5_finetune.workers import WorkerDied, parallel_map


class Measurement(NamedTuple):
    replicas: int
    on_gpu: bool
    examples_per_second: float
    tokens_per_second: float
    transfer_share: float
    held_bytes: int  # on one device, between updates
    peak_bytes: int  # of one GPU, or on the CPU of the whole process


def process_peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _measure(name: str, settings: Building, lengths: np.ndarray, batch_size: int, steps: int) -> Measurement:
    from t5_finetune.engines import start_engine
    from t5_finetune.training.builder import place

    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    engine = start_engine(settings)
    try:
        return _timed(place(load_checkpoint(name, settings), engine, settings), lengths, batch_size, steps)
    except Exception as error:
        if engine.is_out_of_memory(error):
            raise OutOfMemory(str(error)) from None
        raise


def _timed(model: Any, lengths: np.ndarray, batch_size: int, steps: int) -> Measurement:
    engine = model.engine
    trainer, random = model.make_trainer(), np.random.default_rng(0)
    rows = cycle(random.permutation(lengths))
    # What the tokens are makes no difference to the time.
    draw: Any = partial(random.integers, 1, model.config.vocab_size)
    updates = [Update([(draw(a), draw(b)) for a, b in islice(rows, batch_size)]) for _ in range(steps + 2)]
    results = trainer.run(updates, trainer.plan(lengths, batch_size, 1), 0, len(updates))
    for result in islice(results, 2):  # compile, and settle
        np.asarray(result.pending)
    start, timed = time.perf_counter(), list(results)
    np.asarray(timed[-1].pending)
    seconds = time.perf_counter() - start
    return Measurement(
        len(engine.devices),
        engine.on_gpu,
        steps * batch_size / seconds,
        sum(result.all_tokens for result in timed) / seconds,
        min(1.0, sum(result.other_seconds["transfer"] for result in timed) / seconds),
        trainer.stepper.held_bytes(),
        engine.peak_bytes() or process_peak_bytes(),
    )


def measure(name: str, settings: Building, lengths: np.ndarray, batch_size: int, steps: int) -> Measurement | None:
    """None if it runs out of memory. `lengths` is [examples, 2]."""
    try:
        (found,) = parallel_map(partial(_measure, name, settings, lengths, batch_size), [steps], workers=1)
    except (WorkerDied, OutOfMemory):
        return None
    return found
