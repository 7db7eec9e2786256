"""The update is the same however it is laid out, divided or accumulated."""

import os
import re
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
from support import placed, random_examples, small_checkpoint

from t5_finetune import UserError
from t5_finetune.engines.base import OutOfMemory
from t5_finetune.feed.examples import lengths_of, padded
from t5_finetune.feed.layout import Microbatch, Shape, empty_batch, lay_out
from t5_finetune.feed.planner import Planner, Workload
from t5_finetune.feed.updates import Update
from t5_finetune.model.config import ModelConfig
from t5_finetune.model.parameters import parameters_of
from t5_finetune.settings.training import Recipe

pytestmark = pytest.mark.both_backends

CHECKPOINT = small_checkpoint(cross_position_bias=True, decoder_layers=2)
EXAMPLES = random_examples(16)
# Unequal token counts, then an uneven batch, then one that leaves replicas empty.
BATCHES = [EXAMPLES[:8], EXAMPLES[8:15], EXAMPLES[15:]]
RECIPE = {"learning_rate": 1e-3, "clip_norm": 0.5, "weight_decay": 0.1, "warmup_steps": 2, "schedule": "linear"}


def updates(trainer, batches=BATCHES, sample=EXAMPLES):
    """A row for each update: summed loss, tokens, correct, gradient norm, rate. And the tokens on each replica."""
    trainer.plan(Workload(lengths_of(sample), 8, len(batches)))
    results = list(trainer.run(map(Update, batches), 0, len(batches)))
    return np.array([[*r.metrics.totals, *r.metrics[1:]] for r in results]), [r.tokens for r in results]


def train(batches=BATCHES, checkpoint=CHECKPOINT, sample=EXAMPLES, **settings):
    model = placed(checkpoint, train=True, **(RECIPE | settings))
    return model, *updates(model.make_trainer(), batches, sample)


@pytest.fixture(scope="module")
def plain():
    model, metrics, _ = train()
    assert (metrics[:, 3] > RECIPE["clip_norm"]).all()  # clipping is active
    return model.checkpoint().tensors, metrics


def assert_same(model, metrics, expected):
    np.testing.assert_allclose(metrics, expected[1], rtol=1e-5)
    for name, tensor in model.checkpoint().tensors.items():
        assert not np.array_equal(tensor, CHECKPOINT.tensors[name])
        np.testing.assert_allclose(tensor, expected[0][name], atol=1e-5, rtol=0, err_msg=name)


@pytest.mark.parametrize(
    "settings",
    [
        {"cpu_replicas": 2},
        {"accumulate": 3},
        {"cpu_replicas": 3, "accumulate": 2},
        {"remat": True},
        {"cpu_replicas": 2, "shard": True},
        {"cpu_replicas": 2, "offload": True, "shard": True, "remat": True, "accumulate": 2},
    ],
    ids=str,
)
def test_the_division_of_work_changes_nothing_even_with_dropout(plain, settings):
    model, metrics, tokens = train(**settings)
    assert_same(model, metrics, plain)
    assert tokens[-1].count(0) == settings.get("cpu_replicas", 1) - 1
    if settings.get("shard"):
        # Of 16 bytes a parameter, 8 are AdamW's; JAX divides the other 8 as well.
        own = (0 if settings.get("offload") else 4) + (4 if model.engine.name == "JAX" else 8)
        assert model.make_trainer().stepper.held_bytes() / CHECKPOINT.parameters == pytest.approx(own, abs=0.5)
    assert max(tokens[0]) < 1.5 * min(tokens[0])


def test_updates_larger_and_longer_than_planned_change_nothing(plain):
    model, metrics, _ = train(sample=[(np.ones(3), np.ones(2))])
    assert_same(model, metrics, plain)


