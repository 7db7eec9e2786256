import itertools
from types import SimpleNamespace

import numpy as np
import pytest
from support import placed, random_examples, small_checkpoint

from t5_finetune import UserError
from t5_finetune.feed.examples import padded
from t5_finetune.settings.decoding import Decoding

pytestmark = pytest.mark.both_backends

SOURCES = [source.tolist() for source, _ in random_examples(5, vocab_size=4)]
ANY_TOKEN = SimpleNamespace(sentinel_ids=[], unwritten=lambda size: np.zeros(size, bool))


def generate(model, sources=SOURCES, batch_size=None, seed=0, **decoding):
    return model.predictor.generate_ids(sources, ANY_TOKEN, Decoding().changed(decoding), batch_size, seed)


def log_probabilities(model, sources, outputs, length):
    logits = model.logits(padded(sources), padded([[0, *ids][:length] for ids in outputs], length=length))
    return logits - np.log(np.exp(logits).sum(axis=-1, keepdims=True))


@pytest.mark.parametrize("cross", [False, True])
def test_cached_equals_uncached(cross):
    checkpoint = small_checkpoint(cross_position_bias=cross, decoder_layers=2)
    checkpoint.tensors["decoder.position_bias"] *= 8
    model = placed(checkpoint, cpu_replicas=2)
    outputs = [own[0] for own in generate(model, max_length=20)]
    assert max(map(len, outputs)) == 20
    for ids, scores in zip(outputs, log_probabilities(model, SOURCES, outputs, 20), strict=True):
        ended = [*ids, 1][:20]
        assert scores.argmax(axis=-1)[: len(ended)].tolist() == ended


@pytest.mark.parametrize("penalty", [0.0, 1.5])
def test_a_wide_beam_equals_exhaustive_search(penalty):
    model = placed(small_checkpoint(vocab_size=4, cross_position_bias=True))
    every = [list(ids) for size in range(4) for ids in itertools.product((0, 2, 3), repeat=size)]
    scores = log_probabilities(model, [s for s in SOURCES for _ in every], every * len(SOURCES), 3)
    found = generate(model, beams=64, outputs=5, max_length=3, length_penalty=penalty)
    for own, table in zip(found, scores.reshape(len(SOURCES), len(every), 3, 4), strict=True):
        ended = [[*ids, 1][:3] for ids in every]
        merit = [t[range(len(ids)), ids].sum() / len(ids) ** penalty for ids, t in zip(ended, table, strict=True)]
        assert own == [every[index] for index in np.argsort(merit)[::-1][:5]]


def test_constraints_hold_and_a_row_does_not_depend_on_its_batch():
    model = placed(small_checkpoint(vocab_size=8))
    settings = {"beams": 2, "max_length": 12, "min_length": 10, "no_repeat_ngram": 2}
    outputs = generate(model, **settings)
    for (ids,) in outputs:
        bigrams = list(itertools.pairwise([0, *ids]))
        assert len(ids) >= 10 and len(set(bigrams)) == len(bigrams)
    assert [generate(model, [source], **settings)[0] for source in SOURCES] == outputs


def test_sampling_follows_the_filtered_distribution_and_the_seed():
    model = placed(small_checkpoint(vocab_size=8))
    settings = {"sample": True, "outputs": 4, "max_length": 1, "temperature": 2.0, "top_k": 5, "top_p": 0.8}
    sources = SOURCES[:1] * 1000
    outputs = generate(model, sources, 250, **settings)
    chances = np.exp(log_probabilities(model, SOURCES[:1], [[]], 1)[0, 0] / 2)
    order = np.argsort(-chances)[:5]
    kept = order[np.cumsum(chances[order]) - chances[order] < 0.8 * chances[order].sum()]
    counts = np.bincount([[*ids, 1][0] for own in outputs for ids in own], minlength=8)
    assert set(np.flatnonzero(counts)) == set(kept) and 1 < len(kept) < 5
    np.testing.assert_allclose(counts[kept] / 4000, chances[kept] / chances[kept].sum(), atol=0.025)
    assert generate(model, sources[:30], 7, **settings) == outputs[:30]
    assert generate(model, sources[:30], 7, seed=1, **settings) != outputs[:30]


def test_sentinels_are_suppressed_and_an_untuned_model_is_pointed_out(pieces, capsys):
    checkpoint = small_checkpoint(pieces)
    checkpoint.tensors["embedding"][0] = 100
    checkpoint.tensors["output"][pieces.sentinel_ids[0]] = 5
    model = placed(checkpoint)
    source = pieces.encode("The library opens.")
    assert model.logits([source], [[0]])[0, 0].argmax() == pieces.sentinel_ids[0]
    ((ids,),) = model.predictor.generate_ids([source], pieces, model.decoding.changed({"max_length": 4}))
    assert ids and not set(ids) & set(pieces.sentinel_ids)
    assert "untuned" in capsys.readouterr().err
    assert model.generate([]) == [] and model.generate(" ", max_length=4) == ""


@pytest.mark.parametrize(
    "changes", [{"outputs": 2}, {"sample": True, "beams": 2}, {"top_p": 0.5}, {"min_length": 99}, {"beam": 4}]
)
def test_settings_that_contradict_each_other_are_refused(changes):
    with pytest.raises(UserError):
        Decoding().changed(changes)
