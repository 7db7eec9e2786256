"""T5's own objective: spans of the text are replaced by sentinels, and the target spells them out.

With sentinels X and Y, [1, 2, 3, 4, 5, 6, 7] may become the source [1, 2, X, 5, 6, Y] and the target [X, 3, 4, Y, 7].
"""

from collections.abc import Iterator
from functools import cache

import numpy as np

from t5_finetune.text.tokenizers.base import Tokenizer

_DENSITY = 0.15
_MEAN_SPAN = 3
_SHORTEST = 8  # tokens


def _counts(length: int) -> tuple[int, int]:
    hidden = max(1, round(length * _DENSITY))
    return hidden, max(1, round(hidden / _MEAN_SPAN))


@cache
def _window(source_room: int, target_room: int, sentinels: int) -> int:
    """The most tokens whose source and target both fit."""
    length = 2
    while True:
        hidden, spans = _counts(length + 1)
        if length + 1 - hidden + spans > source_room or hidden + spans > target_room or spans > sentinels:
            return length
        length += 1


def _partition(total: int, parts: int, random: np.random.Generator) -> list[int]:
    cuts = np.sort(random.permutation(total - 1)[: parts - 1] + 1)
    return np.diff([0, *cuts, total]).tolist()


def corrupt(
    document: str, tokenizer: Tokenizer, max_source_length: int, max_target_length: int, random: np.random.Generator
) -> Iterator[tuple[list[int], list[int]]]:
    ids = tokenizer.ids(document)
    special = len(tokenizer.wrap([]))
    window = _window(max_source_length - special, max_target_length - special, len(tokenizer.sentinel_ids))
    for start in range(0, len(ids) - _SHORTEST + 1, window):
        tokens = ids[start : start + window]
        hidden, spans = _counts(len(tokens))
        source: list[int] = []
        target: list[int] = []
        place = 0
        sizes = zip(_partition(len(tokens) - hidden, spans, random), _partition(hidden, spans, random), strict=True)
        for sentinel, (kept, dropped) in zip(tokenizer.sentinel_ids, sizes, strict=False):
            source += [*tokens[place : place + kept], sentinel]
            target += [sentinel, *tokens[place + kept : place + kept + dropped]]
            place += kept + dropped
        yield tokenizer.wrap(source, max_source_length), tokenizer.wrap(target, max_target_length)