def test_sources_that_share_a_row_train_as_they_do_alone(monkeypatch):
    examples = [*random_examples(7, seed=1), (np.arange(2, 49), np.ones(2, int))]
    assert Planner(lengths_of(examples), 8, 1).shapes[0].packed_rows < 8
    model, metrics, _ = train([examples], sample=examples)
    monkeypatch.setattr("t5_finetune.feed.planner.pack", lambda sizes, length: length * np.arange(len(sizes)))
    alone, expected, _ = train([examples], sample=examples)
    assert_same(model, metrics, (alone.checkpoint().tensors, expected))


def test_tensorflow_compiles_one_program_for_all_batches_with_no_product_made_twice():
    model = placed(CHECKPOINT, train=True)
    if model.engine.name != "TensorFlow":
        pytest.skip("JAX shares a layer's trace by itself")
    stepper, planner = model.make_trainer().stepper, Planner(lengths_of(EXAMPLES), 2, 1)
    first, second = (
        stepper.gradient_program.experimental_get_compiler_ir(
            *stepper.gradient_arguments(planner.batches([EXAMPLES[number]], CHECKPOINT.config)[0][0])
        )("hlo")
        for number in (0, 1)
    )
    assert first.partition("ENTRY")[2].count("\n") > 100
    assert re.sub(r"\.\d+", "", first) == re.sub(r"\.\d+", "", second)
    # Each product has two more for its gradients: 9 in an encoder layer, 15 in a decoder layer, and the logits.
    assert first.count(" dot(") == 3 * (9 + 2 * 15 + 1) + 2 * 3  # and each position bias has one more


def test_the_loss_in_chunks_changes_nothing(plain, monkeypatch):
    monkeypatch.setattr("t5_finetune.model.objective.CHUNK_LOGITS", 50 * 7)
    model, metrics, _ = train()
    assert_same(model, metrics, plain)
    chunked = model.predictor.loss(EXAMPLES, 8)
    monkeypatch.undo()
    assert chunked == pytest.approx(placed(model.checkpoint()).predictor.loss(EXAMPLES, 8), rel=1e-5)


def padded_loss(model, examples):
    """The plain way: padded rows, whole logits, and the framework's own gradients."""
    from keras import ops

    sources, labels = (padded([example[side] for example in examples]) for side in (0, 1))
    logits = model((ops.convert_to_tensor(sources), ops.convert_to_tensor(np.pad(labels, ((0, 0), (1, 0)))[:, :-1])))
    return ops.sum(ops.sparse_categorical_crossentropy(labels, logits, from_logits=True) * (labels != 0).astype("f"))


def test_the_fast_layout_equals_the_padded_one_in_loss_and_gradients():
    import keras

    model, metrics, _ = train(BATCHES[:1], dropout=0.0, clip_norm=0)
    reference = placed(CHECKPOINT)
    if keras.backend.backend() == "jax":
        import jax

        def of_values(values):
            with keras.StatelessScope(list(zip(reference.weights, values, strict=True))):
                return padded_loss(reference, BATCHES[0])

        loss, gradients = jax.jit(jax.value_and_grad(of_values))([weight.value for weight in reference.weights])
    else:
        import tensorflow as tf

        with tf.GradientTape() as tape:
            loss = padded_loss(reference, BATCHES[0])
        gradients = map(tf.convert_to_tensor, tape.gradient(loss, reference.weights))
    tokens = sum(len(target) for _, target in BATCHES[0])
    assert metrics[0, :2] == pytest.approx([float(loss), tokens], rel=1e-5)
    for weight, gradient in zip(reference.weights, gradients, strict=True):
        # After one update, Adam's first moment is a tenth of the gradient.
        ours = 10 * model.optimizer.state[f"{weight.name}.mean"].numpy()
        np.testing.assert_allclose(ours, np.asarray(gradient) / tokens, atol=1e-5, rtol=0, err_msg=weight.name)


