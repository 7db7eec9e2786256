"""Attention: a description of what each query sees, and the kernel that computes it."""

from functools import reduce
from typing import NamedTuple

from keras import ops

from t5_finetune.model.batch import Tensor

MASKED = -1e9


class Attention(NamedTuple):
    """A query sees the keys that all of the given conditions allow. At least one must be given."""

    key_lengths: Tensor | None = None  # [rows]: the keys before this position
    causal: bool = False  # the keys up to the query's position
    segments: Tensor | None = None  # [rows, length]: the keys that have the query's number
    visible: Tensor | None = None  # [rows, query, key]: any other pattern, such as a beam's ancestors
    bias: Tensor | None = None  # [heads, query or 1, key]
    query_lengths: Tensor | None = None  # [rows]: a kernel may skip the queries from this position on


def mask_of(attention: Attention, queries: int, keys: int) -> Tensor:
    """Broadcasts to [rows, heads, query, key]."""
    key_positions = ops.arange(keys, dtype="int32")
    conditions = []
    if attention.key_lengths is not None:
        conditions.append(key_positions < attention.key_lengths[:, None, None, None])
    if attention.causal:
        conditions.append(key_positions <= ops.arange(queries, dtype="int32")[:, None])
    if attention.segments is not None:
        conditions.append(attention.segments[:, None, :, None] == attention.segments[:, None, None, :])
    if attention.visible is not None:
        conditions.append(attention.visible[:, None])
    return reduce(ops.logical_and, conditions)


def unnormalized_weights(query: Tensor, key: Tensor, mask: Tensor, bias: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The softmax's numerators in the compute dtype, and its denominators in float32."""
    # With no ellipsis Keras would transpose the keys, and XLA's CPU compiler would then multiply in float32.
    scores = ops.cast(ops.einsum("...qd,...kd->...qk", query, key), "float32")
    scores = ops.where(mask, scores if bias is None else scores + bias, MASKED)
    weights = ops.exp(scores - ops.stop_gradient(ops.max(scores, axis=-1, keepdims=True)))
    return ops.cast(weights, query.dtype), ops.sum(weights, axis=-1, keepdims=True)


def attend(query: Tensor, key: Tensor, value: Tensor, attention: Attention) -> Tensor:
    """T5's attention, which has no 1/sqrt(head_dim), on [rows, heads, length, head_dim]."""
    weights, total = unnormalized_weights(query, key, mask_of(attention, query.shape[2], key.shape[2]), attention.bias)
    # Normalizing after the product divides head_dim numbers for each query instead of one for each key.
    return ops.cast(ops.cast(ops.matmul(weights, value), "float32") / total, value.dtype)
