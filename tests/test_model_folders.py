"""What a folder may hold, and why one is refused."""

import http.server
import json
import stat
import threading
import zipfile

import numpy as np
import pytest
import sentencepiece
from support import DEMO, FIXTURES, cli, placed, saved, small_checkpoint

from t5_finetune import UserError, load_model, load_pairs, load_tokenizer
from t5_finetune.cli.main import run
from t5_finetune.settings.decoding import Decoding
from t5_finetune.settings.loading import Loading
from t5_finetune.text.tokenizers.adapt import adapt_tokenizer
from t5_finetune.weights import generation_config, huggingface, native
from t5_finetune.weights.load import load_checkpoint, saved_settings

KERAS = FIXTURES / "format-1-keras"
SOURCES = [source for source, _ in load_pairs(DEMO / "train.tsv")]


def foreign(folder, tokenizer_files=(), config=(), **changes):
    """A Hugging Face folder that does not say that we wrote it."""
    folder.mkdir(exist_ok=True)
    huggingface.write(small_checkpoint(**changes), folder)
    values = json.loads((folder / "config.json").read_text())
    del values["t5_finetune"]
    (folder / "config.json").write_text(json.dumps(values | dict(config)))
    (folder / "generation_config.json").unlink()
    for name, data in dict(tokenizer_files).items():
        (folder / name).write_bytes(data if isinstance(data, bytes) else json.dumps(data).encode())
    return folder


def trained_pieces(path, **settings):
    with path.open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(SOURCES), model_writer=file, vocab_size=500, minloglevel=2, **settings
        )


def test_a_keras_file_of_format_1_opens_as_the_same_model(tmp_path):
    expected, path = json.loads((KERAS / "expected.json").read_text("utf-8")), KERAS / "model.keras"
    checkpoint = load_checkpoint(path, Loading())
    assert (checkpoint.fingerprint, load_tokenizer(path).fingerprint) == (
        expected["fingerprint"],
        expected["tokenizer"],
    )
    assert checkpoint.tokenizer.encode(expected["text"]) == expected["source"]
    assert saved_settings(path)[0].prefix == checkpoint.input.prefix == "a "
    logits = load_model(path).logits([expected["source"]], [expected["decoder"]])
    np.testing.assert_allclose(logits[0, -1], expected["logits"], atol=1e-5)
    arguments = ["--format", "huggingface", "--no-cross-position-bias", "--output", str(tmp_path / "out")]
    assert run(["export", "--model", str(path), *arguments]) == 0


def test_a_keras_file_keeps_new_tokens_and_other_keras_files_are_refused(tmp_path, pieces):
    checkpoint = small_checkpoint(adapt_tokenizer(pieces, [("a", "{\n}")]), bias_per_layer=True)
    placed(checkpoint).save(tmp_path / "model.keras")
    for name in (tmp_path, tmp_path / "model.keras"):
        assert load_checkpoint(name, Loading()).fingerprint == checkpoint.fingerprint
    with zipfile.ZipFile(tmp_path / "other.keras", "w") as archive:
        archive.writestr("config.json", '{"class_name": "Sequential"}')
    with pytest.raises(UserError, match="holds a Keras Sequential"):
        load_checkpoint(tmp_path / "other.keras", Loading())


def test_format_1_folders_and_exports_keep_their_sentencepiece_ids(tmp_path, pieces):
    text, record = "Who won? </s> <extra_id_0>", {"format_version": 1, "input": {}, "decoding": {"beams": 2}}
    files = {"spiece.model": pieces.data, "tokenizer.json": pieces.pipeline()}
    export = foreign(tmp_path / "export", files, {"t5_finetune": record}, vocab_size=pieces.vocab_size)
    folder = saved(small_checkpoint(pieces), tmp_path / "model")
    manifest = json.loads((folder / native.MANIFEST).read_text()) | record
    del manifest["config"]["pad_id"], manifest["config"]["bias_per_layer"]
    (folder / native.MANIFEST).write_text(json.dumps(manifest))
    for path in (export, folder):
        checkpoint = load_checkpoint(path, Loading())
        assert checkpoint.tokenizer.ids(text) == pieces.processor.encode(text) and checkpoint.decoding.beams == 2
    (folder / native.MANIFEST).write_text(json.dumps(manifest | {"format_version": native.FORMAT_VERSION + 1}))
    with pytest.raises(UserError, match=r"version 3.*Upgrade"):
        load_checkpoint(folder, Loading())


def test_an_export_whose_tokenizer_was_saved_anew_is_read_as_transformers_reads_it(tmp_path, pieces):
    huggingface.write(small_checkpoint(pieces, vocab_size=pieces.vocab_size + 1), tmp_path)
    pipeline = json.loads((tmp_path / "tokenizer.json").read_text("utf-8"))
    pipeline["added_tokens"].append(pipeline["added_tokens"][0] | {"id": pieces.vocab_size, "content": "<b>"})
    pipeline["added_tokens"][-1]["special"] = False
    (tmp_path / "tokenizer.json").write_text(json.dumps(pipeline))
    assert load_tokenizer(tmp_path).ids("<b>") == [pieces.vocab_size]


