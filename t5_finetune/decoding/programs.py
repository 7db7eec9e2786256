"""What one replica computes in prediction, as functions that an engine can compile.

Generation is `prepare` once; then `encode` and `insert` for each text, and `advance` until all have ended.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from keras import ops, tree

from t5_finetune.decoding.cached import CachedDecoder, Layout, Pages, Pool, source_pages
from t5_finetune.decoding.guessing import Guessing
from t5_finetune.decoding.search import Method, Rules, Search, State, Vocabulary
from t5_finetune.model.batch import Grid, Side, Tensor, Weights
from t5_finetune.model.grid import lengths_before_padding, padded_side
from t5_finetune.model.layer import Layer
from t5_finetune.model.projection import logits
from t5_finetune.model.t5 import T5
from t5_finetune.settings.decoding import Decoding


class Prepared(NamedTuple):
    """Weights in the form that is multiplied: joined, and in the compute dtype."""

    encoder: list[Layer] | None  # None where memory is short: `encode` then makes each layer as it needs it
    decoder: list[Layer]
    output_matrix: Tensor | None  # None if the weight serves as it is


class PackedSources(NamedTuple):
    ids: Tensor  # [rows, length]; short sources share a row
    segments: Tensor  # [rows, length]: each cell's source, or -1


class NewPages(NamedTuple):
    encoded: Tensor  # [pages, slots, hidden]
    places: Tensor  # [pages]: in the pool; past its end for a page that only fills the shape


class Turn(NamedTuple):
    state: State
    rules: Rules
    layout: Layout
    steps: Tensor
    guessing: Guessing | None = None


class Sources(NamedTuple):
    ids: Tensor  # [batch, length]
    lengths: Tensor  # [batch]; 0 for a row that only fills the batch
    seeds: Tensor  # [batch, hypotheses], for sampling


class PaddedPairs(NamedTuple):
    source_ids: Tensor  # [batch, length]
    decoder_ids: Tensor


@dataclass(frozen=True, kw_only=True)
class _PreparedT5(T5):
    prepared: Prepared

    def layers(self, weights: Weights, stack: str) -> list[Layer]:
        return getattr(self.prepared, stack) or super().layers(weights, stack)

    def output_matrix(self, weights: Weights) -> Tensor:
        matrix = self.prepared.output_matrix
        return super().output_matrix(weights) if matrix is None else matrix


def prepare(model: T5, encoder_too: bool, weights: Weights, inputs: None, state: None) -> tuple[None, Prepared]:
    encoder = model.layers(weights, "encoder") if encoder_too else None
    stored_dtype = ops.dtype(weights["embedding" if model.config.tied else "output"])
    output_matrix = None if stored_dtype == model.dtype else model.output_matrix(weights)
    return None, Prepared(encoder, model.layers(weights, "decoder"), output_matrix)


def encode(model: T5, weights: Weights, sources: PackedSources, state: None, prepared: Prepared) -> tuple[Tensor, None]:
    """[rows, length, hidden]."""
    model, (rows, length) = _PreparedT5(**vars(model), prepared=prepared), sources.ids.shape
    token = ops.reshape(ops.arange(rows * length, dtype="int32"), (rows, length))
    grid = Grid(ops.full((rows,), length, "int32"), token, example=sources.segments)
    source = Side(ops.reshape(sources.ids, (-1,)), grid)
    return ops.reshape(model.encode(weights, model.embed(weights, source.ids), source), (rows, length, -1)), None


def insert(model: T5, weights: Weights, new: NewPages, sources: Pool, prepared: Prepared) -> tuple[None, Pool]:
    pages = source_pages(prepared.decoder, new.encoded, model.config.head_dim)
    places = new.places[:, None]
    return None, tree.map_structure(lambda pool, written: ops.scatter_update(pool, places, written), sources, pages)


def advance(
    model: T5,
    method: Method,
    vocabulary: Vocabulary,
    weights: Weights,
    turn: Turn,
    targets: Pool,
    sources: Pool,
    prepared: Prepared,
) -> tuple[State, Pool]:
    decoder = CachedDecoder(_PreparedT5(**vars(model), prepared=prepared), weights, sources, turn.layout)
    search = Search(decoder.step, method, turn.rules, model.config, vocabulary, turn.guessing)
    return search.advance(turn.state, targets, turn.steps)


def hypotheses(decoding: Decoding) -> int:
    """The sequences that are grown for each text."""
    return decoding.outputs if decoding.sample else decoding.beams


def generate_ids(model: T5, vocabulary: Vocabulary, decoding: Decoding, weights: Weights, sources: Sources) -> Tensor:
    """[batch, outputs, max_length], in one program. A row has one page for its source, and one for its output."""
    config, length, (batch, source_length) = model.config, decoding.max_length, sources.ids.shape
    samples = hypotheses(decoding) // decoding.beams  # each is a row
    rows = batch * samples
    _, prepared = prepare(model, False, weights, None, None)
    segments = ops.where(ops.arange(source_length, dtype="int32") < sources.lengths[:, None], 0, -1)
    encoded, _ = encode(model, weights, PackedSources(sources.ids, segments), None, prepared)
    source_pool = source_pages(prepared.decoder, ops.repeat(encoded, samples, axis=0), config.head_dim)
    empty = [ops.zeros((rows, config.heads, length * decoding.beams, config.head_dim), model.dtype)]
    target_pool = Pool(empty * config.decoder_layers, empty * config.decoder_layers)

    def for_all_rows(value: np.ndarray) -> Tensor:
        return ops.convert_to_tensor(np.stack([value] * rows))

    lengths = ops.repeat(sources.lengths, samples)
    state = State(*map(for_all_rows, State.first(decoding.beams, length, config)))._replace(searching=lengths > 0)
    rules = Rules(*map(for_all_rows, Rules.of(decoding)))._replace(seed=ops.reshape(sources.seeds[:, :samples], (-1,)))
    pages = Pages(ops.arange(rows, dtype="int32"), ops.zeros((rows,), "int32"))
    turn = Turn(state, rules, Layout(lengths, pages, pages), length)
    state, _ = advance(model, Method.of(decoding), vocabulary, weights, turn, target_pool, source_pool, prepared)
    return ops.reshape(state.outputs, (batch, -1, length))[:, : decoding.outputs]


def padded_logits(model: T5, weights: Weights, pairs: PaddedPairs) -> Tensor:
    """[batch, decoder length, vocabulary]."""
    source, target = (padded_side(ids, lengths_before_padding(ids, model.config.pad_id)) for ids in pairs)
    scores = logits(model(weights, source, target), model.output_matrix(weights))
    return ops.reshape(scores, (*pairs.decoder_ids.shape, -1))
