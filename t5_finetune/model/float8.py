"""The product that follows a norm, in float8.

XLA swaps in a float8 kernel where it finds two scaled float8 operands. The scales follow from the weights alone, so
replicas agree on them without exchanging or storing anything. Products whose inputs have no such bound, where T5's
outliers are, stay in bfloat16.
"""

from collections.abc import Callable

from keras import ops

from t5_finetune.model.batch import Tensor

_LARGEST = {"float8_e4m3fn": 448.0, "float8_e5m2": 57344.0}
# Gradients are of a loss that is summed over tokens, so their size does not depend on the batch.
_GRADIENT_SCALE = 2.0**-10  # covers 1.5e-8 to 56


def _rounded(values: Tensor, scale: Tensor, kind: str) -> Tensor:
    small = ops.cast(ops.clip(values / scale, -_LARGEST[kind], _LARGEST[kind]), kind)
    return ops.cast(small, values.dtype) * scale


def _scale(bound: Tensor, dtype: str) -> Tensor:
    """A power of two, so that scaling rounds nothing."""
    exponent = ops.ceil(ops.log2(ops.maximum(ops.cast(bound, "float32"), 1e-12) / _LARGEST["float8_e4m3fn"]))
    return ops.stop_gradient(ops.cast(ops.exp2(exponent), dtype))


@ops.custom_gradient
def _product(inputs: Tensor, kernel: Tensor, input_scale: Tensor, kernel_scale: Tensor) -> tuple[Tensor, Callable]:
    inputs, kernel = _rounded(inputs, input_scale, "float8_e4m3fn"), _rounded(kernel, kernel_scale, "float8_e4m3fn")

    def gradients(upstream: Tensor) -> tuple[Tensor, ...]:
        rounded = _rounded(upstream, _GRADIENT_SCALE, "float8_e5m2")
        return ops.matmul(rounded, ops.transpose(kernel)), ops.matmul(ops.transpose(inputs), rounded), None, None

    return ops.matmul(inputs, kernel), gradients


def float8_product(normed: Tensor, norm_scale: Tensor, kernel: Tensor) -> Tensor:
    # A vector with a root mean square of 1 has no element above the square root of its width.
    bound = ops.max(ops.abs(norm_scale)) * normed.shape[-1] ** 0.5
    return _product(normed, kernel, _scale(bound, normed.dtype), _scale(ops.max(ops.abs(kernel)), kernel.dtype))
