import json
import os
import pickle
import shutil
import zipfile
from dataclasses import replace

import numpy as np
import pytest
import safetensors.numpy
from support import DEMO, needs, placed, reference, saved, small_checkpoint

from t5_finetune import UserError, load_model, load_pairs
from t5_finetune.cli.main import run
from t5_finetune.settings.decoding import Decoding
from t5_finetune.settings.loading import Loading
from t5_finetune.weights import huggingface
from t5_finetune.weights.load import load_checkpoint
from t5_finetune.weights.torch_file import read_torch_file

TEXTS = [source for source, _ in load_pairs(DEMO / "valid.tsv")][:4]


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folder = tmp_path_factory.mktemp("transformers")
    reference("transformers_models.py", folder)
    return folder


def run_jobs(jobs, folder):
    (folder / "jobs.json").write_text(json.dumps(jobs))
    reference("transformers_generate.py", folder / "jobs.json", folder / "results.json")
    return json.loads((folder / "results.json").read_text())


@needs("transformers")
@pytest.mark.parametrize("name", ["google/flan-t5-small", "google-t5/t5-small", "safetensors", "tied"])
def test_logits_equal_transformers(written, name):
    expected = np.load(written / f"{name.rpartition('/')[2]}.npz")
    logits = load_model(name if "/" in name else written / name).logits(expected["source"], expected["decoder"])
    assert logits.dtype == np.float32
    np.testing.assert_allclose(logits, expected["logits"], atol=1e-3, rtol=0)


@needs("transformers")
@pytest.mark.parametrize(
    "form", ["sharded", "zip", "legacy", "sharded-bin", "bfloat16", "parallel", "lightning", "lightning/last.ckpt"]
)
def test_every_file_form_holds_the_same_model(written, form):
    expected, found = (load_checkpoint(written / name, Loading()) for name in ("safetensors", form))
    assert found.config == expected.config and not found.config.tied
    for name, tensor in expected.tensors.items():
        np.testing.assert_allclose(found.tensors[name], tensor, rtol=2**-8 * (form == "bfloat16"))


@needs("transformers")
@pytest.mark.parametrize(
    ("name", "message"), [("pickled/whole_model", "whole pickled PyTorch model"), ("encoder", "only an encoder")]
)
def test_what_cannot_generate_is_refused_for_what_it_is(written, name, message):
    with pytest.raises(UserError, match=message):
        load_checkpoint(written / name, Loading())


@pytest.mark.slow
@needs("transformers")
def test_t5_small_fills_gaps_and_translates_to_the_end_as_transformers_does(tmp_path):
    name = "google-t5/t5-small"
    gaps = "She poured the <extra_id_0> into a glass and <extra_id_1> it."
    short = "translate English to German: The window is open. </s>"
    long = (
        "translate English to French: The old bridge over the river was closed on Monday because engineers found "
        "cracks in two of its pillars. Buses will take a longer road through the northern part of the town until the "
        "repairs are finished. The mayor said that the work would cost three million euros and last until next summer."
    )
    (expected,) = run_jobs(
        [{"model": name, "texts": [gaps, short, long], "options": {"max_new_tokens": 150}}], tmp_path
    )
    model = load_model(name)
    filled, *translations = model.generate([gaps, short, long])
    assert translations == expected["texts"][1:] and len(model.tokenizer.ids(translations[1])) > 64
    assert filled == model.tokenizer.decode(expected["ids"][0]) and filled.startswith("<extra_id_0> ")


@pytest.mark.slow
@needs("transformers")
def test_generation_equals_transformers(tmp_path):
    name, texts = "google/flan-t5-small", [f"summarize: {text}" for text in TEXTS]
    theirs = {"num_beams": 3, "length_penalty": 2.0, "min_new_tokens": 14, "no_repeat_ngram_size": 2}
    ours = {"beams": 3, "length_penalty": 2.0, "min_length": 14, "no_repeat_ngram": 2, "outputs": 2}
    options = [{}, theirs | {"num_return_sequences": 2}]
    greedy, beam = run_jobs(
        [{"model": name, "texts": texts, "options": o | {"max_new_tokens": 20}} for o in options], tmp_path
    )
    model = load_model(name)
    assert model.generate(texts, max_length=20) == greedy["texts"]
    assert [text for own in model.generate(texts, max_length=20, **ours) for text in own] == beam["texts"]


