"""Times training with given settings, in a process of its own: memory peaks and failures then belong to one trial."""

import os
import resource
import sys
import time
from functools import partial
from itertools import cycle, islice
from typing import NamedTuple

import numpy as np

from t5_finetune.engines import start_engine
from t5_finetune.engines.base import OutOfMemory
from t5_finetune.feed.planner import Workload
from t5_finetune.feed.updates import Update
from t5_finetune.settings.training import Building
from t5_finetune.training.builder import place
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
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    engine = start_engine(settings)
    model = place(load_checkpoint(name, settings, keep_adapter=True), engine, settings)
    trainer, random = model.make_trainer(), np.random.default_rng(0)
    rows = cycle(random.permutation(lengths))

    def any_ids(length: int) -> np.ndarray:  # what the tokens are makes no difference to the time
        return random.integers(1, model.config.vocab_size, length)

    updates = [Update([(any_ids(a), any_ids(b)) for a, b in islice(rows, batch_size)]) for _ in range(steps + 2)]
    trainer.plan(Workload(lengths, batch_size, 1))
    results = trainer.run(updates, 0, len(updates), pause_after=lambda step, update: step == 2)
    list(islice(results, 2))  # compile, and settle
    start, timed = time.perf_counter(), list(results)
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
