"""From the examples of one update to arrays of fixed shapes.

Each side of a batch holds its real tokens end to end, and the two index arrays that move them to and from the
[rows, length] grid of attention. Sources [5, 6, 1] and [7, 1], with length 3 and room for 6 tokens:

    ids    [5, 6, 1, 7, 1,  0]
    cell   [0, 1, 2, 3, 4, -1]      each token's place in the grid
    token  [0, 1, 2, 3, 4, -1]      each grid cell's token
    mask   [[1, 1, 1], [1, 1, 0]]
    keys   one word a token, from which its dropout masks are hashed

The encoder's attention is quadratic in the grid's length, so it has a grid of its own, `packed`, where short sources
share a row. Beside `cell` and `token`, it has each cell's `example` (-1 for padding) and `position` within it.
"""

from bisect import bisect_left, insort
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from t5_finetune.errors import UserError
from t5_finetune.model.config import ModelConfig

Example = tuple[np.ndarray, np.ndarray]  # source ids, target ids
Batch = dict[str, Any]


class Shape(NamedTuple):
    """What one compiled pass holds on one replica."""

    rows: int
    source_length: int
    target_length: int
    source_tokens: int
    target_tokens: int
    packed_rows: int


def without_start(examples: Sequence[Example], config: ModelConfig) -> list[Example]:
    """Targets as labels. T5-PEGASUS's begin with the start token, [CLS], which is fed but not predicted."""
    return [
        (source, target[1:] if len(target) > 1 and target[0] == config.start_id else target)
        for source, target in examples
    ]


def lengths_of(examples: Sequence[Example]) -> np.ndarray:
    return np.array([(len(source), len(target)) for source, target in examples], np.int64).reshape(-1, 2)


def check_ids(ids: np.ndarray, config: ModelConfig) -> None:
    """XLA clamps an index that is out of range, so a wrong tokenizer would otherwise go unnoticed."""
    if ids.size and not 0 <= ids.min() <= ids.max() < config.vocab_size:
        raise UserError(
            f"Token ids run from {ids.min()} to {ids.max()}, but the model has {config.vocab_size:,} tokens. "
            "Use the model's own tokenizer."
        )


def _hash(words: np.ndarray) -> np.ndarray:
    """SplitMix64's output function."""
    words = (words ^ (words >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ (words >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return words ^ (words >> np.uint64(31))


def pack(lengths: np.ndarray, length: int) -> np.ndarray:
    """Each sequence's first cell in a grid of few rows: longest first, each into the fullest row that has room."""
    starts = np.zeros(len(lengths), np.int64)
    rows: list[tuple[int, int]] = []  # the room left, and the row's number
    for index, size in sorted(enumerate(lengths.tolist()), key=lambda item: -item[1]):
        place = bisect_left(rows, (size, 0))
        room, row = rows.pop(place) if place < len(rows) else (length, len(rows))
        starts[index] = (row + 1) * length - room
        insort(rows, (room - size, row))
    return starts


def _filled(size: int, places: Any, values: Any, rest: int, dtype: type = np.int32) -> np.ndarray:
    array: np.ndarray = np.full(size, rest, dtype)
    array[places] = values
    return array


def _side(
    sequences: list[np.ndarray], seeds: np.ndarray, rows: int, length: int, tokens: int, packed_rows: int = 0
) -> Batch:
    lengths = np.array([len(sequence) for sequence in sequences], np.int64)
    example = np.repeat(np.arange(len(lengths)), lengths)
    real = np.arange(len(example))
    position = real - (np.cumsum(lengths) - lengths)[example]

    def grid(cells: np.ndarray, rows: int) -> Batch:
        return {"cell": _filled(tokens, real, cells, -1), "token": _filled(rows * length, cells, real, -1)}

    side = grid(example * length + position, rows)
    side["mask"] = side["token"].reshape(rows, length) >= 0
    side["ids"] = _filled(tokens, real, np.concatenate(sequences or [real]), 0)
    side["keys"] = _filled(
        tokens, real, _hash(seeds[example] + position.astype(np.uint64)) >> np.uint64(32), 0, np.uint32
    )
    if packed_rows:
        cells = pack(lengths, length)[example] + position
        side["packed"] = grid(cells, packed_rows) | {
            name: _filled(packed_rows * length, cells, values, -1).reshape(packed_rows, length)
            for name, values in (("example", example), ("position", position))
        }
    return side


def lay_out(
    examples: Sequence[Example], chosen: Sequence[int], shape: Shape, config: ModelConfig, seed: int = 0, step: int = 0
) -> Batch:
    """One replica's pass over the `chosen` examples of an update, whose targets have no start token."""
    update = _hash(np.array([seed << 32 | step], np.uint64))
    seeds = _hash(update + np.arange(2, dtype=np.uint64)[:, None] + 2 * np.array(chosen, np.uint64))
    source = _side(
        [examples[i][0] for i in chosen],
        seeds[0],
        shape.rows,
        shape.source_length,
        shape.source_tokens,
        shape.packed_rows,
    )
    target = _side([examples[i][1] for i in chosen], seeds[1], shape.rows, shape.target_length, shape.target_tokens)
    check_ids(np.concatenate([source["ids"], target["ids"]]), config)
    labels = np.where(target["cell"] >= 0, target["ids"], -1).astype(np.int32)
    first = target["cell"] % shape.target_length == 0
    target["ids"] = np.where(first, config.start_id, np.roll(target["ids"], 1)).astype(np.int32)
    return {"source": source, "target": target, "labels": labels}


def padded(sequences: Sequence[Any], rows: int = 0, length: int = 0, dtype: type = np.int32) -> np.ndarray:
    ids: np.ndarray = np.zeros((rows or len(sequences), length or max(map(len, sequences))), dtype)
    for row, sequence in zip(ids, sequences, strict=False):
        row[: len(sequence)] = sequence
    return ids
