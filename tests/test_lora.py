"""LoRA and frozen weights: what trains, what is stored, and PEFT in both directions."""

import json
import shutil

import numpy as np
import pytest
from support import DEMO, needs, placed, random_examples, reference, saved, small_checkpoint
from test_training import BATCHES, EXAMPLES, RECIPE, updates

import t5_finetune
from t5_finetune import UserError, build_model, load_model
from t5_finetune.feed.examples import padded
from t5_finetune.model.parameters import parameters_of
from t5_finetune.model.tuning import parameters_to_train
from t5_finetune.settings.decoding import Decoding
from t5_finetune.settings.loading import Loading
from t5_finetune.settings.training import Building, Recipe
from t5_finetune.weights import huggingface, native
from t5_finetune.weights.adapter import merged, ready_to_train
from t5_finetune.weights.load import load_checkpoint

LORA = {"lora_rank": 2, "lora_dropout": 0.2, "freeze": ["decoder:0"]}
SOURCES, TARGETS = (padded(side) for side in zip(*EXAMPLES[:4], strict=True))


def start():
    return small_checkpoint(cross_position_bias=True, decoder_layers=2)


def changed(model, before):
    return {name for name, value in before.items() if not np.array_equal(model.tensors({name})[name], value)}


@pytest.fixture(scope="module")
def adapted():
    model = placed(start(), train=True, **RECIPE, **LORA)
    return model, updates(model.make_trainer())[0]


@pytest.mark.both_backends
def test_lora_trains_its_adapter_alone_and_merges_to_the_same_function(adapted):
    model, _ = adapted
    checkpoint = model.checkpoint()
    assert not changed(model, start().tensors)
    assert all(tensor.any() for name, tensor in checkpoint.tensors.items() if "lora" in name)
    assert "decoder.1.cross.key" in checkpoint.config.adapter.kernels
    assert not [name for name in checkpoint.config.adapter.kernels if name.startswith("decoder.0")]
    trained = sum(tensor.size for name, tensor in checkpoint.tensors.items() if "lora" in name)
    assert model.make_trainer().stepper.held_bytes() == pytest.approx(4 * start().parameters + 16 * trained, abs=40)
    logits = model.logits(SOURCES, TARGETS)
    np.testing.assert_allclose(placed(merged(checkpoint)).logits(SOURCES, TARGETS), logits, atol=1e-5)


@pytest.mark.slow
@pytest.mark.both_backends
@pytest.mark.parametrize(
    "settings",
    [
        {"cpu_replicas": 2, "accumulate": 2, "remat": True, "shard": True},
        {"offload": True},
    ],
    ids=str,
)
def test_the_division_of_work_does_not_change_lora(adapted, settings):
    model = placed(start(), train=True, **RECIPE, **LORA, **settings)
    np.testing.assert_allclose(updates(model.make_trainer())[0], adapted[1], rtol=1e-5)
    for name, tensor in adapted[0].checkpoint().tensors.items():
        np.testing.assert_allclose(model.tensors({name})[name], tensor, atol=1e-5, rtol=0, err_msg=name)


@pytest.mark.slow
def test_loras_dropout_has_an_effect(adapted):
    without = placed(start(), train=True, **RECIPE, **(LORA | {"lora_dropout": 0.0}))
    assert updates(without.make_trainer())[0][0, 3] != pytest.approx(adapted[1][0, 3], rel=1e-3)


def test_the_backward_pass_stops_where_it_can():
    from t5_finetune.feed.layout import Shape, empty_batch

    model = placed(start(), train=True, freeze=["embedding", "encoder", "decoder:0", "output"])
    if model.engine.name != "TensorFlow":
        pytest.skip("it counts TensorFlow's products")
    program = model.make_trainer().stepper.compiled_text(empty_batch(Shape(2, 8, 8, 16, 16, 2), model.config))
    # Forward: 9 in the frozen encoder layer, 15 in each decoder layer, 3 biases and the logits.
    # Backward: one for the logits, and two for each of the trained layer's, less those for the encoder's output.
    assert program.count(" dot(") <= (9 + 2 * 15 + 3 + 1) + (1 + 2 * 15 - 2)