def test_bfloat16_on_two_replicas_follows_float32_with_float32_weights(plain):
    model, metrics, _ = train(cpu_replicas=2, precision="bfloat16")
    assert model.dtype_policy.name == "mixed_bfloat16"
    assert {variable.dtype for variable in model.weights} == {"float32"}
    np.testing.assert_allclose(metrics, plain[1], rtol=0.03, atol=1e-6)
    assert not np.allclose(metrics, plain[1], rtol=1e-5)
    for variable in model.weights:
        value = variable.value
        copies = value.values if hasattr(value, "values") else [shard.data for shard in value.addressable_shards]
        assert len(copies) == 2 and np.array_equal(np.asarray(copies[0]), np.asarray(copies[1]))


def test_float8_is_close_to_float32_the_same_on_two_replicas_and_says_that_it_is_emulated(plain, capsys, monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", "--xla_cpu_enable_fast_math=false")
    one, two = (train(precision="float8", cpu_replicas=replicas)[1] for replicas in (1, 2))
    assert os.environ["XLA_FLAGS"] == "--xla_cpu_enable_fast_math=false --xla_gpu_enable_triton_gemm=false"
    assert "no float8 kernel" in capsys.readouterr().err
    np.testing.assert_allclose(one[:, [0, 3]], plain[1][:, [0, 3]], rtol=0.1)
    # It rounds: the first gradient is further from float32's than bfloat16 alone puts it.
    errors = [abs(metrics[0, 3] / plain[1][0, 3] - 1) for metrics in (one, train(BATCHES[:1], precision="bfloat16")[1])]
    assert errors[0] > 2 * errors[1]
    # On equal weights the scales agree exactly. Once updates have rounded differently, float8 magnifies that.
    assert two[0, 0] == pytest.approx(one[0, 0], rel=1e-5)
    np.testing.assert_allclose(two[:, 0], one[:, 0], rtol=0.02)


def test_a_row_does_not_depend_on_its_neighbours_or_on_padding():
    model = placed(CHECKPOINT, cpu_replicas=2)
    together = model.logits(*(padded([example[side] for example in EXAMPLES[:5]], length=30) for side in (0, 1)))
    source, target = EXAMPLES[2]
    np.testing.assert_allclose(model.logits([source], [target])[0], together[2, : len(target)], atol=1e-5)


def test_an_update_that_is_not_finite_changes_nothing_and_a_series_of_them_stops_the_run(capsys):
    checkpoint = small_checkpoint(cross_position_bias=True)
    checkpoint.tensors["embedding"][49] = np.inf
    good, bad = random_examples(8, vocab_size=49), [(np.array([49, 1]), np.array([5, 1]))]
    model = placed(checkpoint, train=True)
    model.fit(good, batch_size=8, verbose=0)
    before = [variable.numpy() for variable in [*model.weights, *model.optimizer.variables]]
    with pytest.raises(UserError, match="not finite in updates 2 to 11"):
        model.fit(bad * 12, batch_size=1, verbose=0)
    for old, variable in zip(before, [*model.weights, *model.optimizer.variables], strict=True):
        np.testing.assert_array_equal(variable.numpy(), old)
    assert "Update 2 was skipped" in capsys.readouterr().err


def test_remat_runs_both_passes_of_both_stacks_as_loops():
    deep = small_checkpoint(encoder_layers=3, decoder_layers=3)
    batch = empty_batch(Shape(2, 8, 8, 16, 16, 2), deep.config)
    plain, recomputed = (
        placed(deep, train=True, remat=remat).make_trainer().stepper.compiled_text(batch) for remat in (False, True)
    )
    assert plain.count(" while(") < recomputed.count(" while(") >= 4


def test_small_buckets_change_nothing(plain, monkeypatch):
    if os.environ["KERAS_BACKEND"] != "tensorflow":
        pytest.skip("XLA makes JAX's buckets")
    monkeypatch.setattr("t5_finetune.engines.tensorflow_sums.BUCKET_VALUES", 768)
    model = placed(CHECKPOINT, train=True, cpu_replicas=2, **RECIPE)
    trainer = model.make_trainer()
    shapes = trainer.stepper._sums.shapes
    assert (50, 16) in shapes and (768,) in shapes
    # Nor does a check of memory, which swaps the sums' buffers.
    trainer.stepper.check_memory([empty_batch(Planner(lengths_of(EXAMPLES), 8, 2).shapes[0], CHECKPOINT.config)])
    assert_same(model, updates(trainer)[0], plain)


def test_a_pass_that_proves_too_large_is_divided_further(plain, monkeypatch, capsys):
    model = placed(CHECKPOINT, train=True, **RECIPE)
    trainer, tried = model.make_trainer(), []
    trainer._needs.capacities[0] = trainer._needs.held_bytes()[0] + 10**7

    def small_device(batches):
        tried.append(len(batches[0].source.grid.lengths))
        if tried[-1] > 2:
            raise OutOfMemory(needed=4_500_000 * tried[-1])

    monkeypatch.setattr(model.engine, "on_gpu", True)
    monkeypatch.setattr(trainer.stepper, "check_memory", small_device)
    assert_same(model, updates(trainer)[0], plain)
    # What the failure reported rules out the sizes between.
    assert tried[0] == 8 and len(tried) == 2 and "accumulated over" in capsys.readouterr().err
    trainer._needs = replace(trainer._needs, settings=model.settings.model_copy(update={"accumulate": 1}))
    with pytest.raises(OutOfMemory, match=r"With --accumulate 1, a pass takes about 0.04 GB.* give --accumulate \d"):
        trainer.plan(Workload(lengths_of(EXAMPLES), 8))


def test_jax_launches_nothing_that_does_not_fit(plain, monkeypatch):
    if os.environ["KERAS_BACKEND"] != "jax":
        pytest.skip("TensorFlow's turn is on the stand-in GPU")
    from t5_finetune.engines.jax_replicas import MARGIN_BYTES, working_bytes

    model = placed(CHECKPOINT, train=True, **RECIPE)
    trainer = model.make_trainer()
    whole = empty_batch(Planner(lengths_of(EXAMPLES), 8, 1).shapes[0], CHECKPOINT.config)
    free = MARGIN_BYTES + working_bytes(trainer.stepper.compiled_pass(whole)) - 1
    monkeypatch.setattr(model.engine, "on_gpu", True)
    monkeypatch.setattr(model.engine.replicas, "free_bytes", lambda: [free])
    assert_same(model, updates(trainer)[0], plain)
    assert trainer.planner.accumulate > 1
    assert "operand_precision={highest,highest}" in trainer.stepper.compiled_text(whole)
    free = MARGIN_BYTES
    with pytest.raises(OutOfMemory, match="one example of 24 and 8 tokens"):
        trainer.plan(Workload(lengths_of(EXAMPLES), 2))


def test_optimizer_state_that_is_resumed_goes_straight_to_its_place():
    from t5_finetune.training.builder import place

    model = placed(CHECKPOINT, train=True, offload=True)
    saved = {name: np.full(v.shape, 3, v.dtype) for name, v in model.optimizer.state.items()}
    resumed = place(CHECKPOINT, model.engine, model.settings, saved)
    assert all((variable.numpy() == 3).all() for variable in resumed.optimizer.state.values())
    assert resumed.optimizer.state["embedding.mean"].value.device == model.optimizer.state["output.mean"].value.device


def test_on_the_cpu_a_pass_leaves_room_for_saving(monkeypatch):
    """In one pass, a run of T5-PEGASUS base at batch 32 takes 9 GB beyond its variables, and more in float32."""
    from t5_finetune.training.plan import plan_passes

    config = ModelConfig.of_size("base", 50_000)
    needs = replace(placed(CHECKPOINT, train=True)._needs, config=config, parameters=parameters_of(config))
    lengths = np.random.default_rng(0).normal([141, 15], [55, 4], (999, 2)).clip(3, [256, 32]).astype(int)
    for available, passes in ((40e9, 1), (20e9, 2), (12e9, 3)):
        monkeypatch.setattr("psutil.virtual_memory", partial(SimpleNamespace, available=available))
        assert plan_passes(Workload(lengths, 32, 1), needs, Mock()).accumulate == passes


def test_a_first_loss_far_above_guessing_is_reported(capsys):
    checkpoint = small_checkpoint(cross_position_bias=True)
    checkpoint.tensors["output"] *= 30
    placed(checkpoint, train=True, cpu_replicas=2).fit(EXAMPLES[:8], verbose=0)
    messages = capsys.readouterr().err
    assert "far above the 3.9 of guessing" in messages and messages.count("%") == 2


def test_dropout_has_its_rate_and_independent_masks():
    from keras import ops

    from t5_finetune.model.dropout import token_dropout

    def mask(chosen=0, site=0, seed=0, step=0):
        same_examples = [(np.ones(512, int), np.ones(1, int))] * 2
        microbatch, shape = Microbatch([chosen], np.zeros(1, int)), Shape(1, 512, 1, 512, 1, 1)
        seeds = lay_out(same_examples, microbatch, shape, CHECKPOINT.config, seed, step).source.dropout_seeds
        return np.asarray(token_dropout(ops.ones((512, 512)), ops.convert_to_tensor(seeds), site, 0.1))

    first = mask()
    assert np.unique(first) == pytest.approx([0, 1 / 0.9]) and (first == 0).mean() == pytest.approx(0.1, abs=0.002)
    for axis in (0, 1):
        assert (first == 0).mean(axis=axis).std() == pytest.approx((0.09 / 512) ** 0.5, rel=0.15)
    others = [mask(chosen=1), mask(site=1), mask(seed=1), mask(step=1), np.roll(first, 1, 0), np.roll(first, 1, 1)]
    assert max(abs(np.corrcoef(first.ravel(), other.ravel())[0, 1]) for other in others) < 0.008


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        ("constant", [0.5, 1, 1, 1, 1, 1]),
        ("linear", [0.5, 1, 1, 0.75, 0.5, 0.25]),
        ("cosine", [0.5, 1, 1, 0.8536, 0.5, 0.1464]),
        ("rsqrt", [0.5, 1, 0.8165, 0.7071, 0.6325, 0.5774]),
    ],
)
def test_schedules(schedule, expected):
    from t5_finetune.training.optimizers import schedule_factor

    recipe = Recipe(schedule=schedule, warmup_steps=2)
    assert [schedule_factor(recipe, step, 6) for step in range(1, 7)] == pytest.approx(expected, abs=1e-4)


