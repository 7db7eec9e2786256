"""What is compiled, how often, and when."""

import os
import re
from dataclasses import replace

import numpy as np
import pytest
from support import DEMO, placed, random_examples, small_checkpoint

from t5_finetune import load_pairs
from t5_finetune.feed.examples import lengths_of
from t5_finetune.feed.layout import empty_batch
from t5_finetune.feed.planner import Workload
from t5_finetune.feed.updates import Update
from t5_finetune.settings.decoding import Decoding

pytestmark = pytest.mark.both_backends
EXAMPLES = random_examples(16)


def planned(model):
    trainer = model.make_trainer()
    trainer.plan(Workload(lengths_of(EXAMPLES), 8, 2))
    return trainer


def text_of_a_pass(model):
    trainer = planned(model)
    return trainer.stepper.compiled_text(empty_batch(trainer.planner.shapes[0], model.config))


def test_validation_needs_no_shape_that_its_warm_ups_have_not_compiled(pieces, monkeypatch):
    from keras import tree

    from t5_finetune.engines import start_engine
    from t5_finetune.runs.validation import Task, Validation
    from t5_finetune.settings.training import Devices
    from t5_finetune.text.reading.pairs import Record

    engine, shapes = type(start_engine(Devices())), set()
    make = engine.program

    def recording(self, function, weights):
        def program(inputs, *held, run=make(self, function, weights)):  # noqa: B008
            shapes.add(tuple(np.shape(leaf) for leaf in tree.flatten(inputs)))
            return run(inputs, *held)

        return program

    monkeypatch.setattr(engine, "program", recording)
    model = placed(replace(small_checkpoint(pieces), decoding=Decoding(max_length=4)))
    pairs, tasks = load_pairs(DEMO / "valid.tsv"), []
    for name, part in (("long", pairs), ("short", [(title, title) for _, title in pairs[:3]])):
        examples = [tuple(np.array(pieces.encode(text)) for text in pair) for pair in part]
        tasks.append(Task(name, examples, [Record(source, [target], None) for source, target in part], "rougeL"))
    validation = Validation(tasks)
    assert not validation.warm_ups(model, 4, spare_bytes=1000)
    for warm_up in validation.warm_ups(model, 4, spare_bytes=2**40):
        warm_up()
    compiled = set(shapes)
    figures = validation.assess(model, 4).figures["tasks"]
    assert shapes == compiled and len(compiled) == 5  # loss, prepare, encode, insert and advance
    assert figures["short"]["loss"] == pytest.approx(model.predictor.loss(tasks[1].examples, 1)["loss"], rel=1e-5)


def test_a_large_task_of_short_texts_gets_a_loss_program_of_its_own():
    losses = placed(small_checkpoint(hidden_dim=256, ffn_dim=1024)).predictor.losses
    long, short = [(np.ones(500), np.ones(9))], [(np.ones(20), np.ones(2))]
    few, many = (losses.plan([long * 9999, short * count], 32) for count in (40, 9999))
    assert few[1].planner.shapes[0].source_length > 500 > 32 > many[1].planner.shapes[0].source_length


@pytest.mark.slow
def test_a_layer_adds_few_kernels_that_differ_from_those_of_the_others():
    if os.environ["KERAS_BACKEND"] == "jax":
        pytest.skip("the CPU compiler of JAX 0.10 drops barriers before it fuses")

    def distinct_kernels(layers):
        text = text_of_a_pass(placed(small_checkpoint(encoder_layers=layers, decoder_layers=layers), train=True))
        bodies = re.findall(r"^%fused_comp.*?\n(.*?)^}", text, re.MULTILINE | re.DOTALL)
        return len({re.sub(r"%[\w.-]+|, metadata=.*", "", body) for body in bodies})

    three, five = distinct_kernels(3), distinct_kernels(5)
    assert three > 30 and five - three <= 2 * 4  # each pair of layers makes three sets of seeds


@pytest.mark.slow
def test_jax_all_reduces_within_a_lone_pass_and_after_several():
    models = [placed(small_checkpoint(), train=True, cpu_replicas=2, accumulate=passes) for passes in (1, 2)]
    if models[0].engine.name != "JAX":
        pytest.skip("TensorFlow's all-reduce lies outside XLA")
    assert [" all-reduce(" in text_of_a_pass(model) for model in models] == [True, False]


def test_a_checkpoint_keeps_its_values_while_training_goes_on():
    model = placed(small_checkpoint(), train=True, weight_decay=0.1)
    results = planned(model).run([Update(EXAMPLES[:8])] * 3, 0, 3, pause_after=lambda step, update: True)
    next(results)
    kept = model.checkpoint().tensors | model.optimizer_state()
    copies = {name: value.copy() for name, value in kept.items()}
    list(results)
    now = model.checkpoint().tensors | model.optimizer_state()
    assert all(np.array_equal(kept[name], copies[name]) for name in kept)
    assert [name for name in kept if np.array_equal(kept[name], now[name])] == ["learning_rate"]
