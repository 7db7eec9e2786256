"""Keras's `fit` and `evaluate` on the trainer: users' datasets in, callbacks out."""

import math
from collections.abc import Iterable, Iterator
from contextlib import closing
from itertools import chain, islice
from typing import Any

import keras
import numpy as np

from t5_finetune.errors import UserError
from t5_finetune.feed.generator import DataGenerator, as_example
from t5_finetune.feed.layout import Example, lengths_of
from t5_finetune.feed.planner import Planner
from t5_finetune.feed.updates import Update, batched
from t5_finetune.settings.data import Input
from t5_finetune.training.result import Result

_PLANNING_BATCHES = 64
_RAN_OUT = "The data ran out. For several epochs, pass something that can be iterated again."


def _is_batched_dataset(data: Any) -> bool:
    if not hasattr(data, "element_spec"):
        return False
    specs = data.element_spec
    if not isinstance(specs, tuple) or len(specs) != 2 or not all(hasattr(spec, "shape") for spec in specs):
        raise UserError(f"A dataset must yield (source_ids, target_ids), and this one yields {specs}.")
    return specs[0].shape.rank == 2


def _batches(data: Any, batch_size: int) -> Iterator[list[Example]]:
    if not _is_batched_dataset(data):
        return batched(map(as_example, data), batch_size)
    return (
        [
            as_example([np.trim_zeros(side, "b") for side in pair])
            for pair in zip(*(x.numpy() for x in batch), strict=True)
        ]
        for batch in data
    )


def _batch_count(data: Any, batch_size: int) -> int | None:
    try:
        return len(data) if _is_batched_dataset(data) else -(-len(data) // batch_size)
    except TypeError:
        return None


def _endless(first: Iterable[list[Example]], data: Any, batch_size: int) -> Iterator[list[Example]]:
    yield from first
    while True:
        batches = _batches(data, batch_size)
        if (batch := next(batches, None)) is None:
            raise UserError(_RAN_OUT)
        yield from chain([batch], batches)


def evaluate(model: Any, data: Any, batch_size: int, steps: int | None) -> dict[str, float]:
    batches = list(islice(_batches(data, batch_size), steps))
    if not batches:
        raise UserError("The validation data is empty.")
    return model.predictor.loss(list(chain.from_iterable(batches)), len(batches[0]))


def _train_epoch(
    model: Any, updates: Iterable[Update], planner: Planner, done: int, total: int | None, listeners: Any, in_step: bool
) -> tuple[int, dict[str, float]]:
    """With `in_step`, callbacks see the model as each update left it. Otherwise results are read one update late."""
    trainer, first = model.make_trainer(), done + 1
    sums = np.zeros(3)
    logs: dict[str, float] = {}

    def report(result: Result) -> None:
        trainer.check(result)
        sums[:] += result.metrics[:3] if result.metrics.finite else 0
        logs.update(loss=float(sums[0] / sums[1]) if sums[1] else math.nan, accuracy=float(sums[2] / max(sums[1], 1)))
        listeners.on_train_batch_end(result.step - first, dict(logs))

    late = None
    with closing(
        trainer.run(updates, planner, done, total, lambda step: listeners.on_train_batch_begin(step - first))
    ) as results:
        for result in results:
            done = result.step
            ready, late = (result, None) if in_step else (late, result)
            if ready:
                report(ready)
            if model.stop_training:
                break
    if late:
        report(late)
    if done < first:
        raise UserError(_RAN_OUT)
    return done, logs


def fit(
    model: Any,
    data: Any,
    epochs: int = 1,
    initial_epoch: int = 0,
    steps_per_epoch: int | None = None,
    batch_size: int = 32,
    validation_data: Any = None,
    validation_steps: int | None = None,
    callbacks: Iterable[keras.callbacks.Callback] | None = None,
    verbose: int | str = "auto",
) -> keras.callbacks.History:
    trainer, steps = model.make_trainer(), steps_per_epoch or _batch_count(data, batch_size)
    generator = getattr(data, "generator", data)
    if isinstance(generator, DataGenerator):  # so that generation prepares texts as training did
        if model.tokenizer and generator.tokenizer.fingerprint != model.tokenizer.fingerprint:
            raise UserError("The generator's tokenizer is not the model's. Give it `model.tokenizer`.")
        model.tokenizer = generator.tokenizer
        model.input_settings = Input(prefix=generator.prefix, max_source_length=generator.max_source_length)
        model.decoding = model.decoding.changed({"max_length": generator.max_target_length})
    rest = _batches(data, batch_size)
    sample = list(islice(rest, _PLANNING_BATCHES))
    if not sample:
        raise UserError("The training data is empty.")
    stream: Iterator[list[Example]] = chain(sample, rest)
    stream = _endless(stream, data, batch_size) if steps_per_epoch else stream

    callbacks = list(callbacks or [])
    listeners = keras.callbacks.CallbackList(
        callbacks, add_history=True, add_progbar=verbose != 0, model=model, verbose=verbose, epochs=epochs, steps=steps
    )
    model.stop_training = False
    listeners.on_train_begin()
    initial_epoch = getattr(model, "_initial_epoch", None) or initial_epoch  # set by BackupAndRestore
    done = int(model.optimizer.iterations.numpy())
    total = steps and done + steps * (epochs - initial_epoch)
    planner = trainer.plan(lengths_of(list(chain(*sample))), max(map(len, sample)), total and total - done)
    logs: dict[str, float] = {}
    for epoch in range(initial_epoch, epochs):
        if epoch > initial_epoch and not steps_per_epoch:
            stream = _batches(data, batch_size)
        listeners.on_epoch_begin(epoch)
        updates = map(Update, islice(stream, steps_per_epoch))
        done, logs = _train_epoch(model, updates, planner, done, total, listeners, in_step=bool(callbacks))
        if validation_data is not None:
            listeners.on_test_begin()
            figures = evaluate(model, validation_data, batch_size, validation_steps)
            listeners.on_test_end(figures)
            logs = logs | {f"val_{name}": value for name, value in figures.items()}
        listeners.on_epoch_end(epoch, logs)
        if model.stop_training:
            break
    listeners.on_train_end(logs)
    return model.history
