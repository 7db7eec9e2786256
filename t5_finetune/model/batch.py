"""What goes into a step, and what comes out. The fields are NumPy arrays on the host, and tensors in a program."""

from collections.abc import Mapping
from typing import Any, NamedTuple

Tensor = Any  # a tensor of either backend, or a NumPy array
Weights = Mapping[str, Tensor]  # by the names that `parameters_of` gives


class Grid(NamedTuple):
    """Where flat tokens stand in the [rows, length] grid that attention needs. -1 marks padding."""

    lengths: Tensor  # [rows]: how many cells of each row hold a token; padding follows them
    token: Tensor  # [rows, length]: each cell's flat token
    cell: Tensor | None = None  # [tokens]: each flat token's cell; None if the tokens are in the grid's order
    example: Tensor | None = None  # [rows, length]: the sequence that a cell belongs to, where several share a row


class Side(NamedTuple):
    """The sources of a batch, or its decoder inputs."""

    ids: Tensor  # [tokens]
    grid: Grid  # a row for each example
    dropout_seeds: Tensor | None = None  # [tokens]
    packed: Grid | None = None  # a smaller grid for the encoder's attention, in which short sources share rows


class Batch(NamedTuple):
    """What one replica computes in one pass. `feed.layout` has a worked example."""

    source: Side
    target: Side
    labels: Tensor  # [target tokens]; -1 for padding


class Totals(NamedTuple):
    """Sums over target tokens, so that they add up across chunks, passes and replicas."""

    loss: Tensor = 0.0
    tokens: Tensor = 0.0
    correct: Tensor = 0.0


class Buffer(NamedTuple):
    """An array that a foreign kernel gives."""

    shape: tuple[int, ...]
    dtype: str
    axes: tuple[int, ...]  # in memory, from the slowest to the fastest