def test_attention_dropout_drops_a_key_for_a_whole_head():
    from keras import ops

    from t5_finetune.model.t5 import T5

    seeds = ops.convert_to_tensor(np.random.default_rng(0).integers(2**32, size=4000, dtype=np.uint32))
    dropped = np.asarray(T5(CHECKPOINT.config, dropout=0.1)._dropped_values(ops.ones((4000, 24)), seeds, 4))
    heads = dropped.reshape(4000, 3, 8)
    assert (heads == heads[..., :1]).all() and (heads == 0).mean() == pytest.approx(0.1, abs=0.01)
    assert abs(np.corrcoef(heads[:, 0, 0], heads[:, 1, 0])[0, 1]) < 0.05


@pytest.mark.slow
def test_sums_are_bfloat16_for_one_pass_and_float32_for_several(plain, monkeypatch):
    replicas = 2 if os.environ["KERAS_BACKEND"] == "jax" else 1  # TensorFlow cannot all-reduce bfloat16 on GPUs
    model = placed(CHECKPOINT, train=True, cpu_replicas=replicas, precision="bfloat16", **RECIPE)
    trainer = model.make_trainer()
    assert trainer.stepper.held_bytes() / CHECKPOINT.parameters == pytest.approx(14, abs=0.2)
    monkeypatch.setattr(model.engine, "free_bytes", lambda: [1, 1])
    np.testing.assert_allclose(updates(trainer)[0], plain[1], rtol=0.03, atol=1e-6)
    assert trainer.planner.accumulate > 1
    assert trainer.stepper.held_bytes() / CHECKPOINT.parameters == pytest.approx(16, abs=0.2)
