"""Each family of T5, in its published layout, against Transformers."""

import json
import random
from dataclasses import replace

import numpy as np
import pytest
import regex
from support import DEMO, ROOT, needs, placed, reference, saved, small_checkpoint

from t5_finetune import DataGenerator, UserError, load_pairs, load_tokenizer
from t5_finetune.cli.main import run
from t5_finetune.settings.decoding import Decoding
from t5_finetune.settings.loading import Loading
from t5_finetune.text.tokenizers.adapt import adapt_tokenizer
from t5_finetune.text.tokenizers.word_piece import WordPiece
from t5_finetune.weights import huggingface, vocabulary
from t5_finetune.weights.load import load_checkpoint

pytestmark = needs("transformers")

FAMILIES = [
    *("t5", "flan-t5", "added-tokens", "mt5", "umt5", "umt5-spiece", "byt5", "codet5", "madlad", "bpe", "lower-case"),
    *("uer", "randeng", "randeng-char", "mengzi", "promptclue", "chatyuan"),
]
QUICK = ("umt5", "madlad", "randeng-char")  # a bias in every layer; padding that is not 0; a vocab.txt with start id 0
PAIRS = load_pairs(DEMO / "train.tsv")
SOURCES = ["The library will open on Sundays.", "New bus lines", "The council voted to repair the old bridge in May."]
TARGETS = ['{"name": "nunez",\n  "size": "<9 ☃"}', "first line\nsecond <sep> line\tend"]
ODD_PARTS = [
    *"aZ09 .,?!'-_{}<>#+，。（）\n\r\t\0\x7f\x85\xa0\u200b\u3000\u0301\ufffd▁İéñΣмир한がＷ²ﬁ℃茶树𠀀😀",
    *("</s>", "<pad>", "<unk>", "<s>", "<mask>", "<extra_id_0>", " <extra_id_1> ", "extra0", "[SEP]", "[unused1]"),
    *("<mark>", "<hl>", "<sep>", "New York", "<2en>", "<0x41>", "  ", " n't", " the ", "0000000", "......", "C++"),
]


def real_texts():
    """1,000 abstracts where the public data is at hand, and otherwise the demo's texts."""
    data = ROOT.parent / "shared/data"
    if not data.exists():
        return [text for pair in PAIRS for text in pair] + (DEMO / "corpus.txt").read_text("utf-8").splitlines()
    english = load_pairs(data / "scitldr/dev.jsonl", "source", "title")[:500]
    return [source for source, _ in [*english, *load_pairs(data / "csl/train.tsv")[:500]]]


def odd_texts():
    draw = random.Random(0)
    texts = ["".join(draw.choices(ODD_PARTS, k=draw.randint(0, 12))) for _ in range(600)]
    return texts + ["".join(chr(draw.randrange(0x3200)) for _ in range(8)) for _ in range(200)]


REAL = real_texts()
COMPARED = [*REAL, *odd_texts()]


def described(folder, *arguments):
    training = [*REAL[::20], *(text for pair in PAIRS for text in pair), (DEMO / "corpus.txt").read_text("utf-8")[:900]]
    (folder / "texts.json").write_text(json.dumps({"training": training, "compared": COMPARED, "sources": SOURCES}))
    reference("transformers_families.py", folder, *arguments, TOKENIZERS_PARALLELISM="false")
    return folder


@pytest.fixture(scope="module")
def families(tmp_path_factory):
    return described(tmp_path_factory.mktemp("families"))


def expected_of(folder, name):
    return json.loads((folder / f"{name}.json").read_text())


def assert_same_outputs(checkpoint, expected):
    model, tokenizer = placed(checkpoint), checkpoint.tokenizer
    logits = model.logits(expected["source"], expected["outputs"])[:, :, :300]
    np.testing.assert_allclose(logits, expected["logits"], atol=1e-4, rtol=0)
    sources, decoding = list(map(tokenizer.encode, SOURCES)), checkpoint.decoding.changed({"max_length": 6})
    outputs = [best for best, *_ in model.predictor.generate_ids(sources, tokenizer, decoding)]
    assert outputs == [ids[1 : [*ids, tokenizer.end_id].index(tokenizer.end_id)] for ids in expected["outputs"]]


