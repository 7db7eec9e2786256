"""Every product of activations with a weight matrix: plain or in float8, with or without LoRA."""

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from keras import ops

from t5_finetune.model.batch import Tensor, Weights
from t5_finetune.model.config import ModelConfig
from t5_finetune.model.float8 import float8_product

Product = Callable[[Tensor, Tensor], Tensor]  # of [tokens, inputs] and [inputs, outputs]


class Projection(NamedTuple):
    """Kernels that share an input, such as query, key and value. They may be joined, and then multiplied as one."""

    kernels: tuple[Tensor, ...]  # [inputs, outputs], in the compute dtype
    float8_norm: Tensor | None = None  # for a product in float8: the scale of the norm that bounds its inputs
    lora_a: Tensor | None = None  # [inputs, rank * adapted kernels]
    lora_b: tuple[Tensor | None, ...] = ()  # for each kernel, [rank, outputs] times alpha / rank

    @classmethod
    def of(
        cls, weights: Weights, names: Sequence[str], config: ModelConfig, dtype: str, apart: Collection[str] = ()
    ) -> "Projection":
        """The kernels that are named in `apart` are not joined, which would keep a second copy of them."""
        kernels = tuple(ops.cast(weights[name], dtype) for name in names)
        adapted = [name for name in names if f"{name}.lora_a" in weights]
        if config.adapter is None or not adapted:
            is_joined = not any(name in apart for name in names)
            return cls((ops.concatenate(kernels, axis=1),) if is_joined else kernels)
        scale = config.adapter.scale
        lora_a = ops.concatenate([ops.cast(weights[f"{name}.lora_a"], dtype) for name in adapted], axis=1)
        lora_b = [ops.cast(weights[f"{name}.lora_b"] * scale, dtype) if name in adapted else None for name in names]
        return cls(kernels, None, lora_a, tuple(lora_b))

    def __call__(
        self,
        inputs: Tensor,
        count: int,
        lora_dropout: Callable[[Tensor], Tensor] | None = None,
        product: Product = ops.matmul,
    ) -> list[Tensor]:
        """The outputs of its `count` kernels."""
        if self.float8_norm is None:
            outputs = [product(inputs, kernel) for kernel in self.kernels]
        else:
            outputs = [float8_product(inputs, self.float8_norm, kernel) for kernel in self.kernels]
        if self.lora_a is not None:
            adapted = [place for place, lora_b in enumerate(self.lora_b) if lora_b is not None]
            narrow = product(lora_dropout(inputs) if lora_dropout else inputs, self.lora_a)
            for place, part in zip(adapted, ops.split(narrow, len(adapted), axis=-1), strict=True):
                outputs[place] = outputs[place] + product(part, self.lora_b[place])
        return outputs if len(outputs) == count else ops.split(outputs[0], count, axis=-1)


def logits(hidden: Tensor, output_matrix: Tensor) -> Tensor:
    """Float32 [tokens, vocabulary]. The matrix is [vocabulary, hidden], as the embedding that it may be tied to."""
    # With no ellipsis Keras would transpose the matrix, and XLA's CPU compiler would then copy it to float32.
    return ops.cast(ops.einsum("...h,vh->...v", hidden, output_matrix), "float32")
