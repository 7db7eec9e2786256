import itertools

import numpy as np
import pytest
from support import placed, small_checkpoint
from test_decoding import ANY_TOKEN, assert_greedy, generate, scheduled

pytestmark = pytest.mark.both_backends


def fed(source, output, width):
    from keras import ops

    from t5_finetune.decoding.guessing import Guessing, tokens_to_feed

    arrays = [[*source, -1, -1]], np.arange(width), [[*output, *[0] * 8]], [len(output) - 1]
    source_ids, offsets, sequences, position = (ops.convert_to_tensor(np.int32(array)) for array in arrays)
    return np.asarray(tokens_to_feed(Guessing(source_ids, offsets), sequences, position))[0].tolist()


def test_guesses_follow_the_longest_match_in_the_source_or_the_output():
    assert fed([7, 8, 9, 4, 5, 1], [0, 3, 7, 8], 3) == [8, 9, 4]
    assert fed([2, 8, 3, 7, 8, 9, 4, 1], [0, 7, 8], 3) == [8, 9, 4]
    assert fed([2, 3, 1], [0, 5, 6, 7, 5], 3) == [5, 6, 7]
    assert fed([2, 3, 1], [0, 2], 5) == [2, 3, 1, 0, 0]


def repeating_sources():
    """Of so few tokens that many guesses are right, and many wrong."""
    random = np.random.default_rng(0)
    return [[*random.integers(2, 6, length).tolist(), 1] for length in (3, 40, 70, 150, 9, 1100)]


@pytest.mark.parametrize(
    "settings",
    [
        {"min_length": 35, "max_length": 45},
        pytest.param(
            {"sample": True, "top_k": 3, "repetition_penalty": 1.3, "no_repeat_ngram": 6, "max_length": 70},
            marks=pytest.mark.slow,
        ),
    ],
)
def test_guessing_gives_the_same_outputs_in_fewer_steps(settings, monkeypatch):
    from t5_finetune.decoding.batch import RunningBatch

    checkpoint = small_checkpoint(vocab_size=6, cross_position_bias=True, max_distance=40)
    checkpoint.tensors["decoder.position_bias"] *= 8
    checkpoint.tensors["output"][1] *= 0.2
    model, sources, advance, widths = placed(checkpoint), repeating_sources(), RunningBatch.advance, []

    def counting(batch, *arguments):
        widths.append(batch.shape.width)
        return advance(batch, *arguments)

    monkeypatch.setattr(RunningBatch, "advance", counting)
    plain, guessed = (scheduled(model, sources, [(2, 32, 8, 256, width)], **settings)[0] for width in (1, 4))
    assert guessed == plain and len({tuple(ids) for (ids,) in plain}) > 2
    assert 0 < widths.count(4) < widths.count(1)


@pytest.mark.slow
def test_a_batch_may_change_its_width_at_any_step(monkeypatch):
    from t5_finetune.decoding.sizing import Sizing

    model, sources, choose = placed(small_checkpoint(vocab_size=6)), repeating_sources()[:5], Sizing.choose

    def in_turns(sizing, current, *arguments):
        return (
            current._replace(width=9 - current.width) if current else choose(sizing, None, *arguments)._replace(width=8)
        )

    monkeypatch.setattr(Sizing, "choose", in_turns)
    assert_greedy(model, sources, generate(model, sources, max_length=60), 60)


def test_outputs_that_copy_get_wide_steps_and_others_none():
    from t5_finetune.decoding.request import requests_for
    from t5_finetune.decoding.shapes import ShapeChooser
    from t5_finetune.decoding.sizing import Sizing
    from t5_finetune.settings.decoding import Decoding

    runtime = placed(small_checkpoint(vocab_size=32000, hidden_dim=256)).predictor.runtime
    source = np.arange(2, 250)
    requests = requests_for(source.tolist(), ANY_TOKEN, Decoding(), 0, 0) * 16

    def width_after(output, beams=1):
        for _ in range(100):
            runtime.hit_rate.learn(source, output)
        return Sizing(runtime, beams, ShapeChooser(0)).ideal(requests, 4).width

    assert width_after(list(range(40, 80))) >= 4
    assert width_after(list(range(40, 80)), beams=4) == 1
    assert width_after(list(range(80, 40, -1))) == 1


def test_a_lone_row_always_has_room_for_its_guesses():
    from t5_finetune.decoding.request import requests_for
    from t5_finetune.decoding.shapes import ShapeChooser, target_page
    from t5_finetune.decoding.sizing import Sizing
    from t5_finetune.settings.decoding import Decoding

    sizing = Sizing(placed(small_checkpoint()).predictor.runtime, 1, ShapeChooser(0))
    (request,) = requests_for([2, 1], ANY_TOKEN, Decoding(max_length=999), 0, 0)
    for position, steps, width in itertools.product(range(300), (4, 8), (1, 2, 4, 8)):
        request.position = position
        shape = sizing.ideal([request], steps)._replace(width=width)
        assert shape.target_pages * target_page(1) >= request.position + shape.steps_of(steps) * width
