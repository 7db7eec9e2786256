"""Guesses at the next tokens, by looking up the last few in the source and in the output so far.

Summaries, corrections and answers repeat runs of their source. A step is fed the guesses after the current token, and
keeps as many as the model would have chosen itself. So the output is the same, and takes fewer steps. The method is
known as prompt lookup decoding.

    source     7 8 9 4 5 1
    output     0 3 7 8          so a step of width 3 is fed 8 9 4
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from keras import ops

from t5_finetune.model.batch import Tensor

WIDTHS = (1, 2, 4, 8)  # the tokens that a step may be fed for each row: the current one, and guesses
SEARCHED_TOKENS = 1024  # of a source
_LONGEST_MATCH = 4


class Guessing(NamedTuple):
    source_ids: Tensor  # [rows, SEARCHED_TOKENS], filled up with -1
    offsets: Tensor  # 0, 1, 2 and so on, for each token that is fed


def tokens_to_feed(guessing: Guessing, sequences: Tensor, position: Tensor) -> Tensor:
    """[rows, width]: the token at each row's position in [rows, length] `sequences`, and the guesses."""
    text = ops.concatenate([guessing.source_ids, sequences], axis=1)
    size, now = text.shape[1], guessing.source_ids.shape[1] + position[:, None]
    places = ops.arange(size, dtype="int32")
    matches, matched = (
        places < now,
        0,
    )  # for each place, whether and how far the text up to there ends as the output does
    for back in range(_LONGEST_MATCH):
        earlier = ops.pad(text, ((0, 0), (back, 0)), constant_values=-1)[:, :size]
        matches = ops.logical_and(matches, earlier == ops.take_along_axis(text, now - back, axis=1))
        matched = matched + ops.cast(matches, "int32")
    best = ops.min(ops.where(matched == ops.max(matched, axis=1, keepdims=True), places, size), axis=1, keepdims=True)
    found = ops.minimum(ops.where(guessing.offsets == 0, now, best + guessing.offsets), size - 1)
    return ops.maximum(ops.take_along_axis(text, found, axis=1), 0)


def tokens_per_step(width: int, hit_rate: float) -> float:
    """A guess counts only if all before it were right."""
    return sum(hit_rate**guesses for guesses in range(width))


class HitRate:
    """The share of guesses that are right, judged from recent outputs, whether or not they were guessed at."""

    def __init__(self) -> None:
        self._hits, self._tokens = 4.0, 10.0

    def __float__(self) -> float:
        return self._hits / self._tokens

    def learn(self, source: np.ndarray, output: Sequence[int]) -> None:
        """A token counts as a hit if it stands in the source after the same two tokens."""
        ids = source[:SEARCHED_TOKENS].tolist()
        known = set(zip(ids, ids[1:], ids[2:], strict=False))
        hits = sum(run in known for run in zip(output, output[1:], output[2:], strict=False))
        self._hits, self._tokens = 0.97 * self._hits + hits, 0.97 * self._tokens + len(output) + 1
