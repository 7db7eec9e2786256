"""Greedy, sampled and beam search as loops that compile whole. They see only a step function and its cache.

Sequences are [batch, beams, 1 + max_length] and begin with the start token; after the end token come zeros.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from keras import ops

from t5_finetune.model.attention import MASKED
from t5_finetune.model.dropout import uniform
from t5_finetune.settings.decoding import Decoding

Tensor = Any
State = dict[str, Any]


def _pick(values: Tensor, beams: Tensor) -> Tensor:
    return ops.take_along_axis(values, beams[:, :, None] if len(values.shape) == 3 else beams, axis=1)


@dataclass(frozen=True)
class Search:
    step: Callable[[Tensor, Tensor, Any], tuple[Tensor, Any]]  # (tokens, position, cache) to (logits, cache)
    reorder: Callable[[Any, Tensor], Any]  # (cache, parent beams) to cache
    decoding: Decoding
    start_id: int
    end_id: int
    banned: np.ndarray  # [vocabulary] of bool

    def __call__(self, cache: Any, live: Tensor, keys: Tensor) -> tuple[Tensor, Any]:
        """The [batch, outputs, max_length] ids, and the last cache.

        `live` [batch] marks the rows that are not padding; `keys` [batch, beams or outputs] seed sampling.
        """
        decoding = self.decoding
        sequences = self._append(
            ops.zeros((*keys.shape, 1 + decoding.max_length), "int32"),
            -1,
            self.start_id + ops.zeros(keys.shape, "int32"),
        )
        state = {"position": ops.zeros((), "int32"), "cache": cache, "sequences": sequences}
        if decoding.beams > 1:
            none = ops.full(keys.shape, MASKED, "float32")
            scores = ops.where(ops.arange(decoding.beams) == 0, 0.0, none)
            state |= {"open": live, "scores": scores, "finished": sequences, "finished_scores": none}
        else:
            state |= {"open": ops.broadcast_to(live[:, None], keys.shape), "keys": keys}
        state = ops.while_loop(
            lambda state: ops.logical_and(state["position"] < decoding.max_length, ops.any(state["open"])),
            lambda state: state | (self._beam_step if decoding.beams > 1 else self._token_step)(state),
            state,
        )
        return state.get("finished", state["sequences"])[:, : decoding.outputs, 1:], state["cache"]

    @staticmethod
    def _append(sequences: Tensor, position: Tensor, tokens: Tensor) -> Tensor:
        return ops.where(ops.arange(sequences.shape[-1], dtype="int32") == position + 1, tokens[:, :, None], sequences)

    def _logits(self, state: State) -> tuple[Tensor, Any]:
        return self.step(ops.take(state["sequences"], state["position"], axis=2), state["position"], state["cache"])

    def _constrain(self, scores: Tensor, state: State) -> Tensor:
        banned = ops.convert_to_tensor(self.banned)
        if self.decoding.min_length:
            is_end = ops.arange(len(self.banned)) == self.end_id
            banned = ops.logical_or(banned, ops.logical_and(is_end, state["position"] < self.decoding.min_length))
        if 0 < self.decoding.no_repeat_ngram <= self.decoding.max_length:
            banned = ops.logical_or(banned, self._repeats(state["sequences"], state["position"]))
        return ops.where(banned, MASKED, scores)

    def _repeats(self, sequences: Tensor, position: Tensor) -> Tensor:
        """[batch, beams, vocabulary]: the tokens that would complete an n-gram which the sequence already has."""
        size = self.decoding.no_repeat_ngram
        batch, beams, length = sequences.shape
        flat, count = ops.reshape(sequences, (batch * beams, length)), length - size + 1
        same = ops.broadcast_to(ops.arange(count, dtype="int32") + size - 1 <= position, (batch * beams, count))
        for offset in range(size - 1):
            recent = ops.take(flat, ops.maximum(position - (size - 2) + offset, 0), axis=1)
            same = ops.logical_and(same, flat[:, offset : offset + count] == recent[:, None])
        cells = flat[:, size - 1 :] + ops.arange(batch * beams, dtype="int32")[:, None] * len(self.banned)
        hits = ops.scatter(
            ops.reshape(cells, (-1, 1)),
            ops.reshape(ops.cast(same, "int32"), (-1,)),
            (batch * beams * len(self.banned),),
        )
        return ops.reshape(hits, (batch, beams, -1)) > 0

    def _sample(self, scores: Tensor, state: State) -> Tensor:
        decoding, size = self.decoding, len(self.banned)
        top, tokens = ops.top_k(scores, min(decoding.top_k or size, size))
        chances = ops.softmax(top / decoding.temperature)
        before = ops.cumsum(chances, axis=-1) - chances
        allowed = ops.logical_and(before < decoding.top_p, chances > 0)
        draw = uniform(state["keys"], state["position"]) * ops.sum(ops.where(allowed, chances, 0.0), axis=-1)
        rank = ops.sum(ops.cast(ops.logical_and(allowed, before <= draw[:, :, None]), "int32"), axis=-1) - 1
        return ops.take_along_axis(tokens, rank[:, :, None], axis=-1)[:, :, 0]

    def _token_step(self, state: State) -> State:
        logits, cache = self._logits(state)
        scores = self._constrain(logits, state)
        # XLA's top-k is several times as fast as its argmax on the CPU.
        tokens = self._sample(scores, state) if self.decoding.sample else ops.top_k(scores, 1)[1][:, :, 0]
        tokens = ops.where(state["open"], ops.cast(tokens, "int32"), 0)
        return {
            "position": state["position"] + 1,
            "cache": cache,
            "sequences": self._append(state["sequences"], state["position"], tokens),
            "open": ops.logical_and(state["open"], tokens != self.end_id),
        }

    def _beam_step(self, state: State) -> State:
        """Live and finished beams are kept apart. The rules for ending a beam and a search are Transformers'."""
        beams, size, length = self.decoding.beams, len(self.banned), state["position"] + 1
        logits, cache = self._logits(state)
        normalizer = ops.logsumexp(logits, axis=-1, keepdims=True)
        # Twice the width, so that enough stay alive even if every beam's best token ends it.
        each = min(2 * beams, size)
        top, tokens = ops.top_k(self._constrain(logits, state), each)
        extended = (top - normalizer) + state["scores"][:, :, None]
        scores, places = ops.top_k(ops.reshape(extended, (-1, beams * each)), 2 * beams)
        parents, tokens = places // each, ops.cast(_pick(ops.reshape(tokens, (-1, beams * each)), places), "int32")
        sequences = self._append(_pick(state["sequences"], parents), state["position"], tokens)
        ends = ops.logical_or(tokens == self.end_id, length == self.decoding.max_length)

        penalty = ops.power(ops.cast(length, "float32"), self.decoding.length_penalty)
        counts = ops.logical_and(ends, ops.logical_and(ops.arange(2 * beams) < beams, state["open"][:, None]))
        ended = ops.where(ops.logical_and(counts, scores > MASKED / 2), scores / penalty, MASKED)
        finished_scores, kept = ops.top_k(ops.concatenate([state["finished_scores"], ended], axis=1), beams)
        live_scores, alive = ops.top_k(ops.where(ends, MASKED, scores), beams)
        return {
            "position": length,
            "cache": self.reorder(cache, _pick(parents, alive)),
            "sequences": _pick(sequences, alive),
            "scores": live_scores,
            "finished": _pick(ops.concatenate([state["finished"], sequences], axis=1), kept),
            "finished_scores": finished_scores,
            "open": ops.logical_and(state["open"], live_scores[:, 0] / penalty > finished_scores[:, -1]),
        }
