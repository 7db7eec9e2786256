import shutil

import numpy as np
import pytest
from support import DEMO, FIXTURES, originals, placed, reference, saved, small_checkpoint

from t5_finetune import UserError, load_model, load_pairs, load_tokenizer
from t5_finetune.cli.main import run
from t5_finetune.settings.loading import Loading
from t5_finetune.text.tokenizers.adapt import adapt_tokenizer
from t5_finetune.weights import bert4keras
from t5_finetune.weights.load import load_checkpoint

MT5, T5 = FIXTURES / "bert4keras/mt5.1.1", FIXTURES / "bert4keras/t5.1.0"


@pytest.mark.both_backends
@pytest.mark.parametrize("folder", [MT5, T5], ids=["mt5.1.1", "t5.1.0"])
@pytest.mark.parametrize("cross", [None, False])
def test_logits_equal_the_fixtures(folder, cross):
    expected = np.load(folder / "expected.npz")
    logits = load_model(folder, cross_position_bias=cross).logits(expected["encoder_ids"], expected["decoder_ids"])
    real = expected["decoder_ids"] != 0
    wanted = expected["logits" if cross is None else "logits_no_cross_bias"]
    np.testing.assert_allclose(logits[real], wanted[real], atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "name", ["best_model.weights", "best_model_0.10.0.weights", "t5_pegasus_model.weights", "model.ckpt.index"]
)
def test_every_saved_form_holds_the_same_model_without_a_config(tmp_path, name):
    for path in MT5.glob(name.removesuffix(".index") + "*"):
        shutil.copy(path, tmp_path)
    expected = load_checkpoint(MT5, Loading()).fingerprint
    assert load_checkpoint(tmp_path / name, Loading()).fingerprint == expected
    assert load_checkpoint(tmp_path, Loading()).fingerprint == expected


def test_googles_checkpoint_is_known_by_its_training_state(tmp_path):
    from t5_finetune.machine.tensorflow import tf

    reader = tf.train.load_checkpoint(str(MT5 / "model.ckpt"))
    tensors = {name: reader.get_tensor(name) for name in reader.get_variable_to_shape_map()}
    tensors |= {"global_step": np.int64(7), "shared/embedding_slot_vr": np.ones(32, np.float32)}

    def write():
        names = list(tensors)
        tf.raw_ops.SaveV2(
            prefix=str(tmp_path / "model.ckpt-7"),
            tensor_names=names,
            shape_and_slices=[""] * len(names),
            tensors=[tf.constant(value) for value in tensors.values()],
        )

    write()
    config = load_checkpoint(tmp_path, Loading()).config
    assert (config.cross_position_bias, config.scale_output, config.activation) == (False, False, "gelu_tanh")
    tensors["encoder/adapter/kernel"] = np.ones(3, np.float32)
    write()
    with pytest.raises(UserError, match="encoder/adapter/kernel"):
        load_checkpoint(tmp_path, Loading())


@pytest.mark.slow
def test_bert4keras_reads_our_exports_and_we_read_what_it_saves(tmp_path):
    ids = np.load(MT5 / "expected.npz")
    source, decoder = ids["encoder_ids"], ids["decoder_ids"]
    np.savez(tmp_path / "ids.npz", source=source, decoder=decoder)
    google = small_checkpoint(vocab_size=300)
    models = {"mt5": MT5, "t5": T5, "google": saved(google, tmp_path / "ours")}
    arguments = []
    for name, folder in models.items():
        assert run(["export", "--model", str(folder), "--format", "bert4keras", "--output", str(tmp_path / name)]) == 0
        arguments += [tmp_path / name, bert4keras.model_name(load_checkpoint(folder, Loading()).config)]
    reference("bert4keras_logits.py", tmp_path / "ids.npz", *arguments, **originals())
    for name, folder in models.items():
        resaved = tmp_path / name / "resaved"
        for ours, theirs in ((folder, tmp_path / name), (resaved / "model.weights", resaved)):
            logits = load_model(ours).logits(source, decoder)
            np.testing.assert_allclose(logits[decoder != 0], np.load(theirs / "logits.npy")[decoder != 0], atol=1e-4)
        forms = [load_checkpoint(resaved / form, Loading()).fingerprint for form in ("model.weights", "model.h5")]
        assert forms[0] == forms[1]
    back = load_model(tmp_path / "google").logits(source, decoder)
    np.testing.assert_allclose(back, placed(google).logits(source, decoder), atol=1e-5)


def test_a_tokenizer_json_is_exported_as_the_sentencepiece_file_that_bert4keras_reads(tmp_path):
    tokenizer = adapt_tokenizer(load_tokenizer("google/flan-t5-small"), [("a text", "{Núñez} lives in the north")])
    bert4keras.write(small_checkpoint(tokenizer), tmp_path)
    written = load_tokenizer(tmp_path / "spiece.model")
    for text in ["{Núñez}", "ﬁne  ＡＢＣ，中文", *(source for source, _ in load_pairs(DEMO / "valid.tsv"))]:
        assert written.encode(text) == tokenizer.encode(text)


def test_a_model_that_bert4keras_cannot_compute_is_refused(tmp_path):
    with pytest.raises(UserError, match="decoder_layers"):
        bert4keras.write(small_checkpoint(decoder_layers=2), tmp_path)
