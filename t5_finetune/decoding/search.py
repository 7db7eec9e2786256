"""Greedy, sampled and beam search over explicit state. They see only a step function and its cache.

Each row is at a position of its own and has settings of its own, so a row that has ended can take another text while
the others go on. Sequences are [rows, beams, 1 + length]: the start token, the tokens so far, and padding.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Generic, NamedTuple, TypeVar

import numpy as np
from keras import ops

from t5_finetune.decoding.guessing import Guessing, tokens_to_feed
from t5_finetune.model.attention import MASKED
from t5_finetune.model.batch import Tensor
from t5_finetune.model.config import ModelConfig
from t5_finetune.model.dropout import uniform
from t5_finetune.settings.decoding import Decoding

Cache = TypeVar("Cache")
_FEW_TOKENS = 64  # sampling sorts the whole vocabulary only while some row's top_k is over this


class Method(NamedTuple):
    """What a program is compiled for. All other settings are `Rules`."""

    beams: int = 1
    samples: bool = False
    penalizes: bool = False
    no_repeat_ngram: int = 0

    @classmethod
    def of(cls, decoding: Decoding) -> "Method":
        return cls(decoding.beams, decoding.sample, decoding.repetition_penalty != 1, decoding.no_repeat_ngram)


class Rules(NamedTuple):
    """Each is [rows]."""

    max_length: Tensor
    min_length: Tensor
    length_penalty: Tensor
    repetition_penalty: Tensor
    temperature: Tensor  # 0 takes the likeliest token
    top_k: Tensor
    top_p: Tensor
    seed: Tensor
    sentinels: Tensor  # whether they may be generated

    @classmethod
    def of(cls, decoding: Decoding, seed: int = 0, sentinels: bool = False) -> "Rules":
        """Of one row."""
        most, floats = np.iinfo(np.int32).max, np.finfo(np.float32)

        def positive(value: float) -> np.float32:
            return np.float32(min(max(value, 1e-20), 1e20))

        return cls(
            np.int32(decoding.max_length),
            np.int32(min(decoding.min_length, most)),
            np.float32(min(max(decoding.length_penalty, float(floats.min)), float(floats.max))),
            positive(decoding.repetition_penalty),
            positive(decoding.temperature) if decoding.sample else np.float32(0),
            np.int32(min(decoding.top_k or most, most)),
            positive(decoding.top_p),
            np.uint32(seed),
            np.bool_(sentinels),
        )


class State(NamedTuple):
    position: Tensor  # [rows]: of the token that is fed next
    searching: Tensor  # [rows]: false for a row that is empty or has ended
    untuned: Tensor  # [rows]: whether the model would rather have begun with a sentinel
    sequences: Tensor  # those that are being extended
    # The rest is beam search's.
    ancestors: Tensor  # like `sequences`: the beam that fed each token
    live_scores: Tensor  # [rows, beams]: log-probabilities
    finished: Tensor  # the best sequences that have ended
    finished_scores: Tensor  # [rows, beams]: with the length penalty

    @classmethod
    def first(cls, beams: int, length: int, config: ModelConfig) -> "State":
        """Of one row."""
        sequences = np.full((beams, 1 + length), config.pad_id, np.int32)
        sequences[:, 0] = config.start_id
        impossible = np.full(beams, MASKED, np.float32)
        # All beams begin alike, so only the first may be extended.
        live_scores = np.where(np.arange(beams) == 0, np.float32(0), impossible)
        return cls(
            np.int32(0), np.True_, np.False_, sequences, np.zeros_like(sequences), live_scores, sequences, impossible
        )

    @property
    def outputs(self) -> Tensor:
        """[..., beams, length], the best first."""
        return (self.finished if self.sequences.shape[-2] > 1 else self.sequences)[..., 1:]


class Vocabulary(NamedTuple):
    banned: np.ndarray  # [vocabulary] of bool: the tokens that are never generated
    sentinels: np.ndarray | None = None  # likewise: those that a row's rules must allow
    first_sentinel: int | None = None  # an untuned model wants to begin with it


def _pick(values: Tensor, beams: Tensor) -> Tensor:
    return ops.take_along_axis(values, beams[:, :, None] if len(values.shape) == 3 else beams, axis=1)


def _places(sequences: Tensor) -> Tensor:
    return ops.arange(sequences.shape[-1], dtype="int32")


def _token_at(sequences: Tensor, position: Tensor) -> Tensor:
    return ops.sum(ops.where(_places(sequences) == position[:, None, None], sequences, 0), axis=-1)


def _with_token(sequences: Tensor, position: Tensor, tokens: Tensor) -> Tensor:
    return ops.where(_places(sequences) == position[:, None, None], tokens[:, :, None], sequences)


def _with_run(sequences: Tensor, start: Tensor, tokens: Tensor, count: Tensor) -> Tensor:
    """With the first `count` of each row's [width] tokens, from `start` on."""
    for offset in range(tokens.shape[1]):
        sequences = _with_token(sequences, ops.where(offset < count, start + offset, -1), tokens[:, offset, None])
    return sequences