@pytest.mark.parametrize("name", FAMILIES)
def test_ids_and_text_equal_transformers(families, name):
    tokenizer, expected = load_tokenizer(families / name), expected_of(families, name)
    for text, ids, decoded in zip(COMPARED, expected["ids"], expected["texts"], strict=True):
        ours = tokenizer.encode(text)
        if name == "madlad" and "<unk>" not in text:  # T5Tokenizer gives unknown characters id 2, here the end token
            ours = [2 if number == tokenizer.unknown_id else number for number in ours]
        elif name == "madlad":
            continue
        assert ours == ids, repr(text)
        if not tokenizer.uses_sentinels(ids):
            assert tokenizer.decode(ids) == decoded, repr(text)


@pytest.mark.parametrize(
    "name", [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in FAMILIES]
)
def test_logits_and_outputs_equal_transformers(families, name):
    assert_same_outputs(load_checkpoint(families / name, Loading()), expected_of(families, name))


def test_special_ids_and_sentinels_of_each_family(families):
    def found(name):
        checkpoint = load_checkpoint(families / name, Loading())
        config, tokenizer = checkpoint.config, checkpoint.tokenizer
        return (
            config.start_id,
            config.pad_id,
            config.end_id,
            tokenizer.unknown_id,
            next(iter(tokenizer.sentinels), None),
        )

    assert found("madlad") == (0, 1, 2, 0, None)
    assert found("codet5") == (0, 0, 2, 3, "<extra_id_0>")
    assert found("uer") == (101, 0, 102, 100, "extra0")
    assert found("randeng-char") == (0, 0, 102, 100, "<extra_id_0>")
    assert found("mt5") == found("byt5") == found("mengzi") == (0, 0, 1, 2, "<extra_id_0>")
    uer = load_tokenizer(families / "uer")
    assert uer.unwritten(uer.vocab_size)[uer.sentinel_ids].all() and uer.encode("extra0")[1] == uer.sentinel_ids[0]


def test_added_tokens_may_be_generated(families):
    tokenizer = load_checkpoint(families / "added-tokens", Loading()).tokenizer
    assert tokenizer.vocab_size > 34_000 and not tokenizer.unwritten(tokenizer.vocab_size)[32_100:].any()
    assert tokenizer.ids("<mark>") == [32_102]


def adapted(folder):
    """As a run starts it."""
    pairs = [*PAIRS[:8], *(("the source", target) for target in TARGETS)]
    tokenizer = adapt_tokenizer(load_tokenizer(folder), pairs, add_token=["<sep>"])
    return load_checkpoint(folder, Loading(), tokenizer=tokenizer), pairs


@pytest.mark.parametrize("name", FAMILIES)
def test_new_tokens_let_targets_come_back_and_move_no_other_id(families, name):
    old, new = load_tokenizer(families / name), adapted(families / name)[0].tokenizer
    for target in TARGETS:
        back = new.decode(new.encode(target), "the source")
        if name in ("uer", "randeng-char", "added-tokens"):  # WordPiece drops spaces, and an added "{" brings one
            back, target = back.replace(" ", ""), target.replace(" ", "")
        assert back == target
    assert sum(number >= old.vocab_size for number in new.ids("a<sep>b")) == 1
    assert [new.encode(text) for text in SOURCES] == [old.encode(text) for text in SOURCES]


@pytest.mark.parametrize("name", [name for name in FAMILIES if name != "byt5"])
def test_pruning_keeps_the_texts_tokens_and_their_rows(families, name):
    old, pairs = adapted(families / name)
    texts = [text for pair in pairs for text in pair]
    new = vocabulary.prune(old, vocabulary.needed_ids(old, texts))
    assert new.config.vocab_size == new.tokenizer.vocab_size < old.tokenizer.vocab_size - 100
    for text in texts:
        before, after = ([model.config.start_id, *model.tokenizer.encode(text)] for model in (old, new))
        assert np.array_equal(old.tensors["embedding"][before], new.tensors["embedding"][after])
        assert old.tokenizer.decode(before) == new.tokenizer.decode(after)
    assert len(new.tokenizer.sentinel_ids) == len(old.tokenizer.sentinel_ids)


def test_bytes_cannot_be_pruned(families):
    with pytest.raises(UserError, match="reads bytes"):
        vocabulary.needed_ids(load_checkpoint(families / "byt5", Loading()), ["text"])