@pytest.mark.both_backends
@pytest.mark.slow
def test_keras_trainable_works_between_fits_and_in_a_keras_file(tmp_path):
    import keras

    model, before = placed(start(), train=True, dropout=0.0), start().tensors
    model.fit(BATCHES[0], verbose=0)
    kept, before = model.optimizer.state["output.mean"].numpy(), model.checkpoint().tensors
    frozen = {"embedding", "encoder.0.self.key", "decoder.1.ffn.norm"}
    for name in frozen:
        model.named_weights[name].trainable = False
    model.make_trainer()
    assert "embedding.mean" not in model.optimizer.state
    np.testing.assert_array_equal(model.optimizer.state["output.mean"].numpy(), kept)
    model.fit(BATCHES[0], verbose=0)
    assert changed(model, before) == set(before) - frozen and int(model.optimizer.iterations.numpy()) == 2
    model.save(tmp_path / "model.keras")
    opened = keras.saving.load_model(tmp_path / "model.keras")
    assert opened.frozen == frozen and opened.checkpoint().fingerprint == model.checkpoint().fingerprint
    assert load_checkpoint(tmp_path / "model.keras", Loading()).fingerprint == model.checkpoint().fingerprint
    model.trainable = False
    with pytest.raises(UserError, match="nothing to train"):
        model.fit(BATCHES[0])


@pytest.mark.both_backends
def test_frozen_matrices_are_held_in_bfloat16_and_saved_with_every_digit(tmp_path):
    model = placed(start(), train=True, precision="bfloat16", lora_rank=2)
    dtypes = {name: variable.dtype for name, variable in model.named_weights.items()}
    assert {dtypes[name] for name in ("embedding", "output", "encoder.0.ffn.up")} == {"bfloat16"}
    assert {dtypes[name] for name in ("encoder.norm", "encoder.0.ffn.up.lora_a")} == {"float32"}
    model.save(tmp_path / "model.keras")
    stored = load_checkpoint(tmp_path / "model.keras", Loading(), keep_adapter=True).tensors
    assert all(np.array_equal(stored[name], tensor) for name, tensor in start().tensors.items())
    model.named_weights["output"].assign(np.ones((50, 16), "bfloat16"))
    assert changed(model, start().tensors) == {"output"}


def test_what_the_flags_freeze():
    config = small_checkpoint(encoder_layers=3).config

    def frozen(*parts, config=config):
        parameters = parameters_to_train(Recipe.parse({"freeze": list(parts)}), config)
        return {name for name, parameter in parameters.items() if not parameter.trainable}

    assert frozen("embedding", "output") == {"embedding", "output"}
    assert {name.split(".")[1] for name in frozen("encoder:0-1")} == {"0", "1", "position_bias"}
    assert {name.split(".")[1] for name in frozen("encoder:2")} == {"2"}
    assert frozen("encoder") == {name for name in parameters_of(config) if name.startswith("encoder.")}
    for parts, message in [
        (["encoder:1-3"], "layers are 0 to 2"),
        (["layers"], "encoder:0-5"),
        (["embedding", "encoder", "decoder", "output"], "nothing to train"),
    ]:
        with pytest.raises(UserError, match=message):
            frozen(*parts)
    with pytest.raises(UserError, match="is its embedding"):
        frozen("output", config=config.changed(tied=True))


