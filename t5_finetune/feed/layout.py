"""From the examples of one update to a `Batch` of fixed shapes.

Each side of a batch holds its real tokens end to end, and the two index arrays that move them to and from the
[rows, length] grid of attention. Sources [5, 6, 1] and [7, 1], with length 3 and room for 6 tokens:

    ids            [5, 6, 1, 7, 1,  0]
    grid.cell      [0, 1, 2, 3, 4, -1]        each token's place in the grid
    grid.token     [[0, 1, 2], [3, 4, -1]]    each cell's token
    grid.lengths   [3, 2]

The encoder's attention is quadratic in the grid's length, so it has a second grid, in which short sources share a row.
"""

from bisect import bisect_left, insort
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from t5_finetune.feed.examples import Example, check_ids
from t5_finetune.model.batch import Batch, Grid, Side
from t5_finetune.model.config import ModelConfig


class Shape(NamedTuple):
    """What one compiled pass holds on one replica."""

    rows: int
    source_length: int
    target_length: int
    source_tokens: int
    target_tokens: int
    packed_rows: int


class Microbatch(NamedTuple):
    """The examples that one replica takes in one pass."""

    numbers: list[int]  # within the update
    packed_starts: np.ndarray  # the first cell of each source in the packed grid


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


def _hash(bits: np.ndarray) -> np.ndarray:
    """SplitMix64's output function."""
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


class _Flat:
    """Sequences laid end to end, in an array of `size` tokens."""

    def __init__(self, sequences: list[np.ndarray], size: int) -> None:
        lengths = np.array([len(sequence) for sequence in sequences], np.int64)
        self.size, self.count = size, len(sequences)
        self.ids = np.concatenate(sequences or [lengths])
        self.example = np.repeat(np.arange(len(lengths)), lengths)
        self.position = np.arange(len(self.ids)) - (np.cumsum(lengths) - lengths)[self.example]

    def filled_up(self, values: np.ndarray, padding: int, dtype: type = np.int32) -> np.ndarray:
        array: np.ndarray = np.full(self.size, padding, dtype)
        array[: len(values)] = values
        return array

    def grid(self, starts: np.ndarray, rows: int, length: int, packed: bool = False) -> Grid:
        cells = starts[self.example] + self.position

        def on_grid(values: np.ndarray) -> np.ndarray:
            array = np.full(rows * length, -1, np.int32)
            array[cells] = values
            return array.reshape(rows, length)

        lengths = np.bincount(cells // length, minlength=rows).astype(np.int32)
        grid = Grid(lengths, on_grid(np.arange(len(cells))), self.filled_up(cells, -1))
        return grid._replace(example=on_grid(self.example)) if packed else grid

    def side(self, ids: np.ndarray, example_seeds: np.ndarray, rows: int, length: int) -> Side:
        seeds = _hash(example_seeds[self.example] + self.position.astype(np.uint64)) >> np.uint64(32)
        grid = self.grid(length * np.arange(self.count), rows, length)
        return Side(self.filled_up(ids, 0), grid, self.filled_up(seeds, 0, np.uint32))


def lay_out(
    examples: Sequence[Example], microbatch: Microbatch, shape: Shape, config: ModelConfig, seed: int = 0, step: int = 0
) -> Batch:
    """`examples` are those of the whole update, and their targets have no start token."""
    numbers = microbatch.numbers
    sources = _Flat([examples[number][0] for number in numbers], shape.source_tokens)
    targets = _Flat([examples[number][1] for number in numbers], shape.target_tokens)
    check_ids(np.concatenate([sources.ids, targets.ids]), config)
    seeds = _hash(np.array([seed << 32 | step], np.uint64)) + 2 * np.array(numbers, np.uint64)
    source = sources.side(sources.ids, _hash(seeds), shape.rows, shape.source_length)
    packed = sources.grid(microbatch.packed_starts, shape.packed_rows, shape.source_length, packed=True)
    decoder_ids = np.where(targets.position == 0, config.start_id, np.roll(targets.ids, 1))
    target = targets.side(decoder_ids, _hash(seeds + np.uint64(1)), shape.rows, shape.target_length)
    return Batch(source._replace(packed=packed), target, targets.filled_up(targets.ids, -1))


def empty_batch(shape: Shape, config: ModelConfig) -> Batch:
    """All padding: it compiles the shape's program, and adds nothing to any sum."""
    return lay_out([], Microbatch([], np.zeros(0, np.int64)), shape, config)
