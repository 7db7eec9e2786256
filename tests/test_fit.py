"""The Python interface, as the docs show it."""

import subprocess
import sys

import numpy as np
import pytest
from support import DEMO, placed, random_examples, saved, small_checkpoint

from t5_finetune import DataGenerator, UserError, build_model, load_model, load_pairs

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
