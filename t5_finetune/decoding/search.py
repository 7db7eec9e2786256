"""Greedy, sampled and beam search as loops that compile whole. They see only a step function and its cache.

Sequences are [batch, beams, 1 + max_length] and begin with the start token; after the end token comes padding.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

import numpy as np
from keras import ops

from t5_finetune.model.attention import MASKED
from t5_finetune.model.batch import Tensor
from t5_finetune.model.config import ModelConfig
from t5_finetune.model.dropout import uniform
from t5_finetune.settings.decoding import Decoding

Cache = TypeVar("Cache")


class _Growing(NamedTuple):
    """The sequences that are still being extended."""

    position: Tensor  # of the token that is fed next
    sequences: Tensor
    searching: Tensor  # [batch, outputs]; in beam search, [batch]


class _Beams(NamedTuple):
    """What beam search keeps beside them."""

    live_scores: Tensor  # [batch, beams]: log-probabilities
    finished: Tensor  # the best sequences that have ended
    finished_scores: Tensor  # [batch, beams]: with the length penalty


def _pick(values: Tensor, beams: Tensor) -> Tensor:
    return ops.take_along_axis(values, beams[:, :, None] if len(values.shape) == 3 else beams, axis=1)


def _with_token(sequences: Tensor, position: Tensor, tokens: Tensor) -> Tensor:
    return ops.where(ops.arange(sequences.shape[-1], dtype="int32") == position, tokens[:, :, None], sequences)


@dataclass(frozen=True)
class Search(Generic[Cache]):
    step: Callable[[Tensor, Tensor, Cache], tuple[Tensor, Cache]]  # (tokens, position, cache) to (logits, cache)
    reorder: Callable[[Cache, Tensor], Cache]  # (cache, parent beams) to cache
    decoding: Decoding
    config: ModelConfig  # for the special ids
    banned: np.ndarray  # [vocabulary] of bool

    def __call__(self, cache: Cache, real: Tensor, seeds: Tensor) -> tuple[Tensor, Cache]:
        """The [batch, outputs, max_length] ids, and the last cache.

        `real` [batch] marks the rows that are not padding; `seeds` [batch, beams or outputs] are for sampling.
        """
        decoding, first = self.decoding, ops.zeros((), "int32")
        padding = ops.full((*seeds.shape, 1 + decoding.max_length), self.config.pad_id, "int32")
        sequences = _with_token(padding, first, ops.full(seeds.shape, self.config.start_id, "int32"))

        def goes_on(growing: _Growing, *others: object) -> Tensor:
            return ops.logical_and(growing.position < decoding.max_length, ops.any(growing.searching))

        if decoding.beams > 1:
            impossible = ops.full(seeds.shape, MASKED, "float32")
            # All beams begin alike, so only the first may be extended.
            beams = _Beams(ops.where(ops.arange(decoding.beams) == 0, 0.0, impossible), sequences, impossible)
            _, beams, cache = ops.while_loop(goes_on, self._beam_step, (_Growing(first, sequences, real), beams, cache))
            sequences = beams.finished
        else:
            growing = _Growing(first, sequences, ops.broadcast_to(real[:, None], seeds.shape))
            growing, _, cache = ops.while_loop(goes_on, self._token_step, (growing, seeds, cache))
            sequences = growing.sequences
        return sequences[:, : decoding.outputs, 1:], cache

    def _logits(self, growing: _Growing, cache: Cache) -> tuple[Tensor, Cache]:
        return self.step(ops.take(growing.sequences, growing.position, axis=2), growing.position, cache)

    def _constrain(self, scores: Tensor, growing: _Growing) -> Tensor:
        banned = ops.convert_to_tensor(self.banned)
        if self.decoding.min_length:
            is_end = ops.arange(len(self.banned)) == self.config.end_id
            banned = ops.logical_or(banned, ops.logical_and(is_end, growing.position < self.decoding.min_length))
        if 0 < self.decoding.no_repeat_ngram <= self.decoding.max_length:
            banned = ops.logical_or(banned, self._repeats(growing.sequences, growing.position))
        return ops.where(banned, MASKED, scores)

    def _among(self, tokens: Tensor, counted: Tensor) -> Tensor:
        """[batch, beams, vocabulary]: whether each token is among the [batch, beams, n] `tokens` that are `counted`."""
        batch, beams, _ = tokens.shape
        size = len(self.banned)
        cells = tokens + ops.reshape(ops.arange(batch * beams, dtype="int32") * size, (batch, beams, 1))
        counts = ops.reshape(ops.cast(ops.broadcast_to(counted, tokens.shape), "int32"), (-1,))
        hits = ops.scatter(ops.reshape(cells, (-1, 1)), counts, (batch * beams * size,))
        return ops.reshape(hits, (batch, beams, size)) > 0

    def _repeats(self, sequences: Tensor, position: Tensor) -> Tensor:
        """[batch, beams, vocabulary]: the tokens that would complete an n-gram which the sequence already has."""
        size = self.decoding.no_repeat_ngram
        count = sequences.shape[-1] - size + 1
        same = ops.arange(count, dtype="int32") + size - 1 <= position
        for offset in range(size - 1):
            recent = ops.take(sequences, ops.maximum(position - (size - 2) + offset, 0), axis=2)
            same = ops.logical_and(same, sequences[:, :, offset : offset + count] == recent[:, :, None])
        return self._among(sequences[:, :, size - 1 :], same)

    def _sample(self, scores: Tensor, seeds: Tensor, position: Tensor) -> Tensor:
        decoding, size = self.decoding, len(self.banned)
        top, tokens = ops.top_k(scores, min(decoding.top_k or size, size))
        chances = ops.softmax(top / decoding.temperature)
        before = ops.cumsum(chances, axis=-1) - chances
        allowed = ops.logical_and(before < decoding.top_p, chances > 0)
        draw = uniform(seeds, position) * ops.sum(ops.where(allowed, chances, 0.0), axis=-1)
        rank = ops.sum(ops.cast(ops.logical_and(allowed, before <= draw[:, :, None]), "int32"), axis=-1) - 1
        return ops.take_along_axis(tokens, rank[:, :, None], axis=-1)[:, :, 0]

    def _token_step(self, growing: _Growing, seeds: Tensor, cache: Cache) -> tuple[_Growing, Tensor, Cache]:
        logits, cache = self._logits(growing, cache)
        scores = self._constrain(logits, growing)
        if self.decoding.sample:
            tokens = self._sample(scores, seeds, growing.position)
        else:  # XLA's top-k is several times as fast as its argmax on the CPU
            tokens = ops.top_k(scores, 1)[1][:, :, 0]
        tokens = ops.where(growing.searching, ops.cast(tokens, "int32"), self.config.pad_id)
        position = growing.position + 1
        searching = ops.logical_and(growing.searching, tokens != self.config.end_id)
        return _Growing(position, _with_token(growing.sequences, position, tokens), searching), seeds, cache

    def _beam_step(self, growing: _Growing, beams: _Beams, cache: Cache) -> tuple[_Growing, _Beams, Cache]:
        """Live and finished beams are kept apart. The rules for ending a beam and a search are Transformers'."""
        width, length = self.decoding.beams, growing.position + 1
        logits, cache = self._logits(growing, cache)
        normalizer = ops.logsumexp(logits, axis=-1, keepdims=True)
        # Twice the width, so that enough stay alive even if every beam's best token ends it.
        each = min(2 * width, len(self.banned))
        top, tokens = ops.top_k(self._constrain(logits, growing), each)
        extended = (top - normalizer) + beams.live_scores[:, :, None]
        scores, places = ops.top_k(ops.reshape(extended, (-1, width * each)), 2 * width)
        parents, tokens = places // each, ops.cast(_pick(ops.reshape(tokens, (-1, width * each)), places), "int32")
        sequences = _with_token(_pick(growing.sequences, parents), length, tokens)
        ends = ops.logical_or(tokens == self.config.end_id, length == self.decoding.max_length)

        penalty = ops.power(ops.cast(length, "float32"), self.decoding.length_penalty)
        counts = ops.logical_and(ends, ops.logical_and(ops.arange(2 * width) < width, growing.searching[:, None]))
        ended = ops.where(ops.logical_and(counts, scores > MASKED / 2), scores / penalty, MASKED)
        finished_scores, kept = ops.top_k(ops.concatenate([beams.finished_scores, ended], axis=1), width)
        finished = _pick(ops.concatenate([beams.finished, sequences], axis=1), kept)
        live_scores, alive = ops.top_k(ops.where(ends, MASKED, scores), width)
        searching = ops.logical_and(growing.searching, live_scores[:, 0] / penalty > finished_scores[:, -1])
        return (
            _Growing(length, _pick(sequences, alive), searching),
            _Beams(live_scores, finished, finished_scores),
            self.reorder(cache, _pick(parents, alive)),
        )
