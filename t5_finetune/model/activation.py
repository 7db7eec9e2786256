"""The feed-forward's activation. Its backward pass keeps only the inputs, where autodiff would keep float32 arrays."""

import math
from collections.abc import Callable

from keras import ops

from t5_finetune.model.batch import Tensor

_TANH_SCALE, _CUBE = (2 / math.pi) ** 0.5, 0.044715


# Each activation is x times a share between 0 and 1. These give that share, and its derivative.
def _relu(x: Tensor) -> tuple[Tensor, Tensor]:
    return ops.cast(x > 0, "float32"), 0.0


def _silu(x: Tensor) -> tuple[Tensor, Tensor]:
    share = ops.sigmoid(x)
    return share, share * (1 - share)


def _gelu_erf(x: Tensor) -> tuple[Tensor, Tensor]:
    return 0.5 * (1 + ops.erf(x * 0.5**0.5)), ops.exp(-0.5 * x * x) * (2 * math.pi) ** -0.5


def _gelu_tanh(x: Tensor) -> tuple[Tensor, Tensor]:
    tanh = ops.tanh(_TANH_SCALE * (x + _CUBE * x * x * x))
    return 0.5 * (1 + tanh), 0.5 * _TANH_SCALE * (1 - tanh * tanh) * (1 + 3 * _CUBE * x * x)


_SHARES = {"relu": _relu, "silu": _silu, "gelu_erf": _gelu_erf, "gelu_tanh": _gelu_tanh}


def _activated(name: str, gate: Tensor, *up: Tensor) -> tuple[Tensor, Callable]:
    dtype, factors = ops.dtype(gate), [ops.cast(part, "float32") for part in up]
    x = ops.cast(gate, "float32")

    def gradients(upstream: Tensor) -> tuple[Tensor, ...]:
        again = x + 0 * upstream  # a new tensor to XLA, which would otherwise keep the forward pass's results
        share, slope = _SHARES[name](again)
        for_gate = math.prod(factors, start=upstream * (share + again * slope))
        return ops.cast(for_gate, dtype), *(ops.cast(upstream * again * share, dtype) for _ in up)

    return math.prod(factors, start=x * _SHARES[name](x)[0]), gradients


def activate(name: str, gate: Tensor, *up: Tensor) -> Tensor:
    """In float32: activation(gate), times `up` if the model is gated."""

    @ops.custom_gradient
    def activated(*inputs: Tensor) -> tuple[Tensor, Callable]:
        return _activated(name, *inputs)

    return activated(gate, *up)
