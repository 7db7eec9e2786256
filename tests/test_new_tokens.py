"""A model can write its training targets."""

import json
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import DEMO, cli, placed, saved, small_checkpoint

from t5_finetune import DataGenerator, UserError, finetune, load_model, load_pairs, load_tokenizer, pretrain
from t5_finetune.cli.main import run
from t5_finetune.settings.loading import Loading
from t5_finetune.text.tokenizers.adapt import adapt_tokenizer
from t5_finetune.text.tokenizers.word_piece import WordPiece
from t5_finetune.weights.load import load_checkpoint

FLAN = "google/flan-t5-small"
TARGETS = [
    'The record is {"town": "Oslo", "size": 3}\nand it holds when the size < 5 in the table',
    "Mr. Núñez lives in Medellín and has worked there for many years",
    '{\n  "rows": [\n    1\n  ]\n}',
]
PAIRS = [(f"Say this: {target}", target) for target in TARGETS]
NEWS = load_pairs(DEMO / "train.tsv")


@pytest.fixture(scope="module")
def flan():
    return load_tokenizer(FLAN)


@pytest.fixture(scope="module")
def adapted(flan):
    return adapt_tokenizer(flan, PAIRS)


def test_targets_come_back_whole_and_the_new_tokens_are_named(flan, capsys):
    assert all(flan.decode(flan.encode(target)) != target for target in TARGETS)
    new = adapt_tokenizer(flan, PAIRS)
    assert "lacked: { } < ú ñ í and line breaks." in capsys.readouterr().err
    assert [new.decode(new.encode(target), "Say it") for target in TARGETS] == TARGETS
    assert all(new.encode(source) == flan.encode(source) for source, _ in NEWS)


def test_without_new_tokens_the_source_gives_back_unknown_characters(flan):
    for source, target in PAIRS[:2]:
        assert flan.decode(flan.encode(target), source) == target.replace("\n", " ")


@given(st.lists(st.sampled_from([*"{}<úñ", "a", "the ", "1", '"', "\nx", "\n  x", "\n    x"]), min_size=1, max_size=12))
def test_any_mix_of_the_new_tokens_comes_back(adapted, parts):
    text = "".join(parts).strip().replace(" \n", "\n")
    assert adapted.decode(adapted.encode(text)) == text


def test_inspect_names_what_the_vocabulary_lacks(tmp_path, capsys):
    path = tmp_path / "pairs.jsonl"
    path.write_text("".join(json.dumps({"source": source, "target": target}) + "\n" for source, target in PAIRS))
    assert run(["inspect", str(path), "--model", FLAN]) == 0
    assert "{ } < ú ñ í and line breaks" in capsys.readouterr().out


def test_without_adding_the_vocabulary_stays_and_the_loss_is_said(flan, capsys):
    assert adapt_tokenizer(flan, PAIRS, add_characters=False).fingerprint == flan.fingerprint
    assert "cannot learn to write them" in capsys.readouterr().err


@pytest.mark.parametrize("tied", [False, True])
def test_new_rows_differ_never_outrank_old_ones_and_are_started_only_once(tmp_path, flan, adapted, tied):
    old = small_checkpoint(flan, vocab_size=flan.vocab_size + 3, tied=tied)
    new = load_checkpoint(saved(old, tmp_path / "old"), Loading(), tokenizer=adapted)
    assert new.config.vocab_size == adapted.vocab_size > old.config.vocab_size
    hidden = np.random.default_rng(0).normal(size=(16, 50))
    for name in {"embedding", "output"} & set(old.tensors):
        kept, added = np.split(new.tensors[name], [flan.vocab_size])
        assert np.array_equal(kept, old.tensors[name][: flan.vocab_size])
        assert len(np.unique(added, axis=0)) == len(added)
        assert ((added @ hidden).max(axis=0) < (kept @ hidden).max(axis=0)).all()
    new.tensors["embedding"][-1] = 7  # as if trained
    again = load_checkpoint(saved(new, tmp_path / "new"), Loading(), tokenizer=adapted)
    assert again.fingerprint == new.fingerprint


@pytest.mark.parametrize("side", [0, 1])
def test_the_wrong_language_is_refused_with_its_commonest_characters(flan, side):
    pair = ["The tea tree likes a warm climate.", "Tea trees"]
    pair[side] = "茶树喜欢温暖的气候，茶农种茶"
    with pytest.raises(UserError, match=f"training {('sources', 'targets')[side]}.* lacks are 茶 树"):
        adapt_tokenizer(flan, [tuple(pair)])
    assert adapt_tokenizer(flan, [("a", "{}"), ("b", "{<}")]).vocab_size == flan.vocab_size + 3


