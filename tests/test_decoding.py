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
ANY_TOKEN = SimpleNamespace(
    sentinel_ids=[], uses_sentinels=lambda ids: False, unwritten=lambda size, sentinels: np.zeros(size, bool)
)


def generate(model, sources=SOURCES, batch_size=None, seed=0, **decoding):
    return model.predictor.generate_ids(sources, ANY_TOKEN, Decoding().changed(decoding), batch_size, seed)


def log_probabilities(model, sources, outputs, length):
    logits = model.logits(padded(sources), padded([[0, *ids][:length] for ids in outputs], length=length))
    return logits - np.log(np.exp(logits).sum(axis=-1, keepdims=True))


def assert_greedy(model, sources, outputs, length):
    for (ids,), scores in zip(
        outputs, log_probabilities(model, sources, [own[0] for own in outputs], length), strict=True
    ):
        ended = [*ids, 1][:length]
        assert scores.argmax(axis=-1)[: len(ended)].tolist() == ended


def uneven_sources(count):
    random = np.random.default_rng(0)
    return [[*random.integers(2, 50, random.choice([3, 40, 70, 150])).tolist(), 1] for _ in range(count)]


def scheduled(model, sources, shapes, **settings):
    """The outputs of a scheduler that has only these shapes, and the shapes that it went through."""
    from t5_finetune.decoding.request import requests_for
    from t5_finetune.decoding.runtime import Runtime
    from t5_finetune.decoding.scheduler import PreparedModel, Scheduler
    from t5_finetune.decoding.search import Method
    from t5_finetune.decoding.shapes import BatchShape

    decoding, runtime = Decoding().changed(settings), model.predictor.runtime
    runtime = Runtime(runtime.engine, runtime.model, model.named_weights)
    scheduler = Scheduler(PreparedModel(runtime), Method.of(decoding), model.predictor.vocabulary(ANY_TOKEN), 8)
    scheduler.sizing.chooser.compiled += [BatchShape(*shape) for shape in shapes]
    scheduler.sizing.chooser.frozen = True
    requests = [requests_for(source, ANY_TOKEN, decoding, 0, 0)[0] for source in sources]
    scheduler.waiting.extend(requests)
    events = []
    while scheduler.waiting or scheduler.running:
        before, positions = scheduler._batch, {request: request.position for request in scheduler.running}
        scheduler.step()
        if any(request.position < position for request, position in positions.items()):
            events.append("started again")
        elif positions and scheduler._batch is not before:
            events.append("moved")
    return [request.outputs[:1] for request in requests], events


@pytest.mark.parametrize("bias", ["cross_position_bias", pytest.param("bias_per_layer", marks=pytest.mark.slow)])
def test_cached_equals_uncached_while_rows_come_and_go(bias):
    checkpoint = small_checkpoint(decoder_layers=2, max_distance=40, **{bias: True})
    for name in checkpoint.tensors:
        checkpoint.tensors[name] *= 8 if name.startswith("decoder") and name.endswith("position_bias") else 1
    checkpoint.tensors["output"][1] *= 1.5
    model, sources = placed(checkpoint, cpu_replicas=2), uneven_sources(14)
    outputs = generate(model, sources, 4, max_length=60)
    lengths = {len(ids) for (ids,) in outputs}
    assert max(lengths) == 60 and min(lengths) < 32
    assert_greedy(model, sources, outputs, 60)


@pytest.mark.slow
def test_rows_that_move_to_another_shape_or_start_again_keep_their_outputs():
    model, sources = placed(small_checkpoint(cross_position_bias=True)), uneven_sources(4)
    settings = {"beams": 2, "min_length": 40, "max_length": 48}
    roomy, events = scheduled(model, sources, [(4, 16, 16, 256)], **settings)
    assert not events and len({tuple(ids) for (ids,) in roomy}) > 1
    outputs, events = scheduled(model, sources, [(4, 16, 4, 48), (4, 16, 10, 64)], **settings)
    assert outputs == roomy and set(events) == {"moved", "started again"}


def test_new_limits_temperatures_and_batch_sizes_compile_nothing_and_new_weights_are_seen():
    model = placed(small_checkpoint())
    first = generate(model, sample=True, max_length=30)
    compiled = model.predictor.runtime.compiled_shapes
    assert generate(model, sample=True, max_length=9, batch_size=3) == [[ids[:9]] for (ids,) in first]
    assert generate(model, SOURCES[:2], sample=True, max_length=30, top_k=0, temperature=9.0) != first[:2]
    assert_greedy(model, SOURCES, generate(model, sample=True, max_length=11, temperature=1e-30), 11)
    model.take_weights(small_checkpoint(seed=1))
    assert_greedy(model, SOURCES, generate(model, sample=True, max_length=11, top_p=1e-9), 11)
    assert model.predictor.runtime.compiled_shapes == compiled


def test_a_batch_that_runs_out_of_memory_is_made_smaller_and_one_text_that_does_is_refused(monkeypatch):
    from t5_finetune.decoding.batch import RunningBatch
    from t5_finetune.engines.base import OutOfMemory

    model, advance, most_rows = placed(small_checkpoint()), RunningBatch.advance, 2

    def advance_if_it_fits(batch, *arguments):
        if batch.shape.rows > most_rows:
            raise OutOfMemory()
        return advance(batch, *arguments)

    monkeypatch.setattr(RunningBatch, "advance", advance_if_it_fits)
    assert_greedy(model, SOURCES[:4], generate(model, SOURCES[:4], max_length=9), 9)
    most_rows = 0
    with pytest.raises(OutOfMemory, match="Generating for one text"):
        generate(model, max_length=9)


def test_bfloat16_mostly_keeps_the_outputs():
    model, sources = placed(small_checkpoint(), precision="bfloat16"), uneven_sources(16)
    outputs = [own[0] for own in generate(model, sources, max_length=6)]
    scores = log_probabilities(placed(small_checkpoint()), sources, outputs, 6)
    shortfalls = [
        table[position].max() - table[position, token]
        for ids, table in zip(outputs, scores, strict=True)
        for position, token in enumerate(ids)
    ]
    assert model.predictor.runtime.model.dtype == "bfloat16" and len(shortfalls) > 50 and max(shortfalls) < 0.1
    assert placed(small_checkpoint(), precision="auto").predictor.runtime.model.dtype == "float32"


def test_one_long_text_does_not_pad_the_others():
    from t5_finetune.decoding.request import requests_for
    from t5_finetune.decoding.shapes import SOURCE_PAGE
    from t5_finetune.decoding.sizing import Sizing

    sources = [[2] * 4096] + [[2] * 20] * 63
    requests = [requests_for(source, ANY_TOKEN, Decoding(), 0, 0)[0] for source in sources]
    shape = Sizing(placed(small_checkpoint()).predictor.runtime, 1, None).ideal(requests, 4)
    assert shape.rows == 64 and 4096 < shape.source_pages * SOURCE_PAGE <= 2 * 4096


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
