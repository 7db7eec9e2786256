"""Every product of activations with a weight matrix."""

from collections.abc import Sequence
from typing import NamedTuple

from keras import ops

from t5_finetune.model.batch import Tensor, Weights
from t5_finetune.model.float8 import float8_product


class Projection(NamedTuple):
    """Kernels that share an input, such as query, key and value, joined so that they are multiplied as one."""

    kernel: Tensor  # [inputs, outputs], in the compute dtype
    float8_norm: Tensor | None = None  # for a product in float8: the scale of the norm that bounds its inputs

    @classmethod
    def of(cls, weights: Weights, names: Sequence[str], dtype: str, float8_norm: Tensor | None = None) -> "Projection":
        return cls(ops.concatenate([ops.cast(weights[name], dtype) for name in names], axis=1), float8_norm)

    def __call__(self, inputs: Tensor) -> Tensor:
        if self.float8_norm is not None:
            return float8_product(inputs, self.float8_norm, self.kernel)
        return ops.matmul(inputs, self.kernel)


def logits(hidden: Tensor, output_matrix: Tensor) -> Tensor:
    """Float32 [tokens, vocabulary]. The matrix is [vocabulary, hidden], as the embedding that it may be tied to."""
    return ops.cast(ops.einsum("th,vh->tv", hidden, output_matrix), "float32")
