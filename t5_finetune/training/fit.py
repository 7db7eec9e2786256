"""Keras's `fit` on the trainer's loop: epochs, logs and callbacks."""

import math
from collections.abc import Iterable, Iterator
from contextlib import closing
from itertools import chain, islice

import keras
import numpy as np

from t5_finetune.decoding.predictor import Predictor
from t5_finetune.errors import UserError
from t5_finetune.feed.examples import Example, lengths_of
from t5_finetune.feed.planner import Workload
from t5_finetune.feed.updates import Update
from t5_finetune.model.batch import Totals
from t5_finetune.training.trainer import Trainer
from t5_finetune.training.user_data import RAN_OUT, UserData

_PLANNING_BATCHES = 64
Logs = dict[str, float]


def evaluate(predictor: Predictor, data: UserData, steps: int | None) -> Logs:
    batches = list(islice(data, steps))
    if not batches:
        raise UserError("The validation data is empty.")
    return predictor.loss(list(chain.from_iterable(batches)), len(batches[0]))


class Fit:
    """One call of `fit`. Callbacks see the model as each update left it; with none, the loop runs one ahead."""

    def __init__(
        self, model: keras.Model, trainer: Trainer, predictor: Predictor, callbacks: Iterable[keras.callbacks.Callback]
    ) -> None:
        self._model, self._trainer, self._predictor, self._callbacks = model, trainer, predictor, list(callbacks)
        self._done = 0  # updates that the optimizer has made

    def _epoch(self, batches: Iterable[list[Example]], total: int | None) -> Logs:
        listeners, first = self._listeners, self._done + 1
        sums, logs = Totals(), {}
        results = self._trainer.run(
            map(Update, batches),
            self._done,
            total,
            pause_after=lambda step, update: bool(self._callbacks),
            on_begin=lambda step: listeners.on_train_batch_begin(step - first),
        )
        with closing(results):
            for result in results:
                self._done = result.step
                if result.metrics.finite:
                    sums = Totals(*np.add(sums, result.metrics.totals).tolist())
                tokens = sums.tokens or math.nan
                logs = {"loss": sums.loss / tokens, "accuracy": sums.correct / tokens}
                listeners.on_train_batch_end(result.step - first, dict(logs))
                if self._model.stop_training and result.paused:
                    break
        if self._done < first:
            raise UserError(RAN_OUT)
        return logs

    def _validate(self, data: UserData, steps: int | None) -> Logs:
        self._listeners.on_test_begin()
        figures = evaluate(self._predictor, data, steps)
        self._listeners.on_test_end(figures)
        return {f"val_{name}": value for name, value in figures.items()}

    def __call__(
        self,
        data: UserData,
        epochs: range,
        steps_per_epoch: int | None,
        validation: UserData | None,
        validation_steps: int | None,
        verbose: int | str,
    ) -> keras.callbacks.History:
        model, steps = self._model, steps_per_epoch or data.batch_count()
        first_pass = iter(data)
        sample = list(islice(first_pass, _PLANNING_BATCHES))
        if not sample:
            raise UserError("The training data is empty.")
        stream: Iterator[list[Example]] = chain(sample, first_pass, data.again_and_again() if steps_per_epoch else ())
        self._listeners = keras.callbacks.CallbackList(
            self._callbacks,
            add_history=True,
            add_progbar=verbose != 0,
            model=model,
            verbose=verbose,
            epochs=epochs.stop,
            steps=steps,
        )
        model.stop_training = False
        self._listeners.on_train_begin()
        epochs = range(getattr(model, "_initial_epoch", None) or epochs.start, epochs.stop)  # BackupAndRestore sets it
        self._done = int(model.optimizer.iterations.numpy())
        remaining = steps and steps * len(epochs)
        total = remaining and self._done + remaining
        self._trainer.plan(Workload(lengths_of(list(chain(*sample))), max(map(len, sample)), remaining))
        logs: Logs = {}
        for epoch in epochs:
            if epoch > epochs.start and not steps_per_epoch:
                stream = iter(data)
            self._listeners.on_epoch_begin(epoch)
            logs = self._epoch(islice(stream, steps_per_epoch), total)
            if validation is not None:
                logs = logs | self._validate(validation, validation_steps)
            self._listeners.on_epoch_end(epoch, logs)
            if model.stop_training:
                break
        self._listeners.on_train_end(logs)
        return model.history
