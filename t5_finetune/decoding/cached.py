"""The model as a step function over a cache.

A text's beams share its cross-attention keys and values, and one self-attention cache with a slot for each
(position, beam). A mask says which slots are each beam's ancestors, so reordering beams moves only that mask.
"""

from functools import partial
from typing import NamedTuple

from keras import ops

from t5_finetune.model.attention import Attention, attend
from t5_finetune.model.batch import Side, Tensor, Weights
from t5_finetune.model.grid import join_heads, split_heads
from t5_finetune.model.layer import apply_layer
from t5_finetune.model.position_bias import position_bias
from t5_finetune.model.projection import logits
from t5_finetune.model.t5 import T5


class Cache(NamedTuple):
    keys: list[Tensor]  # for each layer, [batch, heads, slots, head_dim]
    values: list[Tensor]
    ancestors: Tensor  # [batch, beams, slots]


def _written(stored: Tensor, first_slot: Tensor, new: Tensor) -> Tensor:
    return ops.reshape(ops.slice_update(stored, (0, 0, first_slot, 0), new), stored.shape)


class CachedDecoder:
    def __init__(self, model: T5, weights: Weights, source: Side, beams: int, length: int) -> None:
        self._model, self._weights, self._source_lengths = model, weights, source.grid.lengths
        self._beams, self._length = beams, length
        self._batch, source_length = source.grid.token.shape
        config = model.config
        encoded = model.encode(weights, model.embed(weights, source.ids), source)
        self._layers = model.layers(weights, "decoder")
        self._sources = [
            model.source_keys_and_values(layer.project_source, encoded, source.grid) for layer in self._layers
        ]
        self._output = model.output_matrix(weights)
        if config.bias_per_layer:
            self._biases = [position_bias(layer.position_bias, length, length, config, False) for layer in self._layers]
        else:
            self._biases = [model.stack_bias(weights, "decoder", length, length)]
        self._cross_bias = None
        if config.cross_position_bias:
            self._cross_bias = model.stack_bias(weights, "decoder", length, source_length)

    def empty_cache(self) -> Cache:
        config, slots = self._model.config, self._length * self._beams
        shape = (self._batch, config.heads, slots, config.head_dim)
        keys, values = ([ops.zeros(shape, self._model.dtype) for _ in self._layers] for _ in range(2))
        return Cache(keys, values, ops.zeros((self._batch, self._beams, slots), "bool"))

    @staticmethod
    def reorder(cache: Cache, parents: Tensor) -> Cache:
        """Beam j of each text goes on from its beam parents[text, j]."""
        return cache._replace(ancestors=ops.take_along_axis(cache.ancestors, parents[:, :, None], axis=1))

    def _heads(self, projected: Tensor) -> Tensor:
        """The beams stand where a sequence's positions would."""
        return split_heads(projected, self._batch, self._model.config.head_dim)

    def step(self, tokens: Tensor, position: Tensor, cache: Cache) -> tuple[Tensor, Cache]:
        """[batch, beams] tokens at `position` to the next one's [batch, beams, vocabulary] logits."""
        model, beams = self._model, self._beams
        first_slot = position * beams
        new_slots = first_slot + ops.arange(beams, dtype="int32")[:, None]
        ancestors = ops.logical_or(cache.ancestors, ops.arange(self._length * beams, dtype="int32") == new_slots)
        biases = [ops.repeat(ops.take(bias, position, axis=1), beams, axis=-1)[:, None] for bias in self._biases]
        cross_bias = None if self._cross_bias is None else ops.take(self._cross_bias, position, axis=1)[:, None]
        keys, values = list(cache.keys), list(cache.values)

        def attend_to_self(index: int, projected: Tensor) -> Tensor:
            query, key, value = map(self._heads, ops.split(projected, 3, axis=-1))
            keys[index] = _written(keys[index], first_slot, key)
            values[index] = _written(values[index], first_slot, value)
            attention = Attention(visible=ancestors, bias=biases[index if model.config.bias_per_layer else 0])
            return join_heads(attend(query, keys[index], values[index], attention))

        def attend_to_source(index: int, projected: Tensor) -> Tensor:
            key, value = self._sources[index]
            attention = Attention(key_lengths=self._source_lengths, bias=cross_bias)
            return join_heads(attend(self._heads(projected), key, value, attention))

        hidden = model.embed(self._weights, ops.reshape(tokens, (-1,)))
        for index, layer in enumerate(self._layers):
            to_self, to_source = partial(attend_to_self, index), partial(attend_to_source, index)
            hidden = apply_layer(layer, hidden, to_self, to_source, model.config, model.dtype)
        scores = logits(model.final_norm(self._weights, "decoder", hidden), self._output)
        return ops.reshape(scores, (self._batch, beams, -1)), Cache(keys, values, ancestors)
