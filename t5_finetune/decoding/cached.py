"""The model as a step function over a cache.

A text's beams share its cross-attention keys and values, and one self-attention cache with a slot for each
(position, beam). A mask says which slots are each beam's ancestors, so reordering beams moves only that mask.
"""

from functools import partial
from typing import Any

from keras import ops

from t5_finetune.model.attention import Side, attend, to_flat
from t5_finetune.model.t5 import T5, Weights, logits

Tensor = Any
Cache = dict[str, Any]


class CachedDecoder:
    def __init__(self, model: T5, weights: Weights, source: Side, beams: int, length: int) -> None:
        self._model, self._weights, self._source = model, weights, source
        self._beams, self._length = beams, length
        self._batch, source_length = source["mask"].shape
        encoded = model.encode(weights, model.embed(weights, source["ids"]), source)
        self._layers = model.layer_weights(weights, "decoder")
        self._memories = [model.memory(layer, encoded, source) for layer in self._layers]
        self._output = model.output_matrix(weights)
        self._self_bias = model.bias(weights, "decoder", length, length)
        self._cross_bias = (
            model.bias(weights, "decoder", length, source_length) if model.config.cross_position_bias else None
        )

    def empty_cache(self) -> Cache:
        config, slots = self._model.config, self._length * self._beams
        shape = (self._batch, config.heads, slots, config.head_dim)
        return {
            "layers": [[ops.zeros(shape, self._model.dtype) for _ in ("keys", "values")] for _ in self._layers],
            "ancestors": ops.zeros((self._batch, self._beams, slots), "bool"),
        }

    @staticmethod
    def reorder(cache: Cache, parents: Tensor) -> Cache:
        """Beam j of each text goes on from its beam parents[text, j]."""
        return cache | {"ancestors": ops.take_along_axis(cache["ancestors"], parents[:, :, None], axis=1)}

    def step(self, tokens: Tensor, position: Tensor, cache: Cache) -> tuple[Tensor, Cache]:
        """[batch, beams] tokens at `position` to the next one's [batch, beams, vocabulary] logits."""
        model, beams = self._model, self._beams
        side = {"mask": tokens}  # the beams stand where a sequence's positions would
        own_slots = position * beams + ops.arange(beams, dtype="int32")[:, None]
        ancestors = ops.logical_or(cache["ancestors"], ops.arange(self._length * beams, dtype="int32") == own_slots)
        self_bias = ops.repeat(ops.take(self._self_bias, position, axis=1), beams, axis=-1)[:, None]
        cross_bias = None if self._cross_bias is None else ops.take(self._cross_bias, position, axis=1)[:, None]
        layers = []

        def to_self(stored: list[Tensor], projected: Tensor) -> Tensor:
            query, *new = model.grids(projected, side, 3)
            start = (0, 0, position * beams, 0)
            key, value = (
                ops.reshape(ops.slice_update(old, start, x), old.shape) for old, x in zip(stored, new, strict=True)
            )
            layers.append([key, value])
            return to_flat(attend(query, key, value, self_bias, ancestors[:, None]), side)

        def to_source(memory: list[Tensor], projected: Tensor) -> Tensor:
            (query,), (key, value) = model.grids(projected, side, 1), memory
            return to_flat(attend(query, key, value, cross_bias, self._source["mask"][:, None, None]), side)

        hidden = model.embed(self._weights, ops.reshape(tokens, (-1,)))
        for layer, stored, memory in zip(self._layers, cache["layers"], self._memories, strict=True):
            hidden = model.layer(layer, hidden, {"self": partial(to_self, stored), "cross": partial(to_source, memory)})
        scores = logits(model.finish(self._weights, "decoder", hidden), self._output)
        return ops.reshape(scores, (self._batch, beams, -1)), cache | {"layers": layers, "ancestors": ancestors}
