"""The forward pass, shared by training and cached decoding.

Everything but attention runs on flat [tokens, hidden] arrays. Products are in the compute dtype; the residual
stream, norms and softmax are float32.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from keras import ops

from t5_finetune.model.attention import Side, attend, dropped, packed_side, position_bias, to_flat, to_grid
from t5_finetune.model.config import ModelConfig
from t5_finetune.model.dropout import dropout, fold
from t5_finetune.model.float8 import float8_product
from t5_finetune.model.remat import Pullback, recomputed_stack

Tensor = Any
Weights = Mapping[str, Tensor]
Attention = Callable[[Tensor], Tensor]  # flat projections to flat mixed values

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": ops.relu,
    "silu": ops.silu,
    "gelu_erf": lambda x: 0.5 * x * (1 + ops.erf(x * 0.5**0.5)),
    "gelu_tanh": lambda x: 0.5 * x * (1 + ops.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x * x * x))),
}
# Kernels that share an input are multiplied as one.
_FUSED = {
    "self.in": ("self.query", "self.key", "self.value"),
    "cross.in": ("cross.query",),
    "cross.memory": ("cross.key", "cross.value"),
    "ffn.in": ("ffn.gate", "ffn.up"),
    "self.out": ("self.out",),
    "cross.out": ("cross.out",),
    "ffn.out": ("ffn.down",),
}


@dataclass(frozen=True)
class T5:
    config: ModelConfig
    dtype: str = "float32"
    dropout: float = 0.0
    float8: bool = False
    # Wraps a layer's function, so that it is traced once for the whole stack.
    wrap: Callable[[Callable], Callable] = lambda layer: layer
    remat: Pullback | None = None  # the engine's, if layers are to be recomputed in the backward pass

    def layer_weights(self, weights: Weights, stack: str) -> list[dict[str, Tensor]]:
        layers = []
        for index in range(self.config.layers(stack)):
            prefix = f"{stack}.{index}."
            own = {name.removeprefix(prefix): value for name, value in weights.items() if name.startswith(prefix)}
            layer = {name: value for name, value in own.items() if name.endswith("norm")}
            for name, parts in _FUSED.items():
                if kernels := [ops.cast(own[part], self.dtype) for part in parts if part in own]:
                    layer[name] = ops.concatenate(kernels, axis=1)
            layers.append(layer)
        return layers

    def output_matrix(self, weights: Weights) -> Tensor:
        return ops.cast(weights["embedding" if self.config.tied else "output"], self.dtype)

    def _norm(self, hidden: Tensor, scale: Tensor) -> Tensor:
        return hidden * ops.rsqrt(ops.mean(hidden * hidden, axis=-1, keepdims=True) + self.config.norm_epsilon) * scale

    def _drop(self, values: Tensor, keys: Tensor, site: int) -> Tensor:
        if not self.dropout:
            return values
        return dropout(values, fold(keys, site)[:, None], np.arange(values.shape[-1], dtype=np.int32), self.dropout)

    def _activate(self, keys: Tensor, projected: Tensor) -> Tensor:
        activation = _ACTIVATIONS[self.config.activation]
        projected = ops.cast(projected, "float32")
        if self.config.gated:
            gate, up = ops.split(projected, 2, axis=-1)
            inner = activation(gate) * up
        else:
            inner = activation(projected)
        return ops.cast(self._drop(inner, keys, 3), self.dtype)

    def layer(
        self, weights: Weights, hidden: Tensor, attention: Mapping[str, Attention], keys: Tensor = None
    ) -> Tensor:
        """One layer. `attention` has "self" and, in the decoder, "cross"; callers decide where keys come from."""
        parts: dict[str, Attention] = {**attention, "ffn": partial(self._activate, keys)}
        for site, (part, mix) in enumerate(parts.items()):
            normed = ops.cast(self._norm(hidden, weights[f"{part}.norm"]), self.dtype)
            if self.float8:
                projected = float8_product(normed, weights[f"{part}.norm"], weights[f"{part}.in"])
            else:
                projected = ops.matmul(normed, weights[f"{part}.in"])
            change = ops.matmul(mix(projected), weights[f"{part}.out"])
            hidden = hidden + self._drop(ops.cast(change, "float32"), keys, site)
        return hidden

    def finish(self, weights: Weights, stack: str, hidden: Tensor, keys: Tensor = None) -> Tensor:
        hidden = self._drop(self._norm(hidden, weights[f"{stack}.norm"]), keys, 1)
        if stack == "decoder" and self.config.scale_output:
            hidden = hidden * self.config.hidden_dim**-0.5
        return ops.cast(hidden, self.dtype)

    def grids(self, projected: Tensor, side: Side, parts: int) -> list[Tensor]:
        return [to_grid(part, side, self.config.head_dim) for part in ops.split(projected, parts, axis=-1)]

    def memory(self, weights: Weights, encoded: Tensor, source: Side) -> list[Tensor]:
        """One decoder layer's cross-attention keys and values."""
        return self.grids(ops.matmul(encoded, weights["cross.memory"]), source, 2)

    def _whole_layer(self, own: tuple[Weights, Tensor], hidden: Tensor, context: Mapping[str, Any]) -> Tensor:
        """A layer over whole sequences, as a function of tensors alone so that it can be wrapped."""
        (weights, keys), side = own, context["side"]
        rate = self.dropout * self.config.attention_dropout

        def mix(site: int, grids: list[Tensor], others: Side, bias: Tensor, mask: Tensor) -> Tensor:
            query, key, value = grids
            drop = partial(dropped, rate, fold(keys, site), side, others) if rate else None
            return to_flat(attend(query, key, value, bias, mask, drop), side)

        attention = {"self": lambda x: mix(4, self.grids(x, side, 3), side, context["bias"], context["mask"])}
        if "encoded" in context:
            source = context["source"]
            memory = self.memory(weights, context["encoded"], source)
            attention["cross"] = lambda x: mix(
                5, self.grids(x, side, 1) + memory, source, context.get("cross_bias"), source["mask"][:, None, None, :]
            )
        return self.layer(weights, hidden, attention, keys)

    def _stack(self, weights: Weights, stack: str, embedded: Tensor, context: Mapping[str, Any]) -> Tensor:
        keys = context["side"]["keys"] if self.dropout else ops.zeros((), "uint32")
        hidden = self._drop(embedded, keys, 0)
        layers = [(own, fold(keys, 2 + index)) for index, own in enumerate(self.layer_weights(weights, stack))]
        if self.remat:
            hidden = recomputed_stack(self._whole_layer, layers, hidden, context, self.remat)
        else:
            layer = self.wrap(self._whole_layer)
            for own in layers:
                hidden = layer(own, hidden, context)
        return self.finish(weights, stack, hidden, keys)

    def bias(self, weights: Weights, stack: str, queries: int, keys: int) -> Tensor:
        return position_bias(weights[f"{stack}.position_bias"], queries, keys, self.config, stack == "encoder")

    def embed(self, weights: Weights, ids: Tensor) -> Tensor:
        return ops.take(weights["embedding"], ids, axis=0)

    def encode(self, weights: Weights, embedded: Tensor, source: Side) -> Tensor:
        length = source["mask"].shape[1]
        bias = self.bias(weights, "encoder", length, length)
        side, mask = packed_side(source)
        return self._stack(weights, "encoder", embedded, {"side": side, "bias": bias, "mask": mask})

    def decode(self, weights: Weights, embedded: Tensor, target: Side, encoded: Tensor, source: Side) -> Tensor:
        length = target["mask"].shape[1]
        # Padding follows the real tokens, so the causal mask already hides it.
        causal = ops.arange(length)[:, None] >= ops.arange(length)
        context = {"side": target, "bias": self.bias(weights, "decoder", length, length), "mask": causal}
        context |= {"encoded": encoded, "source": source}
        if self.config.cross_position_bias:
            context["cross_bias"] = self.bias(weights, "decoder", length, source["mask"].shape[1])
        return self._stack(weights, "decoder", embedded, context)

    def __call__(self, weights: Weights, source: Side, target: Side) -> Tensor:
        """The decoder's output, [target tokens, hidden], ready for the output matrix."""
        # One lookup for both sides makes one dense embedding gradient instead of two.
        embedded = self.embed(weights, ops.concatenate([source["ids"], target["ids"]]))
        sources, targets = ops.split(embedded, [source["ids"].shape[0]])
        return self.decode(weights, targets, target, self.encode(weights, sources, source), source)


def logits(hidden: Tensor, matrix: Tensor) -> Tensor:
    return ops.cast(ops.einsum("th,vh->tv", hidden, matrix), "float32")
