"""Cross-entropy, summed over real tokens, without ever holding all tokens' logits."""

from collections.abc import Mapping
from typing import Any

from keras import ops

from t5_finetune.model.t5 import T5, Weights, logits

Tensor = Any
CHUNK_LOGITS = 2**26  # 256 MB of float32


def _chunk(hidden: Tensor, matrix: Tensor, labels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """[loss, tokens, correct], and the loss's gradients for `hidden` and `matrix`. A label of -1 is padding."""
    scores = logits(hidden, matrix)
    real = ops.cast(labels >= 0, "float32")
    is_label = ops.arange(scores.shape[1], dtype="int32") == labels[:, None]
    top = ops.max(scores, axis=-1)
    weights = ops.exp(scores - top[:, None])
    total = ops.sum(weights, axis=-1)
    chosen = ops.take_along_axis(scores, ops.maximum(labels, 0)[:, None], axis=1)[:, 0]
    totals = ops.stack([ops.log(total) + (top - chosen), ops.ones_like(real), ops.cast(chosen >= top, "float32")])
    slope = ops.cast(weights * (real / total)[:, None] - ops.cast(is_label, "float32"), hidden.dtype)
    matrix_gradient = ops.matmul(ops.transpose(slope), hidden)
    return ops.sum(totals * real, axis=1), ops.matmul(slope, matrix), ops.cast(matrix_gradient, "float32")


def _chunks(hidden: Tensor, matrix: Tensor, labels: Tensor, gradients: bool) -> tuple[Tensor, ...]:
    tokens, width = hidden.shape
    count = min(tokens, -(-tokens * matrix.shape[0] // CHUNK_LOGITS))
    if count == 1:
        return _chunk(hidden, matrix, labels)
    size = -(-tokens // count)
    spare = count * size - tokens
    hidden = ops.reshape(ops.pad(hidden, ((0, spare), (0, 0))), (count, size, width))
    labels = ops.reshape(ops.pad(labels, ((0, spare),), constant_values=-1), (count, size))

    # A real loop: unrolled, the compiler would be free to keep every chunk's logits alive at once.
    def add(index: Tensor, sums: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        totals, for_hidden, for_matrix = _chunk(hidden[index], matrix, labels[index])
        if not gradients:
            return (sums[0] + totals, *sums[1:])
        placed = ops.reshape(ops.slice_update(sums[1], (index, 0, 0), for_hidden[None]), hidden.shape)
        return sums[0] + totals, placed, sums[2] + for_matrix

    start = ops.zeros((3,)), ops.zeros_like(hidden), ops.zeros(matrix.shape if gradients else ())
    totals, for_hidden, for_matrix = ops.fori_loop(0, count, add, start)
    return totals, ops.reshape(for_hidden, (-1, width))[:tokens], for_matrix


def batch_totals(model: T5, weights: Weights, batch: Mapping[str, Any], gradients: bool = False) -> Tensor:
    """[summed loss, target tokens, tokens predicted right]. With `gradients`, the first can be differentiated."""
    hidden, matrix = model(weights, batch["source"], batch["target"]), model.output_matrix(weights)
    if not gradients:
        return _chunks(hidden, matrix, batch["labels"], False)[0]

    # The gradients are made while each chunk's logits are at hand, so no logit is stored or computed twice.
    @ops.custom_gradient
    def totals_of(hidden: Tensor, matrix: Tensor) -> tuple[Tensor, Any]:
        totals, *slopes = _chunks(ops.stop_gradient(hidden), ops.stop_gradient(matrix), batch["labels"], True)
        return totals, lambda upstream: tuple(
            ops.cast(ops.cast(slope, "float32") * upstream[0], model.dtype) for slope in slopes
        )

    return totals_of(hidden, matrix)
