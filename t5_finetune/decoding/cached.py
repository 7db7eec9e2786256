"""The decoder as a step function over keys and values that are kept in pages, so that memory follows the tokens.

A row has as many pages as its source, and its output so far, need. Sources of 5 and 2 tokens, in pages of 4:

    pages.row     [0, 1, 0, 0]
    pages.start   [0, 0, 4, FREE]      the position of each page's first token

A row's beams share its pages. A target page has a slot for each (position, beam), and a mask says which slots are
each beam's ancestors, so reordering beams moves no keys or values.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from keras import ops

from t5_finetune.decoding.search import State
from t5_finetune.model.attention import MASKED
from t5_finetune.model.batch import Tensor, Weights
from t5_finetune.model.grid import join_heads, split_heads
from t5_finetune.model.layer import Layer, apply_layer
from t5_finetune.model.position_bias import position_bias
from t5_finetune.model.projection import logits
from t5_finetune.model.t5 import T5

FREE = 2**30  # the start of a page that no row has: it lies past every position


class Pages(NamedTuple):
    row: Tensor  # [pages]
    start: Tensor


class Pool(NamedTuple):
    keys: list[Tensor]  # for each layer, [pages, heads, slots, head_dim]
    values: list[Tensor]


class Layout(NamedTuple):
    source_lengths: Tensor  # [rows]
    source: Pages
    target: Pages


class _View(NamedTuple):
    """What the queries of one step see of a pool."""

    row: Tensor  # [pages]
    visible: Tensor  # [pages, 1, queries or 1, slots]
    bias: Tensor | None  # [pages, heads, queries or 1, slots]


def _product(equation: str, left: Tensor, right: Tensor) -> Tensor:
    """In float32.

    XLA's CPU compiler would first copy a bfloat16 pool to float32 if there were a single query, or if the equation had
    no ellipsis, since Keras then transposes the pool.
    """
    if left.shape[2] == 1 and ops.dtype(right) == "bfloat16":
        return _product(equation, ops.pad(left, ((0, 0), (0, 0), (0, 1), (0, 0))), right)[:, :, :1]
    return ops.cast(ops.einsum(equation, left, right), "float32")


def _attend(query: Tensor, keys: Tensor, values: Tensor, view: _View) -> Tensor:
    """`model.attention.attend` for a [rows, heads, queries, head_dim] query: on each page, then summed by row."""
    rows, dtype = query.shape[0], ops.dtype(values)
    scores = _product("...qd,...kd->...qk", ops.take(query, view.row, axis=0), keys)
    scores = ops.where(view.visible, scores if view.bias is None else scores + view.bias, MASKED)
    top = ops.segment_max(ops.max(scores, axis=-1, keepdims=True), view.row, rows)
    weights = ops.where(view.visible, ops.exp(scores - ops.take(top, view.row, axis=0)), 0.0)
    mixed = _product("...qk,...kd->...qd", ops.cast(weights, dtype), values)
    # Rounded as `mixed` is, a row's few totals add up exactly, and so alike on whichever pages they lie.
    totals = ops.cast(ops.cast(ops.sum(weights, axis=-1, keepdims=True), dtype), "float32")
    # A product, since a scatter would add in a different order each time on a GPU.
    owns = ops.cast(ops.arange(rows, dtype="int32")[:, None] == view.row, "float32")
    sums = ops.einsum("rp,phqd->rhqd", owns, ops.concatenate([mixed, totals], axis=-1))
    return ops.cast(sums[..., :-1] / ops.maximum(sums[..., -1:], 1.0), dtype)  # an empty row has no weights


def source_pages(layers: list[Layer], encoded: Tensor, head_dim: int) -> Pool:
    """Cross-attention's keys and values for [pages, slots, hidden] of the encoder's output."""
    pool, flat = Pool([], []), ops.reshape(encoded, (-1, encoded.shape[-1]))
    for layer in layers:
        assert layer.project_source is not None
        for arrays, projected in zip(pool, layer.project_source(flat, 2), strict=True):
            arrays.append(split_heads(projected, encoded.shape[0], head_dim))
    return pool


class CachedDecoder:
    def __init__(self, model: T5, weights: Weights, sources: Pool, layout: Layout) -> None:
        self._model, self._weights, self._sources, self._layout = model, weights, sources, layout
        self._layers, self._output = model.layers(weights, "decoder"), model.output_matrix(weights)
        config = model.config
        tables = [layer.position_bias for layer in self._layers]
        # For each table, [distance, heads]. All that lies further back than max_distance has one bias.
        self._biases = [
            ops.transpose(position_bias(table, config.max_distance + 1, 1, config, False)[:, :, 0])
            for table in (tables if config.bias_per_layer else [weights["decoder.position_bias"]])
        ]

    def _bias(self, table: int, distances: Tensor) -> Tensor:
        by_distance = ops.take(self._biases[table], ops.clip(distances, 0, self._model.config.max_distance), axis=0)
        return ops.transpose(by_distance, (0, 3, 1, 2))

    def _source_view(self, at: Tensor) -> _View:
        pages = self._layout.source
        positions = pages.start[:, None] + ops.arange(self._sources.keys[0].shape[2], dtype="int32")
        visible = positions < ops.take(self._layout.source_lengths, pages.row)[:, None]
        distances = ops.take(at, pages.row, axis=0)[:, :, None] - positions[:, None]
        bias = self._bias(0, distances) if self._model.config.cross_position_bias else None
        return _View(pages.row, visible[:, None, None], bias)

    def _target_views(self, state: State, at: Tensor, slots: int) -> list[_View]:
        """One for each table of biases."""
        pages, (_, beams, width) = self._layout.target, state.sequences.shape
        slot_positions, slot_beams = np.divmod(np.arange(slots, dtype=np.int32), beams)
        positions = pages.start[:, None] + slot_positions
        distances = ops.take(at, pages.row, axis=0)[:, :, None] - positions[:, None]
        visible = distances >= 0
        if beams > 1:
            by_position = ops.reshape(ops.transpose(state.ancestors, (0, 2, 1)), (-1, beams))
            ancestors = ops.take(by_position, pages.row[:, None] * width + ops.minimum(positions, width - 1), axis=0)
            visible = ops.logical_and(visible, ops.transpose(ancestors, (0, 2, 1)) == slot_beams)
        return [_View(pages.row, visible[:, None], self._bias(table, distances)) for table in range(len(self._biases))]

    def _new_slots(self, state: State, at: Tensor, slots: int) -> Tensor:
        """The (page, head, slot) of each new key. A row that has ended writes past the last page: nowhere."""
        pages, (rows, beams, _) = self._layout.target, state.sequences.shape
        count, heads = pages.row.shape[0], self._model.config.heads
        offset = at % (slots // beams)
        is_own = ops.logical_and(pages.row == ops.arange(rows, dtype="int32")[:, None], state.searching[:, None])
        is_current = ops.logical_and(is_own[:, None], pages.start == (at - offset)[:, :, None])
        page = ops.min(ops.where(is_current, ops.arange(count, dtype="int32"), count), axis=-1)
        head = ops.arange(heads, dtype="int32")[:, None]
        slot = offset[:, None] * beams + ops.arange(beams, dtype="int32")
        axes = [ops.broadcast_to(axis, (rows, heads, slot.shape[-1])) for axis in (page[:, None], head, slot)]
        return ops.reshape(ops.stack(axes, axis=-1), (-1, 3))

    def _layer(
        self,
        layer: Layer,
        hidden: Tensor,
        new_slots: Tensor,
        target: tuple[Tensor, Tensor, _View],
        source: tuple[Tensor, Tensor, _View],
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The layer's output, and its pools of keys and of values with the new ones written."""
        config, (keys, values, view) = self._model.config, target
        rows = self._layout.source_lengths.shape[0]

        def on_heads(projected: Tensor) -> Tensor:
            return split_heads(projected, rows, config.head_dim)  # queries stand where a sequence's positions would

        def attend_to_self(*projected: Tensor) -> Tensor:
            nonlocal keys, values
            query, key, value = map(on_heads, projected)
            keys = ops.scatter_update(keys, new_slots, ops.reshape(key, (-1, config.head_dim)))
            values = ops.scatter_update(values, new_slots, ops.reshape(value, (-1, config.head_dim)))
            return join_heads(_attend(query, keys, values, view))

        def attend_to_source(projected: Tensor) -> Tensor:
            return join_heads(_attend(on_heads(projected), *source))

        return apply_layer(layer, hidden, attend_to_self, attend_to_source, config, self._model.dtype), keys, values

    def step(self, tokens: Tensor, state: State, targets: Pool) -> tuple[Tensor, Pool]:
        """Each row's [queries] tokens to the [queries, vocabulary] logits of what follows them."""
        model, slots = self._model, targets.keys[0].shape[2]
        # [rows, 1] for beams, which are all at the row's position; [rows, queries] for a token and its guesses.
        at = state.position[:, None] + ops.arange(tokens.shape[1] // state.sequences.shape[1], dtype="int32")
        source_view, target_views = self._source_view(at), self._target_views(state, at, slots)
        new_slots, written = self._new_slots(state, at, slots), Pool([], [])
        trace_once: Callable[[Callable], Callable] = model.trace_once
        traced_layer = trace_once(self._layer)
        hidden = model.embed(self._weights, ops.reshape(tokens, (-1,)))
        for index, layer in enumerate(self._layers):
            target = targets.keys[index], targets.values[index], target_views[index % len(target_views)]
            source = self._sources.keys[index], self._sources.values[index], source_view
            hidden, keys, values = traced_layer(layer, hidden, new_slots, target, source)
            written.keys.append(keys)
            written.values.append(values)
        scores = logits(model.final_norm(self._weights, "decoder", hidden), self._output)
        return ops.reshape(scores, (*tokens.shape, -1)), written
