"""The Python interface, as the docs show it."""

import re
import subprocess
import sys

import numpy as np
import pytest
from support import DEMO, ROOT, placed, random_examples, saved, small_checkpoint

from t5_finetune import DataGenerator, UserError, build_model, load_model, load_pairs
from t5_finetune.feed.examples import padded
from t5_finetune.weights import native

PAIRS = load_pairs(DEMO / "train.tsv")[:20]


@pytest.mark.both_backends
def test_fit_with_a_dataset_and_callbacks_on_two_replicas(tmp_path, pieces):
    generator = DataGenerator(PAIRS, pieces, 32, 8, prefix="title: ")
    dataset = generator.to_dataset(batch_size=8)
    model = build_model(saved(small_checkpoint(pieces), tmp_path / "start"), cpu_replicas=2, learning_rate=0.02)
    import keras

    events, weights = [], []
    callbacks = [
        keras.callbacks.LambdaCallback(
            on_train_batch_begin=lambda batch, logs: events.append(("begin", batch)),
            on_train_batch_end=lambda batch, logs: events.append(("end", batch)),
            on_epoch_end=lambda epoch, logs: weights.append(model.get_weights()[0]),
        ),
        keras.callbacks.LearningRateScheduler(lambda epoch, rate: 0.0 if epoch == 2 else float(rate)),
        keras.callbacks.EarlyStopping(restore_best_weights=True),
        keras.callbacks.ModelCheckpoint(tmp_path / "model.keras"),
        keras.callbacks.ModelCheckpoint(tmp_path / "model.weights.h5", save_weights_only=True),
        keras.callbacks.CSVLogger(tmp_path / "log.csv"),
        keras.callbacks.TerminateOnNaN(),
    ]
    validation = DataGenerator(PAIRS, pieces, 32, 8, prefix="title: ", shuffle=False).to_dataset(8)
    history = model.fit(dataset, epochs=9, validation_data=validation, callbacks=callbacks).history
    assert events[:6] == [(kind, batch) for batch in range(3) for kind in ("begin", "end")]
    # A rate of 0 in the third epoch leaves the weights alone, which makes early stopping end the run.
    assert len(history["loss"]) == 3 and history["loss"][1] < history["loss"][0]
    assert np.array_equal(weights[1], weights[2]) and not np.array_equal(weights[0], weights[1])
    assert model.evaluate(validation) == pytest.approx(history["val_loss"][-1])
    assert "val_loss" in (tmp_path / "log.csv").read_text()

    model.save(tmp_path / "folder")
    model.save(tmp_path / "folder")
    loaded, from_file = load_model(tmp_path / "folder"), keras.saving.load_model(tmp_path / "model.keras")
    assert (loaded.input_settings.prefix, loaded.decoding.max_length) == ("title: ", 8)
    assert loaded.checkpoint().fingerprint == from_file.checkpoint().fingerprint == model.checkpoint().fingerprint
    assert int(from_file.optimizer.iterations.numpy()) == 9
    texts = [source for source, _ in PAIRS[:3]]
    assert loaded.generate(texts) == model.generate(texts)
    with pytest.raises(UserError, match="already exists"):
        model.save(tmp_path)
    with pytest.raises(UserError, match="build_model"):
        loaded.fit(dataset)


@pytest.mark.both_backends
def test_any_iterable_of_examples_trains_and_mistakes_say_what_to_yield():
    model, examples = placed(small_checkpoint(), train=True), random_examples(8)
    model.fit(examples, batch_size=4, steps_per_epoch=3, epochs=2, verbose=0)
    assert int(model.optimizer.iterations.numpy()) == 6
    with pytest.raises(UserError, match="one example at a time"):
        model.fit(iter([([np.ones((4, 9)), np.ones((4, 5))], None)]))
    with pytest.raises(UserError, match="one example at a time"):
        model.fit(iter([(np.ones((4, 9)), np.ones((4, 5)))]))
    with pytest.raises(UserError, match="the model has 50 tokens"):
        model.fit([([77, 1], [3, 1])], verbose=0)
    with pytest.raises(UserError, match="iterated again"):
        model.fit(iter(examples), batch_size=4, epochs=2, verbose=0)
    with pytest.raises(UserError, match="build_model has compiled"):
        model.compile(optimizer="adam")