@pytest.mark.slow
@needs("transformers", "ctranslate2")
def test_exports_give_our_outputs_in_transformers_and_ctranslate2(tmp_path, pieces, words):
    chinese = ["基于Web网络的研究，茶树喜欢温暖湿润的气候。", "testing 2024 “蜜蜂”"]
    cases = [
        (pieces, TEXTS, {}),
        (pieces, TEXTS, {"tied": True, "scale_output": True, "gated": False, "activation": "relu"}),
        (pieces, TEXTS, {"tied": True}),
        (words, chinese, {"scale_output": True, "activation": "gelu_erf"}),
    ]
    jobs, checkpoints = [], []
    for number, (tokenizer, texts, changes) in enumerate(cases):
        checkpoint = small_checkpoint(tokenizer, heads=2, **changes)
        checkpoints.append(replace(checkpoint, decoding=Decoding(max_length=6)))
        folder, output = saved(checkpoints[-1], tmp_path / f"ours{number}"), tmp_path / f"theirs{number}"
        assert run(["export", "--model", str(folder), "--format", "huggingface", "--output", str(output)]) == 0
        jobs.append({"model": str(output), "texts": texts, "ctranslate2": True})
    for job, checkpoint, result in zip(jobs, checkpoints, run_jobs(jobs, tmp_path), strict=True):
        tokenizer, model = checkpoint.tokenizer, placed(checkpoint)
        sources = [tokenizer.encode(text) for text in job["texts"]]
        assert [np.trim_zeros(ids, "b") for ids in result["source"]] == sources
        logits = model.logits(result["source"], result["ids"])[:, :, :200]
        np.testing.assert_allclose(logits, result["logits"], atol=1e-4)
        ours = [own[0] for own in model.predictor.generate_ids(sources, tokenizer, checkpoint.decoding)]
        assert ours == [ids[1 : [*ids, tokenizer.end_id].index(tokenizer.end_id)] for ids in result["ids"]]
        assert ours == result["ctranslate2"]
        back = load_checkpoint(job["model"], Loading())
        assert not back.config.cross_position_bias and back.decoding == checkpoint.decoding


def test_the_cross_attention_bias_is_refused_with_the_remedy(tmp_path, capsys):
    folder = saved(small_checkpoint(cross_position_bias=True), tmp_path / "model")
    assert run(["export", "--model", str(folder), "--format", "huggingface", "--output", str(tmp_path / "out")]) == 2
    assert "--no-cross-position-bias" in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


@pytest.fixture
def folder(tmp_path):
    huggingface.write(small_checkpoint(), tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    del config["t5_finetune"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    return tmp_path


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("decoder.block.7.layer.0.layer_norm.weight", np.ones(16), "no place"),
        ("encoder.final_layer_norm.weight", None, "lacks"),
        ("lm_head.weight", None, "lacks"),
        ("encoder.final_layer_norm.weight", np.ones(17), "shape"),
        ("encoder.final_layer_norm.weight", np.full(16, np.nan), "not finite"),
        ("decoder.embed_tokens.weight", np.ones((50, 16)), "differs"),
    ],
)
def test_a_tensor_that_is_not_used_exactly_once_is_named(folder, name, value, message):
    tensors = safetensors.numpy.load_file(folder / "model.safetensors") | {name: value}
    safetensors.numpy.save_file({k: v for k, v in tensors.items() if v is not None}, folder / "model.safetensors")
    with pytest.raises(UserError, match=message) as caught:
        load_checkpoint(folder, Loading())
    assert name in str(caught.value)


def test_a_port_of_t5_pegasus_gets_bert4keras_function_and_the_vocabularys_ids(tmp_path, words, capsys):
    huggingface.write(small_checkpoint(vocab_size=words.vocab_size), tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    del config["t5_finetune"], config["dense_act_fn"]
    (tmp_path / "config.json").write_text(json.dumps(config | {"model_type": "mt5", "tokenizer_class": "T5Tokenizer"}))
    words.save(tmp_path)
    found = load_checkpoint(tmp_path, Loading()).config
    assert (found.start_id, found.end_id, found.activation) == (101, 102, "gelu_erf")
    assert found.cross_position_bias and found.scale_output
    assert "port of T5-PEGASUS" in capsys.readouterr().err
    overruled = load_checkpoint(tmp_path, Loading(function="google")).config
    assert (overruled.cross_position_bias, overruled.scale_output, overruled.activation) == (False, False, "gelu_tanh")


@pytest.mark.parametrize("zipped", [True, False])
def test_a_strangers_pickle_runs_no_code(folder, zipped):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(folder / "ran"),)

    (folder / "model.safetensors").unlink()
    if zipped:
        with zipfile.ZipFile(folder / "pytorch_model.bin", "w") as archive:
            archive.writestr("archive/data.pkl", pickle.dumps(MakesAFolder()))
    else:
        (folder / "pytorch_model.bin").write_bytes(pickle.dumps(MakesAFolder()))
    assert run(["generate", "--model", str(folder), "text"]) == 2
    with pytest.raises(UserError, match=r"mkdir, which is refused"):
        load_checkpoint(folder, Loading())
    assert not (folder / "ran").exists()


def test_code_beside_the_weights_of_a_lightning_file_is_passed_over_and_not_run(folder):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(folder / "ran"),)

    with zipfile.ZipFile(folder / "last.ckpt", "w") as archive:
        archive.writestr("archive/data.pkl", pickle.dumps({"state_dict": {}, "callbacks": MakesAFolder()}))
    assert read_torch_file(folder / "last.ckpt") == {} and not (folder / "ran").exists()


def test_another_models_tokenizer_is_refused(folder, pieces, tmp_path_factory):
    other = shutil.copytree(folder, tmp_path_factory.mktemp("other") / "model")
    pieces.save(other)
    with pytest.raises(UserError, match="do not belong together"):
        load_checkpoint(other, Loading())
