"""What the trainer hands back. Imports no Keras."""

import math
from typing import NamedTuple

import numpy as np

from t5_finetune.errors import UserError
from t5_finetune.feed.updates import Update
from t5_finetune.model.batch import Tensor, Totals


class Metrics(NamedTuple):
    totals: Totals
    gradient_norm: float
    learning_rate: float

    @classmethod
    def of(cls, vector: Tensor) -> "Metrics":
        """Waits for the device."""
        *totals, gradient_norm, learning_rate = np.asarray(vector).tolist()
        return cls(Totals(*totals), gradient_norm, learning_rate)

    @property
    def finite(self) -> bool:
        return math.isfinite(self.totals.loss + self.gradient_norm)


class Result(NamedTuple):
    """A finished update."""

    step: int
    update: Update
    metrics: Metrics
    tokens: list[int]  # real ones, on each of this machine's replicas
    seconds: float  # that the host spent on it, waiting included
    other_seconds: dict[str, float]  # waiting for input, and the transfers between devices as timed alone
    paused: bool  # no later update has begun, so the model is as this one left it

    @property
    def all_tokens(self) -> int:
        return sum(len(source) + len(target) for source, target in self.update.examples)


class InputFailed(UserError):
    """The data could not be read any further. The model is as the last result left it."""
