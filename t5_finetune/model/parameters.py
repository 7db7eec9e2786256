"""A model's parameters: the name, shape and role of each. Imports no Keras."""

import math
from typing import Literal, NamedTuple, get_args

from t5_finetune.model.config import ModelConfig

KernelRole = Literal["query", "key", "value", "out", "gate", "up", "down"]
AdapterRole = Literal["lora_a", "lora_b", "new_rows"]
Role = Literal["embedding", "output", "position_bias", "norm", KernelRole, AdapterRole]
KERNEL_ROLES, ADAPTER_ROLES = get_args(KernelRole), get_args(AdapterRole)


class Parameter(NamedTuple):
    """Kernels are [inputs, outputs]. The embedding and the output matrix are [vocabulary, hidden]."""

    shape: tuple[int, ...]
    role: Role
    trainable: bool = True

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def stored_dtype(self, compute_dtype: str) -> str:
        """On the devices. A frozen matrix needs no more digits than its products use."""
        is_matrix = self.role in ("embedding", "output", *KERNEL_ROLES)
        return compute_dtype if is_matrix and not self.trainable else "float32"

    def gradient_dtype(self, compute_dtype: str) -> str:
        """What holds one pass's gradient with no further rounding that matters."""
        return "float32" if self.role in ("norm", "position_bias") else compute_dtype


def _sublayer(config: ModelConfig, sublayer: str) -> list[Parameter]:
    hidden, inner, ffn = config.hidden_dim, config.heads * config.head_dim, config.ffn_dim
    norm = Parameter((hidden,), "norm")
    if sublayer == "ffn":
        gate = [Parameter((hidden, ffn), "gate")] if config.gated else []
        return [norm, *gate, Parameter((hidden, ffn), "up"), Parameter((ffn, hidden), "down")]
    return [
        norm,
        Parameter((hidden, inner), "query"),
        Parameter((hidden, inner), "key"),
        Parameter((hidden, inner), "value"),
        Parameter((inner, hidden), "out"),
    ]


def parameters_of(config: ModelConfig) -> dict[str, Parameter]:
    """By name, such as "decoder.3.cross.query". Keras files store weights in this order, so it must not change.

    A stack's position bias is "encoder.position_bias", or "encoder.3.self.position_bias" if each layer has one.
    """
    position_bias = Parameter((config.position_buckets, config.heads), "position_bias")
    parameters = {"embedding": Parameter((config.vocab_size, config.hidden_dim), "embedding")}
    for stack, sublayers in (("encoder", ("self", "ffn")), ("decoder", ("self", "cross", "ffn"))):
        if not config.bias_per_layer:
            parameters[f"{stack}.position_bias"] = position_bias
        for layer in range(config.layers(stack)):
            if config.bias_per_layer:
                parameters[f"{stack}.{layer}.self.position_bias"] = position_bias
            for sublayer in sublayers:
                for parameter in _sublayer(config, sublayer):
                    parameters[f"{stack}.{layer}.{sublayer}.{parameter.role}"] = parameter
        parameters[f"{stack}.norm"] = Parameter((config.hidden_dim,), "norm")
    if not config.tied:
        parameters["output"] = Parameter((config.vocab_size, config.hidden_dim), "output")
    if adapter := config.adapter:
        for name in adapter.kernels:
            inputs, outputs = parameters[name].shape
            parameters[f"{name}.lora_a"] = Parameter((inputs, adapter.rank), "lora_a")
            parameters[f"{name}.lora_b"] = Parameter((adapter.rank, outputs), "lora_b")
        for name in adapter.new_rows_in:
            parameters[f"{name}.new_rows"] = Parameter((len(range(*adapter.new_ids)), config.hidden_dim), "new_rows")
    return parameters