def test_a_vocabulary_of_whole_words_lacks_nothing_though_it_has_no_letters():
    tokenizer = WordPiece("\n".join(["[PAD]", "[UNK]", "[CLS]", "[SEP]", *(f"w{n}" for n in range(100))]).encode())
    pairs = [(f"w{n} w{n + 1} w7", f"w{n} w3") for n in range(99)]
    assert adapt_tokenizer(tokenizer, pairs).fingerprint == tokenizer.fingerprint


def test_fit_stops_on_the_wrong_language(pieces):
    model = placed(small_checkpoint(pieces), train=True)
    with pytest.raises(UserError, match=r"lacks are о .*max_unknown"):
        model.fit(DataGenerator([("около дома", "the house")], pieces), verbose=0)


def test_sentinels_and_special_tokens_are_written_only_if_the_task_uses_them(flan, pieces, words):
    for tokenizer in (flan, pieces, words):
        first = next(iter(tokenizer.sentinels))
        plain = adapt_tokenizer(tokenizer, [("a b", "c")])
        filling = adapt_tokenizer(tokenizer, [("a b", f"{first} c")])
        assert not plain.uses_sentinels(plain.encode("a b")) and filling.uses_sentinels(filling.encode("a b"))
        assert filling.ids(first) == tokenizer.sentinel_ids[:1]
        assert first in filling.decode(filling.encode(f"{first} c"), "a b")


def test_a_blank_token_is_refused(pieces):
    with pytest.raises(UserError, match="not blank"):
        adapt_tokenizer(pieces, NEWS, add_token=[" "])


@pytest.mark.slow
def test_a_run_adds_tokens_keeps_them_and_resumes_with_them(tmp_path, pieces):
    pairs = [(source, f"{{{target}}}\n<end>") for source, target in NEWS[:12]]
    settings = {"model": saved(small_checkpoint(pieces), tmp_path / "model"), "output": tmp_path / "run"}
    settings |= {"train": pairs, "valid": pairs[:2], "add_token": ["<end>"], "max_source_length": 32, "gpus": "none"}
    first = load_checkpoint(finetune(**settings, max_steps=1).best, Loading())
    assert first.tokenizer.decode(first.tokenizer.encode(pairs[0][1])) == pairs[0][1]
    assert first.config.vocab_size == first.tokenizer.vocab_size == pieces.vocab_size + 4
    finetune(**settings, max_steps=2)
    assert load_tokenizer(tmp_path / "run/last").files() == first.tokenizer.files()


@pytest.mark.slow
def test_after_span_corruption_a_model_reads_and_writes_sentinels(tmp_path):
    settings = {"corpus": DEMO / "corpus.txt", "objective": "span-corruption", "batch_size": 4, "gpus": "none"}
    best = pretrain(model="tiny", **settings, max_steps=30, learning_rate=3e-3, output=tmp_path / "run").best
    assert load_model(best).generate("茶树<extra_id_0>气候", max_length=4).startswith("<extra_id_0>")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["flan", "words"])
def test_a_saved_models_example_reads_and_writes_the_new_tokens(tmp_path, request, name):
    tokenizer = adapt_tokenizer(request.getfixturevalue(name), [("a", "a {b}\nc")], add_token=["<sep>"])
    checkpoint, texts = small_checkpoint(tokenizer), ["a {b}\nc<sep> 1000000", "d"]
    checkpoint.tensors["output"][-4:] *= 5
    model, output = saved(checkpoint, tmp_path / "model"), tmp_path / "served"
    limits = ["--max-length", 6, "--max-source-length", 16]
    cli(
        "export",
        "--model",
        model,
        "--format",
        "saved-model",
        "--output",
        output,
        *limits,
        env={"KERAS_BACKEND": "tensorflow"},
    )
    served = subprocess.run([sys.executable, output / "serve.py", *texts], capture_output=True, text=True)
    expected = load_model(model).generate(texts, max_length=6, max_source_length=16, restore=False)
    assert served.stdout == "\n".join(expected) + "\n", served.stderr
    assert any(token in "".join(expected) for token in ("{", "}", "\n", "<sep>"))


def test_accents_that_stand_apart_from_their_letters_get_the_same_tokens(pieces):
    import unicodedata

    from t5_finetune import adapt_tokenizer

    target, found = "The library opens for Zoë Núñez in March", []
    for form in ("NFC", "NFD"):
        typed = unicodedata.normalize(form, target)
        tokenizer = adapt_tokenizer(pieces, [("The library opens in March", typed)], max_unknown=1)
        assert tokenizer.decode(tokenizer.encode(typed)) == target
        found.append((tokenizer.vocab_size, tokenizer.encode(typed)))
    assert found[0] == found[1]
