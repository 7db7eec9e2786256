"""What the trainer hands back. Imports no Keras."""

import math
import time
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from t5_finetune.errors import UserError
from t5_finetune.feed.updates import Update


class Metrics(NamedTuple):
    summed_loss: float
    target_tokens: float
    correct: float
    gradient_norm: float
    learning_rate: float

    @property
    def finite(self) -> bool:
        return math.isfinite(self.summed_loss + self.gradient_norm)


@dataclass
class Result:
    """An update that the device may still be working on."""

    step: int
    update: Update
    tokens: list[int]  # real ones, on each replica
    other_seconds: dict[str, float]  # waiting for input, and the transfers between devices as timed alone
    pending: Any
    seconds: float  # that the host spent on it; reading `metrics` adds the wait for the device

    @property
    def all_tokens(self) -> int:
        return sum(len(source) + len(target) for source, target in self.update.examples)

    @cached_property
    def metrics(self) -> Metrics:
        """Waits for the device. Read it one update late, and the device never waits for the host."""
        start = time.perf_counter()
        metrics = Metrics(*np.asarray(self.pending).tolist())
        self.seconds += time.perf_counter() - start
        return metrics


class OutOfMemory(UserError):
    pass


class InputFailed(UserError):
    """The data could not be read any further. The model is as the last update left it."""