def test_defaults_idle_flags_and_other_libraries_names():
    assert (Recipe.parse({"lora_rank": "8"}).learning_rate, Recipe.parse({"lora_rank": 0}).learning_rate) == (
        1e-3,
        3e-4,
    )
    with_lora = ready_to_train(start(), Recipe.parse({"lora_rank": 8, "lora_on": ["query", "ffn"]}))
    adapter = with_lora.config.adapter
    assert adapter.alpha == 16 and {name.split(".")[-1] for name in adapter.kernels} == {"query", "gate", "up", "down"}
    assert ready_to_train(with_lora, Recipe()).config.adapter == adapter
    assert ready_to_train(with_lora, Recipe(lora_rank=0)).config.adapter is None
    with pytest.raises(UserError, match="--lora-alpha has no effect"):
        ready_to_train(start(), Recipe(lora_alpha=4))
    for kind, theirs, ours in [
        (Decoding, "num_beams", "--beams"),
        (Decoding, "max_new_tokens", "--max-length"),
        (Building, "lora_r", "--lora-rank"),
    ]:
        with pytest.raises(UserError, match=f"Did you mean {ours}"):
            kind.parse({theirs: 4})


def test_a_warmup_as_a_share_of_the_run():
    from t5_finetune.training.optimizers import schedule_factor

    assert [schedule_factor(Recipe(warmup_ratio=0.25), step, 10) for step in (1, 2, 3, 4)] == [1 / 3, 2 / 3, 1, 1]
    with pytest.raises(UserError, match="needs the run's length"):
        schedule_factor(Recipe(warmup_ratio=0.25), 1, None)


@pytest.mark.slow
@pytest.mark.parametrize("tied", [False, True])
def test_a_run_stores_only_what_it_trains_resumes_exactly_and_teaches_new_tokens(tmp_path, pieces, tied):
    checkpoint = small_checkpoint(pieces, tied=tied)
    pairs = [(source[:30], f"☃{target[:9]}") for source, target in t5_finetune.load_pairs(DEMO / "train.tsv")[:12]]
    job = {"model": saved(checkpoint, tmp_path / "base"), "train": pairs, "valid": pairs[:2], "batch_size": 4}
    job |= {"precision": "bfloat16", "log_every": 1} | ({"freeze": "embedding"} if tied else {"lora_rank": 1})
    unbroken = t5_finetune.finetune(**job, max_steps=3, output=tmp_path / "unbroken", test=pairs[:2])
    t5_finetune.finetune(**job, max_steps=1, output=tmp_path / "run")
    shutil.rmtree(tmp_path / "base")
    run = t5_finetune.finetune(**job, max_steps=3, output=tmp_path / "run")
    losses = [[line["loss"] for line in one.metrics if "loss" in line] for one in (run, unbroken)]
    assert losses[0] == losses[1] and len(losses[0]) == 3

    trained = native.read_tensors(run.last / native.WEIGHTS)
    assert "embedding" not in trained and not (run.last / native.FROZEN).exists()
    assert (run.best / native.FROZEN).samefile(run.folder / native.FROZEN)
    assert trained["embedding.new_rows"].any() and (tied or trained["output.new_rows"].any())
    moved = shutil.copytree(run.best, tmp_path / "elsewhere/best")
    opened = load_checkpoint(moved, Loading())
    assert opened.config.adapter is None and opened.tokenizer.decode(opened.tokenizer.encode("☃")) == "☃"
    np.testing.assert_array_equal(opened.tensors["embedding"][: pieces.vocab_size], checkpoint.tensors["embedding"])
    with pytest.raises(UserError, match="only the weights that were trained"):
        load_model(shutil.copytree(run.last, tmp_path / "elsewhere/last"))


