"""One layer of either stack, on flat [tokens, hidden] arrays.

Products are in the compute dtype. The residual stream, norms and activations are float32.
"""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import NamedTuple

from keras import ops

from t5_finetune.model.activation import activate
from t5_finetune.model.batch import Tensor, Weights
from t5_finetune.model.config import ModelConfig
from t5_finetune.model.dropout import token_dropout
from t5_finetune.model.projection import Product, Projection

# The sites of dropout within a layer. Those from 0 to 2 are the outputs of its sublayers.
ACTIVATION_SITE, SELF_ATTENTION_SITE, CROSS_ATTENTION_SITE = 3, 4, 5
SOURCE_LORA_SITE, _FIRST_LORA_SITE = 6, 7  # LoRA's inputs; each sublayer has two


class LayerDropout(NamedTuple):
    seeds: Tensor | None = None  # [tokens]
    rate: float = 0.0
    lora_rate: float = 0.0

    def __call__(self, values: Tensor, site: int) -> Tensor:
        return token_dropout(values, self.seeds, site, self.rate)

    def for_lora(self, site: int) -> Callable[[Tensor], Tensor]:
        return partial(token_dropout, seeds=self.seeds, site=site, rate=self.lora_rate)


NO_DROPOUT = LayerDropout()


class Sublayer(NamedTuple):
    norm: Tensor
    project_in: Projection
    project_out: Projection


class Layer(NamedTuple):
    self_attention: Sublayer
    feed_forward: Sublayer
    cross_attention: Sublayer | None = None
    project_source: Projection | None = None  # the encoder's output to cross-attention's keys and values
    position_bias: Tensor | None = None  # the table, if each layer has one


def layer_of(
    weights: Weights, stack: str, index: int, config: ModelConfig, dtype: str, float8: bool, apart: Collection[str]
) -> Layer:
    prefix = f"{stack}.{index}"

    def projection(name: str, roles: Sequence[str], float8_norm: Tensor | None = None) -> Projection:
        names = [f"{prefix}.{name}.{role}" for role in roles]
        return Projection.of(weights, names, config, dtype, apart)._replace(float8_norm=float8_norm)

    def sublayer(name: str, roles_in: Sequence[str], role_out: str) -> Sublayer:
        norm = weights[f"{prefix}.{name}.norm"]
        return Sublayer(norm, projection(name, roles_in, norm if float8 else None), projection(name, [role_out]))

    layer = Layer(
        self_attention=sublayer("self", ["query", "key", "value"], "out"),
        feed_forward=sublayer("ffn", ["gate", "up"] if config.gated else ["up"], "down"),
        position_bias=weights.get(f"{prefix}.self.position_bias"),
    )
    if stack == "encoder":
        return layer
    return layer._replace(
        cross_attention=sublayer("cross", ["query"], "out"), project_source=projection("cross", ["key", "value"])
    )


def rms_norm(hidden: Tensor, scale: Tensor, config: ModelConfig) -> Tensor:
    return hidden * ops.rsqrt(ops.mean(hidden * hidden, axis=-1, keepdims=True) + config.norm_epsilon) * scale


def apply_layer(
    layer: Layer,
    hidden: Tensor,
    attend_to_self: Callable[[Tensor, Tensor, Tensor], Tensor],
    attend_to_source: Callable[[Tensor], Tensor],
    config: ModelConfig,
    dtype: str,
    dropout: LayerDropout = NO_DROPOUT,
    product: Product = ops.matmul,
) -> Tensor:
    """The two functions take flat projections to flat outputs, so callers decide where keys and values come from."""

    def feed_forward(*projected: Tensor) -> Tensor:
        return ops.cast(dropout(activate(config.activation, *projected), ACTIVATION_SITE), dtype)

    steps: list[tuple[Sublayer, int, Callable[..., Tensor]]] = [(layer.self_attention, 3, attend_to_self)]
    if layer.cross_attention is not None:
        steps.append((layer.cross_attention, 1, attend_to_source))
    steps.append((layer.feed_forward, 2 if config.gated else 1, feed_forward))
    for site, (sublayer, kernels, function) in enumerate(steps):
        normed = ops.cast(rms_norm(hidden, sublayer.norm, config), dtype)
        lora_site = _FIRST_LORA_SITE + 2 * site
        inner = function(*sublayer.project_in(normed, kernels, dropout.for_lora(lora_site), product))
        (change,) = sublayer.project_out(inner, 1, dropout.for_lora(lora_site + 1), product)
        hidden = hidden + dropout(ops.cast(change, "float32"), site)
    return hidden
