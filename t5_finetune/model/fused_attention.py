"""Attention by cuDNN's flash kernel, which never writes the [query, key] scores to memory.

XLA reaches the kernel through a custom call, and each engine supplies only the making of such a call. The calls here
are the ones that JAX's `dot_product_attention` makes, which a test checks. They need bfloat16 and even lengths.
"""

import json
from collections.abc import Callable, Sequence
from functools import partial

from keras import ops

from t5_finetune.model.attention import Attention
from t5_finetune.model.batch import Buffer, Tensor

# From the target's name, its settings as JSON, the operands and a description of the results, to the results.
CustomCall = Callable[[str, str, Sequence[Tensor], Sequence[Buffer]], Sequence[Tensor]]

_SWAPPED = (0, 2, 1, 3)  # between [rows, heads, length, head_dim] and [rows, length, heads, head_dim]
_WORKSPACE = Buffer((0,), "uint8", (0,))  # XLA sizes it
# For each product: the axes that are summed on the left and on the right, and the left's axes of rows and heads.
_FORWARD_PRODUCTS = {"bmm1": (3, 3, (0, 2)), "bmm2": (3, 1, (0, 1))}
_BACKWARD_PRODUCTS = {
    "bmm1_grad_gemm1": (2, 1, (0, 1)),
    "bmm1_grad_gemm2": (3, 1, (0, 1)),
    "bmm2_grad_gemm1": (2, 1, (0, 1)),
    "bmm2_grad_gemm2": (3, 3, (0, 2)),
}


def _settings(scores_shape: tuple[int, ...], causal: bool, backward: bool) -> str:
    settings = {
        "algorithm": {
            "math_type": "TENSOR_OP_MATH",
            "tuning_knobs": {"17": "1", "24": "0"},
            "is_cudnn_frontend": True,
            "workspace_size": "0",
        },
        "fmha_scale": 1.0,
        "intermediate_tensor_shape": {
            "element_type": "BF16",
            "dimensions": scores_shape,
            "layout": {"minor_to_major": [3, 2, 1, 0]},
            "is_dynamic_dimension": [False] * 4,
        },
        "is_flash_attention": True,
        "mask_type": "CAUSAL" if causal else "PADDING",
        "max_seg_per_batch": 1,
    }
    for name, (left, right, left_batch) in (_BACKWARD_PRODUCTS if backward else _FORWARD_PRODUCTS).items():
        settings[f"{name}_dot_dimension_numbers"] = {
            "lhs_contracting_dimensions": [left],
            "rhs_contracting_dimensions": [right],
            "lhs_batch_dimensions": left_batch,
            "rhs_batch_dimensions": (0, 2),
        }
    return json.dumps({"cudnn_fmha_backend_config": settings})


def fused_attend(call: CustomCall, query: Tensor, key: Tensor, value: Tensor, attention: Attention) -> Tensor:
    """`attend`, for attention that is causal or has lengths. What it gives for a padded query is undefined."""
    assert attention.segments is None and attention.visible is None
    rows, heads, queries, _ = query.shape
    scores_shape = rows, heads, queries, key.shape[2]
    like_query, like_key = (Buffer(tuple(tensor.shape), "bfloat16", _SWAPPED) for tensor in (query, key))
    biases = [] if attention.bias is None else [ops.cast(attention.bias, "bfloat16")[None]]
    # A row that only fills the batch is given one token, so that no softmax is over nothing.
    lengths = [] if attention.causal else [ops.maximum(n, 1) for n in (attention.query_lengths, attention.key_lengths)]
    target = "__cudnn$fmhaScaleBiasSoftmax" if biases else "__cudnn$fmhaSoftmax"

    @ops.custom_gradient
    def kernel(*operands: Tensor) -> tuple[Tensor, Callable]:
        operands = tuple(map(ops.stop_gradient, operands))
        inputs = [ops.transpose(tensor, _SWAPPED) for tensor in operands[:3]]
        bias, given_lengths = operands[3 : 3 + len(biases)], operands[3 + len(biases) :]
        results = like_query, Buffer((rows, heads, queries), "float32", (0, 1, 2)), _WORKSPACE
        settings = _settings(scores_shape, attention.causal, backward=False)
        mixed, log_totals, _ = call(target, settings, [*inputs, *bias, *given_lengths], results)

        def gradients(upstream: Tensor) -> tuple[Tensor | None, ...]:
            for_mixed, output = ops.transpose(upstream, _SWAPPED), ops.transpose(mixed, _SWAPPED)
            like_bias = [Buffer(tuple(tensor.shape), "bfloat16", (0, 1, 2, 3)) for tensor in bias]
            *found, _ = call(
                f"{target}Backward",
                _settings(scores_shape, attention.causal, backward=True),
                [*inputs, log_totals, for_mixed, *bias, output, *given_lengths],
                [like_query, like_key, like_key, *like_bias, _WORKSPACE],
            )
            return *found, *[None] * len(given_lengths)

        return mixed, gradients

    return kernel(query, key, value, *biases, *lengths)


class FusedAttention:
    """The model uses it only once `enabled` is set, which is after it has been checked on the card."""

    def __init__(self, call: CustomCall) -> None:
        self.attend, self.enabled = partial(fused_attend, call), False
