"""Attention: a description of what each query sees, and the kernel that computes it."""

from functools import reduce
from typing import NamedTuple

import numpy as np
from keras import ops

from t5_finetune.model.batch import Tensor
from t5_finetune.model.dropout import dropout

MASKED = -1e9


class AttentionDropout(NamedTuple):
    """A weight's mask follows from the query's seed, the head, and the key's position in its sequence."""

    rate: float
    query_seeds: Tensor  # [rows, query]
    key_positions: Tensor | None = None  # [rows, key], where sequences share a row


class Attention(NamedTuple):
    """A query sees the keys that all of the given conditions allow. At least one must be given."""

    key_lengths: Tensor | None = None  # [rows]: the keys before this position
    causal: bool = False  # the keys up to the query's position
    segments: Tensor | None = None  # [rows, length]: the keys that have the query's number
    visible: Tensor | None = None  # [rows, query, key]: any other pattern, such as a beam's ancestors
    bias: Tensor | None = None  # [heads, query or 1, key]
    dropout: AttentionDropout | None = None


def _mask(attention: Attention, queries: int, keys: int) -> Tensor:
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


def _dropped(weights: Tensor, described: AttentionDropout) -> Tensor:
    _, heads, _, keys = weights.shape
    positions = np.arange(keys, dtype=np.int32)
    if described.key_positions is not None:
        positions = described.key_positions[:, None, None, :]
    features = positions + np.arange(heads, dtype=np.int32)[:, None, None] * 2**16
    return dropout(weights, described.query_seeds[:, None, :, None], features, described.rate)


def attend(query: Tensor, key: Tensor, value: Tensor, attention: Attention) -> Tensor:
    """T5's attention, which has no 1/sqrt(head_dim), on [rows, heads, length, head_dim]."""
    scores = ops.cast(ops.einsum("bhqd,bhkd->bhqk", query, key), "float32")
    if attention.bias is not None:
        scores = scores + attention.bias
    scores = ops.where(_mask(attention, query.shape[2], key.shape[2]), scores, MASKED)
    weights = ops.exp(scores - ops.stop_gradient(ops.max(scores, axis=-1, keepdims=True)))
    total = ops.sum(weights, axis=-1, keepdims=True)
    if attention.dropout is not None:
        weights = _dropped(weights, attention.dropout)
    # Normalizing after the product divides head_dim numbers for each query instead of one for each key.
    mixed = ops.einsum("bhqk,bhkd->bhqd", ops.cast(weights, value.dtype), value)
    return ops.cast(ops.cast(mixed, "float32") / total, value.dtype)
