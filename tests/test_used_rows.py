"""Training only the embedding's used rows gives what training all of it gives."""

import numpy as np
import pytest
from support import random_examples, small_checkpoint

from t5_finetune.engines import start_engine
from t5_finetune.feed.examples import lengths_of
from t5_finetune.feed.planner import Workload
from t5_finetune.feed.updates import Update
from t5_finetune.settings.training import Building
from t5_finetune.training.builder import place

pytestmark = pytest.mark.both_backends

CHECKPOINT = small_checkpoint(vocab_size=200)
EXAMPLES = [(source * 7, target * 7) for source, target in random_examples(12, vocab_size=20)]
IS_USED = np.isin(np.arange(200), np.concatenate([side for example in EXAMPLES for side in example]))


def model_of(is_used, checkpoint=CHECKPOINT, state=None, **values):
    recipe = {"precision": "float32", "gpus": "none", "learning_rate": 1e-2, "weight_decay": 0.1, "warmup_steps": 2}
    settings = Building.parse(recipe | values)
    return place(checkpoint, start_engine(settings), settings, state, is_used)


def train(model, steps=range(3)):
    trainer = model.make_trainer()
    trainer.plan(Workload(lengths_of(EXAMPLES), 4, 3))
    results = trainer.run([Update(EXAMPLES[4 * step : 4 * step + 4]) for step in steps], steps.start, 3)
    return [result.metrics.totals.loss for result in results]


@pytest.fixture(scope="module")
def whole():
    model = model_of(None)
    return train(model), model.checkpoint().tensors


def assert_same_weights(model, expected):
    for name, tensor in model.checkpoint().tensors.items():
        np.testing.assert_allclose(tensor, expected[name], atol=2e-5, rtol=0, err_msg=name)


@pytest.mark.parametrize(
    "settings", [{}, pytest.param({"cpu_replicas": 2, "shard": True}, marks=pytest.mark.slow)], ids=str
)
def test_losses_and_weights_are_the_same_and_unused_rows_decay(whole, settings):
    model = model_of(IS_USED, **settings)
    assert model.optimizer.state["embedding.mean"].shape == (24, 16)
    assert train(model) == pytest.approx(whole[0], rel=1e-5)
    assert_same_weights(model, whole[1])
    assert whole[1]["embedding"][199] / CHECKPOINT.tensors["embedding"][199] == pytest.approx(0.9975, abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(("before", "after"), [(None, IS_USED), (IS_USED, None)], ids=["to rows", "to all"])
def test_saved_state_fits_either_way_of_training(whole, before, after):
    first = model_of(before)
    train(first, range(2))
    resumed = model_of(after, first.checkpoint(), first.optimizer_state())
    assert train(resumed, range(2, 3)) == pytest.approx(whole[0][2:], rel=1e-5)
    assert_same_weights(resumed, whole[1])


@pytest.mark.slow
def test_adam_mini_is_the_same_too():
    rows, every = (model_of(is_used, optimizer="adam-mini") for is_used in (IS_USED, None))
    assert train(rows) == pytest.approx(train(every), rel=1e-5)
    assert_same_weights(rows, every.checkpoint().tensors)


def test_all_rows_are_trained_where_unused_ones_would_move_or_count():
    tied = small_checkpoint(vocab_size=200, tied=True)
    for model in (model_of(IS_USED, tied), model_of(IS_USED, optimizer="adafactor")):
        assert model.optimizer.parameters["embedding"].shape == (200, 16)