def test_padding_that_a_user_left_on_is_not_trained_on_and_keras_habits_work():
    model, examples = placed(small_checkpoint(), train=True), random_examples(8)
    sources, targets = (padded(side, length=24) for side in zip(*examples, strict=True))
    labels = np.where(targets == 0, -100, targets)
    expected = model.evaluate(examples)
    assert model.evaluate(list(zip(sources, labels, strict=True))) == expected
    history = model.fit(sources, targets, validation_split=0.25, verbose=0).history
    assert history["val_loss"] == [pytest.approx(model.evaluate(examples[6:]))]
    np.testing.assert_array_equal(model.predict((sources, targets)), model.logits(sources, targets))
    lines = []
    model.summary(print_fn=lines.append)
    assert f"{small_checkpoint().parameters:,}" in lines[0] and "decoder" in lines[0]
    for call, message in [
        (lambda: model.predict(["a text", "another"]), "use `generate`"),
        (lambda: model.fit(iter(examples), validation_split=0.5), "give validation_data"),
        (lambda: model.fit(examples, class_weight={}), "does not take class_weight"),
        (lambda: build_model("tiny", lora=8), "Did you mean lora_rank="),
    ]:
        with pytest.raises(UserError, match=message):
            call()


def test_generate_takes_a_column_and_names_what_is_not_text(pieces):
    import pandas

    from t5_finetune.training.user_data import as_texts

    table = pandas.DataFrame({"text": ["one", "two", "three"]})
    assert as_texts(table) == as_texts(table["text"]) == ["one", "two", "three"]
    model = placed(small_checkpoint(pieces))
    for texts, message in [(table.assign(id=1), "one column"), (["a", np.nan], "Item 1"), (["\ud800"], "surrogate")]:
        with pytest.raises(UserError, match=message):
            model.generate(texts)


def test_save_follows_a_link_and_expands_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    placed(small_checkpoint()).save("~/model")
    (tmp_path / "link").symlink_to(tmp_path / "model")
    placed(other := small_checkpoint(seed=1)).save(tmp_path / "link")
    assert (tmp_path / "link").is_symlink() and native.read(tmp_path / "model").fingerprint == other.fingerprint


@pytest.mark.slow
def test_the_readmes_python_runs(tmp_path, pieces, monkeypatch):
    """With a small model in the place of the one from the Hub."""
    monkeypatch.chdir(tmp_path)
    saved(small_checkpoint(pieces), tmp_path / "google/mt5-small")
    (tmp_path / "train.tsv").write_text("".join(f"{target}\t{source}\n" for source, target in PAIRS))
    examples, names = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.DOTALL), {}
    for example in examples:
        exec(example, names)
    assert len(names["titles"]) == 1 and int(names["model"].optimizer.iterations.numpy()) == 3
    assert names["run"].best.is_dir()


def test_the_builder_uses_a_mirrored_strategy(pieces):
    import tensorflow as tf

    model = build_model("tiny", pieces, cpu_replicas=2, precision="bfloat16")
    assert isinstance(model.distribute_strategy, tf.distribute.MirroredStrategy) and model.compiled
    assert all(len(variable.value.values) == 2 for variable in [*model.weights, *model.optimizer.variables])


def test_the_generator_is_seeded_and_resumable(pieces):
    def make(**options):
        return DataGenerator(PAIRS, pieces, 20, 6, **options)

    in_order = [(pieces.encode(source, 20), pieces.encode(target, 6)) for source, target in PAIRS]
    assert list(make(shuffle=False)) == in_order
    whole = make()
    first, second = list(whole), list(whole)
    assert sorted(first) == sorted(second) == sorted(in_order) and first != second != list(make(seed=1))
    broken, resumed = make(), make()
    taken = [example for _, example in zip(range(7), broken, strict=False)]
    resumed.load_state_dict(broken.state_dict())
    assert taken + list(resumed) == first and list(resumed) == second


def test_the_text_side_imports_no_framework(tmp_path, pieces):
    pieces.save(tmp_path)
    script = f"""
import sys
from t5_finetune import DataGenerator, load_pairs, load_tokenizer, pseudo_summaries, score
assert len(list(DataGenerator(load_pairs({str(DEMO / "valid.tsv")!r}), load_tokenizer({str(tmp_path)!r})))) == 8
assert not {{"tensorflow", "keras", "jax", "torch"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
