"""A product and attention with their gradients written out, in the forms that XLA's CPU compiler runs fast.

It has a fast bfloat16 product only for a left operand that is summed along its last axis. Autodiff makes the other
kind for every weight, and for attention's keys and values, and those run in float32 at a third of the rate.
"""

from collections.abc import Callable

from keras import ops

from t5_finetune.model.attention import Attention, mask_of, unnormalized_weights
from t5_finetune.model.batch import Tensor


def transposed(values: Tensor) -> Tensor:
    """A real copy with the last two axes swapped. XLA would fold a plain transpose back into the product."""
    *batch, rows, columns = values.shape
    parts, axis = 2 - columns % 2, len(batch)
    divided = ops.reshape(values, (*batch, rows, parts, columns // parts))
    return ops.reshape(ops.transpose(divided, (*range(axis), axis + 1, axis + 2, axis)), (*batch, columns, rows))


def _by_transposed(left: Tensor, right: Tensor) -> Tensor:
    return ops.einsum("...ik,...jk->...ij", left, right)


@ops.custom_gradient
def product(inputs: Tensor, kernel: Tensor) -> tuple[Tensor, Callable]:
    def gradients(upstream: Tensor) -> tuple[Tensor, Tensor]:
        return _by_transposed(upstream, kernel), ops.matmul(transposed(inputs), upstream)

    return ops.matmul(inputs, kernel), gradients


def attend(query: Tensor, key: Tensor, value: Tensor, attention: Attention) -> Tensor:
    """`attention.attend`. Of the [query, key] arrays, it keeps only the weights, in the compute dtype."""
    dtype = ops.dtype(value)

    @ops.custom_gradient
    def kernel(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, *bias: Tensor) -> tuple[Tensor, Callable]:
        weights, total = unnormalized_weights(query, key, mask, *bias)
        mixed = ops.cast(ops.matmul(weights, value), "float32") / total

        def gradients(upstream: Tensor) -> tuple[Tensor | None, ...]:
            for_mixed = ops.cast(ops.cast(upstream, "float32") / total, dtype)
            mean = ops.sum(ops.cast(for_mixed, "float32") * mixed, axis=-1, keepdims=True)
            for_weights = ops.cast(_by_transposed(for_mixed, value), "float32")
            for_scores = ops.cast(ops.cast(weights, "float32") * (for_weights - mean), dtype)
            for_key = transposed(ops.matmul(transposed(query), for_scores))
            for_value = transposed(ops.matmul(transposed(for_mixed), weights))
            for_bias = [ops.sum(ops.cast(for_scores, "float32"), axis=0) for _ in bias]
            return ops.matmul(for_scores, key), for_key, for_value, None, *for_bias

        return ops.cast(mixed, dtype), gradients

    mask = mask_of(attention, query.shape[2], key.shape[2])
    return kernel(query, key, value, mask, *([] if attention.bias is None else [attention.bias]))
