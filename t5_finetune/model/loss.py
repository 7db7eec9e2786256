"""Losses on tokens. Each gives its own gradient, so that `objective` can drop a chunk's logits at once."""

from collections.abc import Callable
from typing import NamedTuple

from keras import ops

from t5_finetune.model.batch import Tensor, Totals


class ChunkLoss(NamedTuple):
    value: Tensor  # what training lowers, summed over the real tokens
    totals: Totals  # what is reported
    gradient: Tensor  # of `value`, for the logits


# Float32 [tokens, vocabulary] logits and [tokens] labels, of which -1 is padding.
TokenLoss = Callable[[Tensor, Tensor], ChunkLoss]


def cross_entropy(logits: Tensor, labels: Tensor, label_smoothing: float = 0.0) -> ChunkLoss:
    """Smoothing is Transformers' and PyTorch's. The totals hold the plain loss."""
    real, size = ops.cast(labels >= 0, "float32"), logits.shape[1]
    top = ops.max(logits, axis=-1)
    exponentials = ops.exp(logits - top[:, None])
    normalizer = ops.sum(exponentials, axis=-1)
    label_logits = ops.take_along_axis(logits, ops.maximum(labels, 0)[:, None], axis=1)[:, 0]
    totals = Totals(
        loss=ops.sum((ops.log(normalizer) + (top - label_logits)) * real),
        tokens=ops.sum(real),
        correct=ops.sum(ops.cast(label_logits >= top, "float32") * real),
    )
    value, wanted = totals.loss, ops.cast(ops.arange(size, dtype="int32") == labels[:, None], "float32")
    if label_smoothing:
        value = value + label_smoothing * ops.sum((label_logits - ops.mean(logits, axis=-1)) * real)
        wanted = (1 - label_smoothing) * wanted + (label_smoothing / size) * real[:, None]
    return ChunkLoss(value, totals, exponentials * (real / normalizer)[:, None] - wanted)