@pytest.fixture(scope="module")
def exports(families, tmp_path_factory, pieces, words):
    """Each family as it was published, and after a few updates with new tokens; and our two other tokenizers."""
    folder, checkpoints, encoders = tmp_path_factory.mktemp("exports"), {}, {}
    for name in FAMILIES:
        checkpoints[name] = load_checkpoint(families / name, Loading())
        start, pairs = adapted(families / name)
        if name in ("t5", "umt5", "byt5", "codet5", "madlad", "uer", "randeng-char", "mengzi"):
            model = placed(start, train=True, learning_rate=0.01, dropout=0)
            losses = model.fit(DataGenerator(pairs, start.tokenizer, 24, 24), epochs=3, verbose=0).history["loss"]
            assert losses[-1] < losses[0], name
            start = model.checkpoint()
        checkpoints[f"{name}-tuned"] = start
    for name, tokenizer in (("sentencepiece", pieces), ("t5-pegasus", words)):
        checkpoints[name] = small_checkpoint(tokenizer)
        checkpoints[f"{name}-tuned"], _ = adapted(saved(checkpoints[name], tmp_path_factory.mktemp(name)))
    for name, checkpoint in checkpoints.items():
        (folder / name).mkdir()
        encoders[name] = huggingface.write(replace(checkpoint, decoding=Decoding(max_length=6)), folder / name)
    return described(folder, "describe"), checkpoints, encoders


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [f"{name}{state}" for name in (*FAMILIES, "sentencepiece") for state in ("", "-tuned")]
)
def test_an_export_gives_our_ids_and_text_and_reads_back(exports, name):
    folder, checkpoints, encoders = exports
    tokenizer, expected = checkpoints[name].tokenizer, expected_of(folder, name)
    assert [encoders[name](text) for text in COMPARED] == expected["ids"]
    for text, ids, decoded in zip(COMPARED, expected["ids"], expected["texts"], strict=True):
        if name in ("madlad", "sentencepiece") and tokenizer.encode(text) != ids:
            # What `export` reports: a tie between the same pieces, settled the other way; and combining marks,
            # which the tokenizers library normalizes together with the character before them.
            assert sorted(tokenizer.encode(text)) == sorted(ids) or regex.search(r"\p{M}", text), repr(text)
        else:
            assert tokenizer.encode(text) == ids, repr(text)
        if not tokenizer.uses_sentinels(ids) and tokenizer.unknown_id not in ids:
            assert tokenizer.decode(ids) == decoded, repr(text)
    assert load_checkpoint(folder / name, Loading()).tokenizer.files() == tokenizer.files()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["t5", "umt5", "byt5", "codet5", "madlad", "uer", "randeng-char", "mengzi"])
def test_a_tuned_export_gives_our_logits_and_outputs(exports, name):
    folder, checkpoints, _ = exports
    assert_same_outputs(checkpoints[f"{name}-tuned"], expected_of(folder, f"{name}-tuned"))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["t5-pegasus", "t5-pegasus-tuned"])
def test_t5_pegasus_is_exact_with_its_code_and_its_differences_are_known_without(exports, name):
    folder, checkpoints, encoders = exports
    tokenizer, expected = checkpoints[name].tokenizer, expected_of(folder, name)
    ids = list(map(tokenizer.encode, COMPARED))
    assert ids == expected["exact_ids"] and list(map(tokenizer.decode, ids)) == expected["exact_texts"]
    assert [encoders[name](text) for text in COMPARED] == expected["ids"]


def test_roformers_tokenizer_is_made_to_cut_unlisted_words_at_their_symbols(tmp_path, words):
    tokenizer = WordPiece(words.data + b"\n+\n#\n+1")
    encode = huggingface.write(small_checkpoint(tokenizer), tmp_path)
    assert encode("基于C++、C#的研究") == tokenizer.encode("基于C++、C#的研究")


def test_export_says_the_share_of_texts_that_differ(tmp_path, words, capsys):
    model = saved(small_checkpoint(words), tmp_path / "model")
    (tmp_path / "pairs.tsv").write_text("source\ttarget\n网络\ue383研究\t网络\n基于web\t研究\n", encoding="utf-8")
    arguments = ["--model", model, "--output", tmp_path / "out", "--data", tmp_path / "pairs.tsv"]
    assert run(["export", "--format", "huggingface", *map(str, arguments)]) == 0
    assert "other ids than the model's on 1 of 4 texts (25.00%)" in capsys.readouterr().out
