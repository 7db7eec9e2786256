"""The forward pass over whole sequences. Everything but attention runs on flat [tokens, hidden] arrays."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import NamedTuple

import numpy as np
from keras import ops, tree

from t5_finetune.model import cpu_kernels
from t5_finetune.model.attention import Attention, attend
from t5_finetune.model.batch import Grid, Side, Tensor, Weights
from t5_finetune.model.config import ModelConfig
from t5_finetune.model.dropout import dropout, seeds_at, token_dropout
from t5_finetune.model.fused_attention import FusedAttention
from t5_finetune.model.grid import to_flat, to_grid
from t5_finetune.model.layer import (
    CROSS_ATTENTION_SITE,
    SELF_ATTENTION_SITE,
    SOURCE_LORA_SITE,
    Layer,
    LayerDropout,
    apply_layer,
    layer_of,
    rms_norm,
)
from t5_finetune.model.position_bias import position_bias
from t5_finetune.model.projection import Product
from t5_finetune.model.remat import FlatFunction, Pullback, recomputed_stack

# The sites of dropout within a stack. Layer i is site _FIRST_LAYER_SITE + i.
_EMBEDDING_SITE, _OUTPUT_SITE, _FIRST_LAYER_SITE = 0, 1, 2


class _Context(NamedTuple):
    """What all layers of a stack read. The last three are the decoder's."""

    grid: Grid
    bias: Tensor | None  # None if each layer has a table
    encoded: Tensor | None = None
    source: Grid | None = None
    cross_bias: Tensor | None = None


class _LayerInputs(NamedTuple):
    """What differs from one layer of a stack to the next."""

    layer: Layer
    seeds: Tensor | None
    source_seeds: Tensor | None  # for the dropout on what is made of the encoder's output

    def kind(self) -> list:
        """Layers of one kind can share a trace. They differ where only some are frozen or have LoRA."""
        return [None if leaf is None else tuple(leaf.shape) for leaf in tree.flatten(self)]


def _tensors_in(structure: tuple) -> list[Tensor]:
    return [leaf for leaf in tree.flatten(structure) if leaf is not None]


def _filled_with(structure: tuple, tensors: list[Tensor]) -> tuple:
    """The inverse of `_tensors_in`."""
    remaining = iter(tensors)
    leaves = [None if leaf is None else next(remaining) for leaf in tree.flatten(structure)]
    return tree.pack_sequence_as(structure, leaves)