@pytest.fixture(scope="module")
def peft(tmp_path_factory, pieces):
    """Our adapters as PEFT runs them, and PEFT's own, with its 20 updates."""
    folder, base = tmp_path_factory.mktemp("peft"), small_checkpoint(pieces, decoder_layers=2)
    (folder / "base").mkdir()
    huggingface.write(base, folder / "base")
    sources, targets = (padded(side).reshape(20, 4, -1) for side in zip(*random_examples(80), strict=True))
    np.savez(folder / "batches.npz", sources=sources, targets=targets, decoder=TARGETS)
    grown = t5_finetune.adapt_tokenizer(t5_finetune.load_tokenizer(folder / "base"), [("a", "☃")])
    ours = {}
    for name, checkpoint in {
        "ours-plain": load_checkpoint(folder / "base", Loading()),
        "ours-new-token": load_checkpoint(folder / "base", Loading(), tokenizer=grown),
        "ours-unknown-base": base,
    }.items():
        checkpoint = ready_to_train(checkpoint, Recipe.parse({"lora_rank": 3, "freeze": "decoder:1"}))
        for tensor in checkpoint.tensors.values():
            tensor += 0 if tensor.any() else np.random.default_rng(0).normal(0, 0.2, tensor.shape).astype("f")
        t5_finetune.export(model=saved(checkpoint, folder / f"stored-{name}"), format="peft", output=folder / name)
        ours[name] = checkpoint
    reference("peft_lora.py", folder)
    return folder, np.load(folder / "peft.npz"), sources, targets, ours


@needs("peft")
@pytest.mark.slow
def test_logits_agree_with_peft_in_both_directions(peft):
    folder, theirs, sources, _, ours = peft
    beside = shutil.copytree(folder / "start", shutil.copytree(folder / "base", folder / "beside"), dirs_exist_ok=True)
    for path, name in ((folder / "start", "start"), (folder / "rslora", "rslora"), (beside, "start")):
        np.testing.assert_allclose(load_model(path).logits(sources[0], TARGETS), theirs[name], atol=1e-4)
    for name, checkpoint in ours.items():
        np.testing.assert_allclose(placed(checkpoint).logits(sources[0], TARGETS), theirs[name], atol=1e-4)
        exported, stored = (load_checkpoint(folder / path, Loading()) for path in (name, f"stored-{name}"))
        assert exported.fingerprint == stored.fingerprint
        assert (folder / name / "model.safetensors").exists() == (name != "ours-plain")


@needs("peft")
@pytest.mark.slow
def test_twenty_smoothed_updates_follow_pefts(peft):
    folder, theirs, sources, targets, _ = peft
    recipe = {"learning_rate": 1e-3, "weight_decay": 0.1, "dropout": 0.0, "label_smoothing": 0.1}
    model = build_model(folder / "start", precision="float32", **recipe)
    x, y = sources.reshape(80, -1), targets.reshape(80, -1)
    history = model.fit(x, y, batch_size=4, steps_per_epoch=1, epochs=20, verbose=0).history
    np.testing.assert_allclose(history["loss"], theirs["losses"], atol=1e-4)
    for name, tensor in load_checkpoint(folder / "end", Loading(), keep_adapter=True).tensors.items():
        np.testing.assert_allclose(model.tensors({name})[name], tensor, atol=1e-4, rtol=0, err_msg=name)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"use_dora": True}, "uses use_dora"),
        ({"peft_type": "IA3"}, "uses IA3"),
        ({"init_lora_weights": "pissa"}, "uses pissa"),
        ({"r": 5}, "has the shape"),
        ({"base_model_name_or_path": "/no/such/model"}, "base model cannot be found"),
        ({"base_model_name_or_path": None}, "names no base model"),
    ],
)
def test_an_adapter_that_cannot_be_read_is_refused_with_the_reason(tmp_path, pieces, changes, message):
    (tmp_path / "base").mkdir()
    huggingface.write(small_checkpoint(pieces), tmp_path / "base")
    checkpoint = ready_to_train(load_checkpoint(tmp_path / "base", Loading()), Recipe(lora_rank=2))
    t5_finetune.export(model=saved(checkpoint, tmp_path / "stored"), format="peft", output=tmp_path / "adapter")
    config = tmp_path / "adapter/adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    with pytest.raises(UserError, match=message):
        load_checkpoint(tmp_path / "adapter", Loading())