def test_weights_get_the_mode_of_the_files_beside_them(tmp_path):
    modes = {stat.S_IMODE(path.stat().st_mode) for path in saved(small_checkpoint(), tmp_path).iterdir()}
    assert len(modes) == 1


def test_a_trainers_folder_points_to_its_last_checkpoint(tmp_path):
    for step in (500, 1000, 1500):
        foreign(tmp_path / f"checkpoint-{step}")
    with pytest.raises(UserError, match=r"Did you mean .*checkpoint-1500\?"):
        load_checkpoint(tmp_path, Loading())


@pytest.mark.parametrize(
    ("files", "config", "message"),
    [
        ({}, {"model_type": "longt5"}, "holds a longt5 model"),
        ({}, {"quantization_config": {"load_in_8bit": True}}, "quantized"),
        ({"tokenizer_config.json": {"tokenizer_class": "XLNetTokenizer"}, "spiece.model": b""}, {}, "XLNetTokenizer"),
        ({"spiece.model": b"version https://git-lfs"}, {}, "spiece.model cannot be read"),
        ({"tokenizer.json": b"{"}, {}, "tokenizer.json cannot be read"),
    ],
)
def test_a_folder_is_refused_with_its_reason(tmp_path, files, config, message):
    with pytest.raises(UserError, match=message):
        load_checkpoint(foreign(tmp_path, files, config), Loading())


def test_sentinels_that_are_pieces_without_a_word_start_mark_are_found(tmp_path):
    sentinels = [f"<extra_id_{number}>" for number in range(100)]
    path = foreign(tmp_path, vocab_size=500) / "spiece.model"
    trained_pieces(path, pad_id=0, eos_id=1, unk_id=2, bos_id=-1, user_defined_symbols=sentinels)
    for tokenizer in (load_checkpoint(tmp_path, Loading()).tokenizer, load_tokenizer(path)):
        assert tokenizer.sentinel_ids == list(range(3, 103)) and 3 in tokenizer.ids("a <extra_id_0>")


def test_sentencepieces_default_special_ids_load(tmp_path):
    trained_pieces(foreign(tmp_path, vocab_size=600) / "spiece.model")
    for tokenizer in (load_checkpoint(tmp_path, Loading()).tokenizer, load_tokenizer(tmp_path / "spiece.model")):
        assert (tokenizer.unknown_id, tokenizer.end_id) == (0, 2)


def test_a_port_of_t5_pegasus_keeps_its_added_tokens(tmp_path, words):
    files = {"vocab.txt": words.data, "added_tokens.json": {"<Mark>": words.vocab_size}}
    tokenizer = load_checkpoint(foreign(tmp_path, files, vocab_size=words.vocab_size + 1), Loading()).tokenizer
    assert tokenizer.ids("网络<Mark>研究") == [words.vocab["网络"], words.vocab_size, words.vocab["研究"]]


def test_a_generation_config_is_read_and_what_is_not_applied_is_said(capsys):
    saved = {"max_length": 201, "min_length": 11, "num_beams": 4, "length_penalty": 2.0, "temperature": 0.5}
    decoding = generation_config.read(saved | {"early_stopping": True})
    assert decoding.model_dump() == Decoding(max_length=200, min_length=10, beams=4, length_penalty=2).model_dump()
    assert "not applied: early_stopping" in capsys.readouterr().err
    unset = generation_config.read({"max_length": 20})
    assert [unset.for_sources(length).max_length for length in (5, 70, 512)] == [64, 192, 640]


def test_outputs_that_hit_the_limit_are_counted(tmp_path, pieces, capsys):
    folder = foreign(tmp_path / "model", {"spiece.model": pieces.data}, vocab_size=pieces.vocab_size)
    (folder / "generation_config.json").write_text('{"max_new_tokens": 3, "min_new_tokens": 3}')
    assert run(["generate", "--model", str(folder), "a text", "another"]) == 0
    assert "2 of 2 outputs" in capsys.readouterr().err
    assert run(["evaluate", "--model", str(folder), "--data", str(DEMO / "valid.tsv")]) == 0
    assert "8 of 8 outputs" in "".join(capsys.readouterr())


class GatedHub(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(401)
        self.send_header("X-Error-Code", "GatedRepo")
        self.send_header("Content-Length", "0")
        self.end_headers()

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


def test_a_gated_model_asks_for_a_token(tmp_path):
    with http.server.HTTPServer(("127.0.0.1", 0), GatedHub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        environment = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path)}
        environment |= {"NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"}
        done = cli("generate", "--model", "someone/gated", "a text", code=2, env=environment)
        server.shutdown()
    assert "is a gated model" in done.stderr and "HF_TOKEN" in done.stderr
