"""Moves values between flat [tokens, features] arrays and the padded grid that attention needs."""

from collections.abc import Callable

from keras import ops

from t5_finetune.model.batch import Grid, Side, Tensor


def _take_rows(values: Tensor, index: Tensor) -> Tensor:
    return ops.take(values, ops.maximum(index, 0), axis=0)


@ops.custom_gradient
def _permute(values: Tensor, index: Tensor, inverse: Tensor) -> tuple[Tensor, Callable]:
    """A gather whose gradient is the inverse gather, where autodiff would scatter.

    Padding, whose index is -1, gets a copy of the first row. Nothing reads it, and its gradient is zero.
    """

    def gradients(upstream: Tensor) -> tuple[Tensor, None, None]:
        taken = _take_rows(upstream, inverse)
        return ops.where(inverse[:, None] >= 0, taken, ops.zeros((), taken.dtype)), None, None

    return _take_rows(values, index), gradients


def lengths_before_padding(ids: Tensor, pad_id: int) -> Tensor:
    """Of [rows, length] ids. A row ends at its last id that is not padding."""
    positions = ops.arange(1, ids.shape[1] + 1, dtype="int32")
    return ops.max(ops.where(ids != pad_id, positions, 0), axis=1)


def padded_side(ids: Tensor, lengths: Tensor) -> Side:
    """A side whose flat tokens keep the padding of its [rows, length] ids."""
    rows, length = ids.shape
    token = ops.reshape(ops.arange(rows * length, dtype="int32"), (rows, length))
    return Side(ops.reshape(ops.cast(ids, "int32"), (-1,)), Grid(lengths, token))


def _swap_middle_axes(values: Tensor) -> Tensor:
    """Of four. Dividing the last one keeps XLA's CPU compiler from folding the swap into a product, which it would
    then compute in float32."""
    rows, first, second, width = values.shape
    parts = 2 - width % 2
    divided = ops.reshape(values, (rows, first, second, parts, width // parts))
    return ops.reshape(ops.transpose(divided, (0, 2, 1, 3, 4)), (rows, second, first, width))


def split_heads(flat: Tensor, rows: int, head_dim: int) -> Tensor:
    """[rows * length, heads * head_dim] to [rows, heads, length, head_dim]."""
    cells, features = flat.shape
    return _swap_middle_axes(ops.reshape(flat, (rows, cells // rows, features // head_dim, head_dim)))


def join_heads(values: Tensor) -> Tensor:
    rows, heads, length, head_dim = values.shape
    return ops.reshape(_swap_middle_axes(values), (rows * length, heads * head_dim))


def to_grid(flat: Tensor, grid: Grid, head_dim: int) -> Tensor:
    """[tokens, heads * head_dim] to [rows, heads, length, head_dim]."""
    if grid.cell is not None:
        flat = _permute(flat, ops.reshape(grid.token, (-1,)), grid.cell)
    return split_heads(flat, grid.token.shape[0], head_dim)


def to_flat(values: Tensor, grid: Grid) -> Tensor:
    flat = join_heads(values)
    return flat if grid.cell is None else _permute(flat, grid.cell, ops.reshape(grid.token, (-1,)))
