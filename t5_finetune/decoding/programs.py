"""What one replica computes in prediction, as functions of weights and a batch that an engine can compile."""

from typing import NamedTuple

from keras import ops

from t5_finetune.decoding.cached import Cache, CachedDecoder
from t5_finetune.decoding.search import Search
from t5_finetune.model.batch import Tensor, Weights
from t5_finetune.model.grid import lengths_before_padding, padded_side
from t5_finetune.model.projection import logits
from t5_finetune.model.t5 import T5
from t5_finetune.settings.decoding import Decoding


class Sources(NamedTuple):
    ids: Tensor  # [batch, length]
    lengths: Tensor  # [batch]; 0 for a row that only fills the batch
    seeds: Tensor  # [batch, hypotheses], for sampling


class PaddedPairs(NamedTuple):
    source_ids: Tensor  # [batch, length]
    decoder_ids: Tensor


class Vocabulary(NamedTuple):
    banned: Tensor  # [vocabulary] of bool: the tokens that are never generated
    first_sentinel: int | None = None  # an untuned model wants to begin with it


def hypotheses(decoding: Decoding) -> int:
    """The sequences that are grown for each text."""
    return decoding.outputs if decoding.sample else decoding.beams


def generate_ids(model: T5, vocabulary: Vocabulary, decoding: Decoding, weights: Weights, sources: Sources) -> Tensor:
    """[batch, outputs, max_length + 1]: the ids, then 1 where the model would rather have begun with a sentinel."""
    source = padded_side(sources.ids, sources.lengths)
    decoder = CachedDecoder(model, weights, source, hypotheses(decoding), decoding.max_length)

    def step(tokens: Tensor, position: Tensor, state: tuple[Cache, Tensor]) -> tuple[Tensor, tuple[Cache, Tensor]]:
        scores, cache = decoder.step(tokens, position, state[0])
        if vocabulary.first_sentinel is None:
            return scores, (cache, state[1])

        def wants_sentinel() -> Tensor:
            return scores[:, 0, vocabulary.first_sentinel] >= ops.max(scores[:, 0], axis=-1)

        return scores, (cache, ops.cond(position == 0, wants_sentinel, lambda: state[1]))

    def reorder(state: tuple[Cache, Tensor], parents: Tensor) -> tuple[Cache, Tensor]:
        return decoder.reorder(state[0], parents), state[1]

    real = sources.lengths > 0
    search = Search(step, reorder, decoding, model.config, vocabulary.banned)
    ids, (_, untuned) = search((decoder.empty_cache(), ops.zeros_like(real)), real, sources.seeds)
    untuned = ops.broadcast_to(ops.cast(untuned, "int32")[:, None, None], (*ids.shape[:2], 1))
    return ops.concatenate([ids, untuned], axis=-1)


def padded_logits(model: T5, weights: Weights, pairs: PaddedPairs) -> Tensor:
    """[batch, decoder length, vocabulary]."""
    source, target = (padded_side(ids, lengths_before_padding(ids, model.config.pad_id)) for ids in pairs)
    scores = logits(model(weights, source, target), model.output_matrix(weights))
    return ops.reshape(scores, (*pairs.decoder_ids.shape, -1))