@dataclass(frozen=True)
class Search(Generic[Cache]):
    # From [rows, queries] tokens, the state and the cache to [rows, queries, vocabulary] logits and the next cache.
    # A row's queries are its beams, or its current token and the guesses that follow it.
    step: Callable[[Tensor, State, Cache], tuple[Tensor, Cache]]
    method: Method
    rules: Rules
    config: ModelConfig  # for the special ids
    vocabulary: Vocabulary
    guessing: Guessing | None = None

    def advance(self, state: State, cache: Cache, steps: Tensor) -> tuple[State, Cache]:
        """Take this many steps, or fewer if all rows end."""

        def goes_on(taken: Tensor, state: State, cache: Cache) -> Tensor:
            return ops.logical_and(taken < steps, ops.any(state.searching))

        def take_step(taken: Tensor, state: State, cache: Cache) -> tuple[Tensor, State, Cache]:
            return taken + 1, *self._step(state, cache)

        _, state, cache = ops.while_loop(goes_on, take_step, (ops.zeros((), "int32"), state, cache))
        return state, cache

    def _step(self, state: State, cache: Cache) -> tuple[State, Cache]:
        beams, first_sentinel = self.method.beams, self.vocabulary.first_sentinel
        if beams > 1:
            own_numbers = ops.arange(beams, dtype="int32")[None]
            state = state._replace(ancestors=_with_token(state.ancestors, state.position, own_numbers))
        if self.guessing is None:
            fed = _token_at(state.sequences, state.position)
        else:
            fed = tokens_to_feed(self.guessing, state.sequences[:, 0], state.position)
        logits, cache = self.step(fed, state, cache)
        if first_sentinel is not None:
            wants_it = logits[:, 0, first_sentinel] >= ops.max(logits, axis=-1)[:, 0]
            state = state._replace(untuned=ops.where(state.position == 0, wants_it, state.untuned))
        return self._extend_beams(state, logits) if beams > 1 else self._extend(state, fed, logits), cache

    def _constrain(self, scores: Tensor, state: State) -> Tensor:
        rules, vocabulary, position = self.rules, self.vocabulary, state.position[:, None, None]
        if self.method.penalizes:
            penalty = rules.repetition_penalty[:, None, None]
            seen = self._among(state.sequences, _places(state.sequences) <= position)
            scores = ops.where(seen, ops.where(scores < 0, scores * penalty, scores / penalty), scores)
        is_end = ops.arange(len(vocabulary.banned), dtype="int32") == self.config.end_id
        banned = ops.logical_or(vocabulary.banned, ops.logical_and(is_end, position < rules.min_length[:, None, None]))
        if vocabulary.sentinels is not None:
            barred = ops.logical_and(vocabulary.sentinels, ops.logical_not(rules.sentinels)[:, None, None])
            banned = ops.logical_or(banned, barred)
        if 0 < self.method.no_repeat_ngram < state.sequences.shape[-1]:
            banned = ops.logical_or(banned, self._repeats(state.sequences, state.position))
        return ops.where(banned, MASKED, ops.maximum(scores, MASKED / 4))

    def _among(self, tokens: Tensor, counted: Tensor) -> Tensor:
        """[rows, beams, vocabulary]: whether each token is among the [rows, beams, n] `tokens` that are `counted`."""
        rows, beams, _ = tokens.shape
        size = len(self.vocabulary.banned)
        cells = tokens + ops.reshape(ops.arange(rows * beams, dtype="int32") * size, (rows, beams, 1))
        counts = ops.reshape(ops.cast(ops.broadcast_to(counted, tokens.shape), "int32"), (-1,))
        hits = ops.scatter(ops.reshape(cells, (-1, 1)), counts, (rows * beams * size,))
        return ops.reshape(hits, (rows, beams, size)) > 0

    def _repeats(self, sequences: Tensor, position: Tensor) -> Tensor:
        """[rows, beams, vocabulary]: the tokens that would complete an n-gram which the sequence already has."""
        size = self.method.no_repeat_ngram
        count = sequences.shape[-1] - size + 1
        same = ops.arange(count, dtype="int32") + size - 1 <= position[:, None, None]
        for offset in range(size - 1):
            recent = _token_at(sequences, position - (size - 2) + offset)
            same = ops.logical_and(same, sequences[:, :, offset : offset + count] == recent[:, :, None])
        return self._among(sequences[:, :, size - 1 :], same)

    def _draw(self, scores: Tensor, position: Tensor, count: int) -> Tensor:
        """From the `count` likeliest of [rows, vocabulary] scores."""
        rules = self.rules
        top, tokens = ops.top_k(scores, count)
        draws = (rules.temperature > 0)[:, None]
        among_top_k = ops.arange(count, dtype="int32") < ops.where(draws, rules.top_k[:, None], 1)
        tempered = (top - top[:, :1]) / ops.where(draws, rules.temperature[:, None], 1.0)
        chances = ops.softmax(ops.where(ops.logical_and(among_top_k, top > MASKED), tempered, MASKED))
        before = ops.cumsum(chances, axis=-1) - chances
        allowed = ops.logical_and(before < rules.top_p[:, None], chances > 0)
        draw = uniform(rules.seed, position) * ops.sum(ops.where(allowed, chances, 0.0), axis=-1)
        rank = ops.sum(ops.cast(ops.logical_and(allowed, before <= draw[:, None]), "int32"), axis=-1) - 1
        return ops.take_along_axis(tokens, ops.maximum(rank, 0)[:, None], axis=-1)

    def _choose(self, scores: Tensor, state: State) -> Tensor:
        """[rows, 1] tokens. XLA's top-k is several times as fast as its argmax on the CPU."""
        size = scores.shape[-1]
        if not self.method.samples:
            return ops.top_k(scores, 1)[1]
        draws = ops.logical_and(state.searching, self.rules.temperature > 0)
        needs_many = ops.logical_and(draws, self.rules.top_k > _FEW_TOKENS)
        return ops.switch(
            ops.cast(ops.any(draws), "int32") + ops.cast(ops.any(needs_many), "int32"),
            [
                lambda: ops.top_k(scores, 1)[1],
                partial(self._draw, scores, state.position, min(_FEW_TOKENS, size)),
                partial(self._draw, scores, state.position, size),
            ],
        )

    def _next_tokens(self, state: State, fed: Tensor, logits: Tensor) -> Tensor:
        """What follows each of the [rows, width] tokens. Each is chosen in a row of its own, as if it were current."""
        rows, width = fed.shape
        spread = partial(ops.repeat, repeats=width, axis=0)
        state = state._replace(
            position=ops.reshape(state.position[:, None] + ops.arange(width, dtype="int32"), (-1,)),
            searching=spread(state.searching),
            sequences=spread(_with_run(state.sequences, state.position, fed, ops.full((rows,), width, "int32"))),
        )
        search = replace(self, rules=Rules(*map(spread, self.rules)))
        scores = search._constrain(ops.reshape(logits, (rows * width, 1, -1)), state)
        return ops.reshape(ops.cast(search._choose(scores[:, 0], state), "int32"), (rows, width))

    def _extend(self, state: State, fed: Tensor, logits: Tensor) -> State:
        """By one token, and by one more for each guess that was right."""
        tokens, searching = self._next_tokens(state, fed, logits), state.searching
        takes, count = searching, ops.zeros_like(state.position)
        for offset in range(fed.shape[1]):
            if offset:
                takes = ops.logical_and(ops.logical_and(takes, searching), fed[:, offset] == tokens[:, offset - 1])
            count = count + ops.cast(takes, "int32")
            ends = ops.logical_or(
                tokens[:, offset] == self.config.end_id, state.position + count >= self.rules.max_length
            )
            searching = ops.logical_and(searching, ops.logical_not(ops.logical_and(takes, ends)))
        sequences = _with_run(state.sequences, state.position + 1, tokens, count)
        return state._replace(position=state.position + count, searching=searching, sequences=sequences)

    def _extend_beams(self, state: State, logits: Tensor) -> State:
        """Live and finished beams are kept apart. The rules for ending a beam and a search are Transformers'."""
        width, length = self.method.beams, state.position + 1
        log_probabilities = logits - ops.logsumexp(logits, axis=-1, keepdims=True)
        # Twice the width, so that enough stay alive even if every beam's best token ends it.
        each = min(2 * width, len(self.vocabulary.banned))
        top, tokens = ops.top_k(self._constrain(log_probabilities, state), each)
        scores, places = ops.top_k(ops.reshape(top + state.live_scores[:, :, None], (-1, width * each)), 2 * width)
        parents, tokens = places // each, ops.cast(_pick(ops.reshape(tokens, (-1, width * each)), places), "int32")
        sequences = _with_token(_pick(state.sequences, parents), length, tokens)
        is_last = length >= self.rules.max_length
        ends = ops.logical_or(tokens == self.config.end_id, is_last[:, None])

        penalty = ops.power(ops.cast(length, "float32"), self.rules.length_penalty)
        counts = ops.logical_and(ends, ops.logical_and(ops.arange(2 * width) < width, state.searching[:, None]))
        ended = ops.where(ops.logical_and(counts, scores > MASKED / 2), scores / penalty[:, None], MASKED)
        finished_scores, kept = ops.top_k(ops.concatenate([state.finished_scores, ended], axis=1), width)
        live_scores, alive = ops.top_k(ops.where(ends, MASKED, scores), width)
        can_improve = ops.logical_and(live_scores[:, 0] / penalty > finished_scores[:, -1], ops.logical_not(is_last))
        return state._replace(
            position=state.position + ops.cast(state.searching, "int32"),
            searching=ops.logical_and(state.searching, can_improve),
            sequences=_pick(sequences, alive),
            ancestors=_pick(state.ancestors, _pick(parents, alive)),
            live_scores=live_scores,
            finished=_pick(ops.concatenate([state.finished, sequences], axis=1), kept),
            finished_scores=finished_scores,
        )