@dataclass(frozen=True)
class T5:
    config: ModelConfig
    dtype: str = "float32"
    dropout: float = 0.0
    float8: bool = False
    # The engine's: it lets the layers of a stack share one trace.
    trace_once: Callable[[FlatFunction], FlatFunction] = lambda layer: layer
    barrier: Callable[[Tensor], Tensor] = lambda tensor: tensor  # the engine's
    remat: Pullback | None = None  # the engine's, if layers are to be recomputed in the backward pass
    frozen: frozenset[str] = frozenset()  # the weights that are not trained
    lora_dropout: float = 0.0
    fused: FusedAttention | None = None
    trains_on_cpu: bool = False
    joins_kernels: bool = False  # it pays in generation, which joins them once for many steps

    @property
    def _is_fused(self) -> bool:
        return self.fused is not None and self.fused.enabled

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, attention: Attention) -> Tensor:
        if self.fused and self._is_fused:
            return self.fused.attend(query, key, value, attention)
        return (cpu_kernels.attend if self.trains_on_cpu else attend)(query, key, value, attention)

    @property
    def _product(self) -> Product:
        return cpu_kernels.product if self.trains_on_cpu else ops.matmul

    def layers(self, weights: Weights, stack: str) -> list[Layer]:
        depth = self.config.layers(stack)
        apart = self.frozen if self.joins_kernels else set(weights)
        return [layer_of(weights, stack, index, self.config, self.dtype, self.float8, apart) for index in range(depth)]

    def _new_rows(self, weights: Weights, name: str) -> tuple[Tensor | None, range]:
        """What training adds to the rows of new tokens in a frozen matrix, and their ids."""
        adapter = self.config.adapter
        return weights.get(f"{name}.new_rows"), range(*adapter.new_ids) if adapter else range(0)

    @property
    def _output_name(self) -> str:
        return "embedding" if self.config.tied else "output"

    def output_matrix(self, weights: Weights) -> Tensor:
        matrix = weights[self._output_name]
        added, ids = self._new_rows(weights, self._output_name)
        if added is not None:
            matrix = ops.cast(matrix, "float32") + ops.pad(added, ((ids.start, matrix.shape[0] - ids.stop), (0, 0)))
        return ops.cast(matrix, self.dtype)

    def trained_output_rows(self, weights: Weights) -> tuple[Tensor, range]:
        """What takes the output matrix's gradient, and the ids of its rows: all, those of new tokens, or none."""
        if self._output_name not in self.frozen:
            return ops.cast(weights[self._output_name], self.dtype), range(self.config.vocab_size)
        added, ids = self._new_rows(weights, self._output_name)
        if added is None:
            return ops.zeros((0, self.config.hidden_dim), self.dtype), range(0)
        return ops.cast(added, self.dtype), ids

    def embed(self, weights: Weights, ids: Tensor) -> Tensor:
        embedded = ops.cast(ops.take(weights["embedding"], ids, axis=0), "float32")
        added, new_ids = self._new_rows(weights, "embedding")
        if added is None:
            return embedded
        is_new = ops.logical_and(ids >= new_ids.start, ids < new_ids.stop)
        rows = ops.take(added, ops.where(is_new, ids - new_ids.start, 0), axis=0)
        return embedded + ops.where(is_new[:, None], rows, 0.0)

    def stack_bias(self, weights: Weights, stack: str, queries: int, keys: int) -> Tensor | None:
        """The position bias that a stack's layers share, unless each has its own."""
        if self.config.bias_per_layer:
            return None
        return position_bias(weights[f"{stack}.position_bias"], queries, keys, self.config, stack == "encoder")

    def final_norm(self, weights: Weights, stack: str, hidden: Tensor, dropout_seeds: Tensor | None = None) -> Tensor:
        hidden = rms_norm(hidden, weights[f"{stack}.norm"], self.config)
        hidden = token_dropout(hidden, dropout_seeds, _OUTPUT_SITE, self.dropout)
        if stack == "decoder" and self.config.scale_output:
            hidden = hidden * self.config.hidden_dim**-0.5
        return ops.cast(hidden, self.dtype)

    def _on_grid(self, flat: Tensor, grid: Grid) -> Tensor:
        return to_grid(flat, grid, self.config.head_dim)

    def _dropped_values(self, values: Tensor, seeds: Tensor | None, site: int) -> Tensor:
        """Attention's dropout as T5X has it: one draw for each key and head, which all queries share.

        That equals dropping the head's value at that key, so no attention kernel has to know of it.
        """
        if not (self.dropout and self.config.attention_dropout):
            return values
        heads = np.arange(values.shape[-1], dtype=np.int32) // self.config.head_dim
        return dropout(values, seeds_at(seeds, site)[:, None], heads, self.dropout)

    def _layer(self, inputs: _LayerInputs, hidden: Tensor, context: _Context) -> Tensor:
        layer, seeds, source_seeds = inputs
        grid, source, bias = context.grid, context.source, context.bias
        if layer.position_bias is not None:
            length = grid.token.shape[1]
            bias = position_bias(layer.position_bias, length, length, self.config, bidirectional=source is None)

        def attend_to_self(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            if source is not None:  # padding follows the real tokens, so this hides it too
                attention = Attention(causal=True)
            elif grid.example is not None:
                attention = Attention(segments=grid.example)
            else:
                attention = Attention(key_lengths=grid.lengths, query_lengths=grid.lengths)
            value = self._dropped_values(value, seeds, SELF_ATTENTION_SITE)
            query, key, value = (self._on_grid(part, grid) for part in (query, key, value))
            return to_flat(self._attend(query, key, value, attention._replace(bias=bias)), grid)

        def attend_to_source(query: Tensor) -> Tensor:
            assert source is not None and layer.project_source is not None
            lora_dropout = LayerDropout(source_seeds, lora_rate=self.lora_dropout).for_lora(SOURCE_LORA_SITE)
            key, value = layer.project_source(context.encoded, 2, lora_dropout, self._product)
            value = self._dropped_values(value, source_seeds, CROSS_ATTENTION_SITE)
            query, key, value = self._on_grid(query, grid), self._on_grid(key, source), self._on_grid(value, source)
            attention = Attention(key_lengths=source.lengths, bias=context.cross_bias, query_lengths=grid.lengths)
            return to_flat(self._attend(query, key, value, attention), grid)

        layer_dropout = LayerDropout(seeds, self.dropout, self.lora_dropout)
        functions = attend_to_self, attend_to_source
        return apply_layer(layer, hidden, *functions, self.config, self.dtype, layer_dropout, self._product)

    def _flat_layer(self, structure: tuple, tensors: list[Tensor]) -> Tensor:
        """Tracing once and remat both need a layer as a function of a flat list of tensors."""
        return self._layer(*_filled_with(structure, tensors))

    def _like_layers(self, layers: list[_LayerInputs], hidden: Tensor, context: _Context) -> Tensor:
        flat_layer = partial(self._flat_layer, (layers[0], hidden, context))
        per_layer, shared = [_tensors_in(layer) for layer in layers], _tensors_in(context)
        if self.remat:
            return recomputed_stack(flat_layer, per_layer, hidden, shared, self.remat)
        traced_layer = self.trace_once(flat_layer)
        for tensors in per_layer:
            hidden = traced_layer([*tensors, hidden, *shared])
        return hidden

    def _stack(
        self, weights: Weights, stack: str, embedded: Tensor, side: Side, context: _Context, source: Side | None = None
    ) -> Tensor:
        seeds, drops = side.dropout_seeds, self.dropout or self.lora_dropout
        hidden, layers = token_dropout(embedded, seeds, _EMBEDDING_SITE, self.dropout), []
        for site, layer in enumerate(self.layers(weights, stack), _FIRST_LAYER_SITE):
            # Fused in, the layer's number would make each kernel differ from its twins, and be compiled by itself.
            layer_seeds = self.barrier(seeds_at(seeds, site)) if drops else None
            source_seeds = self.barrier(seeds_at(source.dropout_seeds, site)) if source and drops else None
            layers.append(_LayerInputs(layer, layer_seeds, source_seeds))
        for _, like_layers in groupby(layers, _LayerInputs.kind):
            hidden = self._like_layers(list(like_layers), hidden, context)
        return self.final_norm(weights, stack, hidden, seeds)

    def encode(self, weights: Weights, embedded: Tensor, source: Side) -> Tensor:
        length = source.grid.token.shape[1]
        grid = source.grid if self._is_fused else source.packed or source.grid  # the fused kernel skips padding
        context = _Context(grid, self.stack_bias(weights, "encoder", length, length))
        return self._stack(weights, "encoder", embedded, source, context)

    def decode(self, weights: Weights, embedded: Tensor, target: Side, encoded: Tensor, source: Side) -> Tensor:
        length, source_length = target.grid.token.shape[1], source.grid.token.shape[1]
        context = _Context(target.grid, self.stack_bias(weights, "decoder", length, length), encoded, source.grid)
        if self.config.cross_position_bias:
            context = context._replace(cross_bias=self.stack_bias(weights, "decoder", length, source_length))
        return self._stack(weights, "decoder", embedded, target, context, source)

    def __call__(self, weights: Weights, source: Side, target: Side) -> Tensor:
        """The decoder's output, [target tokens, hidden], ready for the output matrix."""
        # One lookup for both sides makes one dense embedding gradient instead of two.
        embedded = self.embed(weights, ops.concatenate([source.ids, target.ids]))
        sources, targets = ops.split(embedded, [source.ids.shape[0]])
        return self.decode(weights, targets, target, self.encode(weights, sources, source), source)
