"""Attention, its position bias, and the move between flat tokens and the padded grid that it needs."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from keras import ops

from t5_finetune.model.config import ModelConfig
from t5_finetune.model.dropout import dropout

Tensor = Any
Side = Mapping[str, Any]  # the sources or the targets of a batch: see `feed.layout`
MASKED = -1e9


def _rows(values: Tensor, index: Tensor) -> Tensor:
    """values[index], with zeros where the index is -1."""
    taken = ops.take(values, ops.maximum(index, 0), axis=0)
    return ops.where(index[:, None] >= 0, taken, ops.zeros((), values.dtype))


@ops.custom_gradient
def _permute(values: Tensor, index: Tensor, inverse: Tensor) -> tuple[Tensor, Any]:
    """A gather whose gradient is the inverse gather, where autodiff would scatter."""
    return _rows(values, index), lambda upstream: (_rows(upstream, inverse), None, None)


def padded_side(ids: Tensor) -> Side:
    """A side that keeps its padding, from [batch, length] ids. A row ends at its last id that is not 0."""
    positions = ops.arange(1, ids.shape[1] + 1, dtype="int32")
    lengths = ops.max(ops.where(ids != 0, positions, 0), axis=1, keepdims=True)
    return {"ids": ops.reshape(ops.cast(ids, "int32"), (-1,)), "mask": positions <= lengths}


def packed_side(source: Side) -> tuple[Side, Tensor]:
    """The source as the encoder's attention sees it, and which keys each query may see."""
    if "packed" not in source:
        return source, source["mask"][:, None, None, :]
    packed = source["packed"]
    example = packed["example"]
    return {**packed, "keys": source["keys"], "mask": example >= 0}, example[:, None, :, None] == example[
        :, None, None, :
    ]


def to_grid(flat: Tensor, side: Side, head_dim: int) -> Tensor:
    """[tokens, heads * head_dim] to [batch, heads, length, head_dim]."""
    if "cell" in side:
        flat = _permute(flat, side["token"], side["cell"])
    grid = ops.reshape(flat, (*side["mask"].shape, flat.shape[-1] // head_dim, head_dim))
    return ops.transpose(grid, (0, 2, 1, 3))


def to_flat(grid: Tensor, side: Side) -> Tensor:
    batch, heads, length, head_dim = grid.shape
    flat = ops.reshape(ops.transpose(grid, (0, 2, 1, 3)), (batch * length, heads * head_dim))
    return _permute(flat, side["cell"], side["token"]) if "cell" in side else flat


def position_buckets(offsets: np.ndarray, config: ModelConfig, bidirectional: bool) -> np.ndarray:
    """The bucket of each key position less query position: exact when near, logarithmic when far."""
    count = config.position_buckets // (2 if bidirectional else 1)
    distance = np.abs(offsets) if bidirectional else np.maximum(-offsets, 0)
    exact = count // 2
    far = np.log(np.maximum(distance, exact) / exact) / np.log(config.max_distance / exact) * (count - exact)
    # The nudge keeps a distance that lies exactly on a boundary in the upper bucket.
    bucket = np.where(distance < exact, distance, np.minimum(exact + (far + 1e-9).astype(int), count - 1))
    return bucket + count * (offsets > 0) * bidirectional


def position_bias(table: Tensor, queries: int, keys: int, config: ModelConfig, bidirectional: bool) -> Tensor:
    """[heads, query, key], by a small product and reshapes, so that its gradient needs no scatter."""
    offsets = queries + keys - 1
    buckets = position_buckets(np.arange(1 - queries, keys + 1), config, bidirectional)
    one_hot = np.eye(config.position_buckets, dtype=np.float32)[buckets]
    by_offset = ops.einsum("bh,ob->ho", table, one_hot)  # [heads, offsets + 1]
    # Rows that repeat with period offsets + 1, read with period offsets, each start one place later.
    repeated = ops.reshape(
        ops.broadcast_to(by_offset[:, None], (config.heads, queries, offsets + 1)), (config.heads, -1)
    )
    return ops.reshape(repeated[:, : queries * offsets], (config.heads, queries, offsets))[:, :, queries - 1 :]


def dropped(rate: float, keys: Tensor, queries: Side, others: Side, weights: Tensor) -> Tensor:
    """Attention's dropout. A mask follows from the query's key, the head, and the other token's position."""
    keys = ops.reshape(ops.take(keys, ops.maximum(queries["token"], 0)), queries["mask"].shape)
    _, heads, _, length = weights.shape
    places = others["position"][:, None, None, :] if "position" in others else np.arange(length, dtype=np.int32)
    return dropout(
        weights, keys[:, None, :, None], places + np.arange(heads, dtype=np.int32)[:, None, None] * 2**16, rate
    )


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor,
    mask: Tensor,
    drop: Callable[[Tensor], Tensor] | None = None,
) -> Tensor:
    """T5's attention, which has no 1/sqrt(head_dim), on [batch, heads, length, head_dim]."""
    scores = ops.cast(ops.einsum("bhqd,bhkd->bhqk", query, key), "float32")
    if bias is not None:
        scores = scores + bias
    scores = ops.where(mask, scores, MASKED)
    weights = ops.exp(scores - ops.stop_gradient(ops.max(scores, axis=-1, keepdims=True)))
    total = ops.sum(weights, axis=-1, keepdims=True)
    if drop:
        weights = drop(weights)
    # Normalizing after the product divides head_dim numbers for each query instead of one for each key.
    mixed = ops.einsum("bhqk,bhkd->bhqd", ops.cast(weights, value.dtype), value)
    return ops.cast(ops.cast(mixed, "float32") / total, value.dtype)
