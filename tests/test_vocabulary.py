import json

import numpy as np
import pytest
from support import DEMO, placed, saved, shared, small_checkpoint

from t5_finetune import UserError, load_model, load_pairs, load_tokenizer
from t5_finetune.cli.main import run
from t5_finetune.settings.loading import Loading
from t5_finetune.weights import vocabulary
from t5_finetune.weights.load import load_checkpoint


def test_a_pruned_model_gives_the_same_logits_on_the_kept_tokens(tmp_path, pieces, capsys):
    old = small_checkpoint(pieces)
    model, data = saved(old, tmp_path / "model"), DEMO / "valid.tsv"
    assert run(["vocab", "prune", "--model", str(model), "--train", str(data), "--output", str(tmp_path / "new")]) == 0
    new = load_model(tmp_path / "new")
    removed = pieces.vocab_size - new.tokenizer.vocab_size
    assert removed > 500 and f"to {old.parameters - 2 * 16 * removed:,}." in capsys.readouterr().out
    kept = [pieces.processor.piece_to_id(piece.piece) for piece in new.tokenizer.proto().pieces]
    source, target = load_pairs(data)[0]
    assert [kept[number] for number in new.tokenizer.encode(source)] == pieces.encode(source)
    before = placed(old).logits([pieces.encode(source)], [[0, *pieces.encode(target)]])
    after = new.logits([new.tokenizer.encode(source)], [[0, *new.tokenizer.encode(target)]])
    np.testing.assert_allclose(after, before[:, :, kept], atol=1e-6)
    assert [kept[number] for number in new.tokenizer.sentinel_ids] == pieces.sentinel_ids
    assert new.tokenizer.decode(new.tokenizer.encode("Jazz quiz")) == "Jazz quiz"


def test_single_characters_of_the_corpuss_scripts_are_kept(pieces):
    old = small_checkpoint(pieces)
    new = vocabulary.prune(old, vocabulary.needed_ids(old, ["茶树"])).tokenizer
    assert new.decode(new.encode("骆驼在沙漠里")) == "骆驼在沙漠里"
    with pytest.raises(UserError, match="keep-list"):
        vocabulary.prune(old, [0, 1, 2, 10**6])


def test_t5s_sentinels_which_follow_its_pieces_are_kept():
    old = small_checkpoint(load_tokenizer("google/flan-t5-small"), vocab_size=32128)
    new = vocabulary.prune(old, vocabulary.needed_ids(old, ["A short text."]))
    rows = [model.tensors["embedding"][model.tokenizer.sentinel_ids] for model in (old, new)]
    assert new.config.vocab_size == new.tokenizer.vocab_size < 1000 and np.array_equal(*rows)


def test_a_ready_keep_list_with_its_tokenizer():
    keep = json.loads(shared("data/tokenizers/sentencepiece_cn_keep_tokens.json").read_text())
    old = small_checkpoint(vocab_size=250_112)
    new = vocabulary.prune(old, keep, load_tokenizer(shared("data/tokenizers/sentencepiece_cn.model")))
    assert np.array_equal(new.tensors["output"], old.tensors["output"][keep])


def test_transfer_keeps_known_rows_and_averages_new_words(tmp_path, pieces, words):
    old = small_checkpoint(pieces)
    words.save(tmp_path)
    arguments = [
        "--model",
        saved(old, tmp_path / "model"),
        "--vocab",
        tmp_path / "vocab.txt",
        "--output",
        tmp_path / "new",
    ]
    assert run(["vocab", "transfer", *map(str, arguments)]) == 0
    new, find = load_checkpoint(tmp_path / "new", Loading()), pieces.processor.piece_to_id
    assert (new.config.start_id, new.config.end_id) == (101, 102) and len(pieces.ids("基于")) > 1
    for name in ("embedding", "output"):
        rows, before = new.tensors[name], old.tensors[name]
        assert (rows[:106] == before[2]).all()
        assert np.array_equal(rows[words.vocab["a"]], before[find("▁a")])
        assert np.array_equal(rows[words.vocab["##a"]], before[find("a")])
        np.testing.assert_allclose(rows[words.vocab["基于"]], before[pieces.ids("基于")].mean(axis=0))


def test_workers_count_a_large_corpus_as_one_process_does(pieces, monkeypatch):
    old, texts = small_checkpoint(pieces), [text for pair in load_pairs(DEMO / "train.tsv") for text in pair]
    alone = vocabulary.needed_ids(old, texts, 3)
    monkeypatch.setattr(vocabulary, "_CHUNK_TEXTS", 2)
    assert vocabulary.needed_ids(old, texts, 3) == alone != vocabulary.needed_ids(old, texts, 1)
