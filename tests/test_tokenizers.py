import json
import pickle
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import DEMO, originals, read_lines, reference, shared

from t5_finetune import load_pairs, load_tokenizer
from t5_finetune.text.pseudo_summary import _chinese_pieces
from t5_finetune.text.tokenizers.word_piece import WordPiece


def test_the_originals_ids_on_its_vocabulary():
    tokenizer = load_tokenizer(shared("data/tokenizers/t5_pegasus_vocab.txt"))
    rows = read_lines(shared("reference/wordpiece_ids.jsonl"))
    assert len(rows) == 362 and [tokenizer.encode(row["text"]) for row in rows] == [row["ids"] for row in rows]
    together = tokenizer.ids_of_all([row["text"] for row in rows])
    assert [ids.tolist() for ids in together] == [row["ids"][1:-1] for row in rows]


def test_odd_texts_tokenize_and_split_as_in_bert4keras(tmp_path, words):
    extra = ["c++", "1.5", "α", "##β", "β", "ｗ", "##ｅ", "ᄒ", "##ᅡ", "か", "㐀", "a-b", "t恤", "5%", "_", "+"]
    tokenizer = WordPiece(words.data + "".join(f"\n{token}" for token in extra).encode())
    tokenizer.save(tmp_path)
    parts = [
        *"aZ19 .-_+%&#。。，\n\r\t\0\x1c\x85\u200b\u3000\ufffd\u2028İéΣαβ한がＷｅ㐀鿖𠀀😀“",
        "C++",
        "T恤",
        "1.5",
        "Web",
    ]
    parts += ["ing", "基于", "网络", "茶树喜欢温暖湿润的气候", "[CLS]", "##", "\r\n", "a" * 201]
    draw = random.Random(0)
    texts = ["".join(draw.choices(parts, k=draw.randint(0, 40))) for _ in range(3000)]
    (tmp_path / "texts.json").write_text(json.dumps(texts))
    reference("original_tokenizer.py", *(tmp_path / n for n in ("vocab.txt", "texts.json", "out.json")), **originals())
    together = tokenizer.wrap_all(tokenizer.ids_of_all(texts))
    for text, own, (ids, pieces) in zip(texts, together, json.loads((tmp_path / "out.json").read_text()), strict=True):
        assert tokenizer.encode(text) == own.tolist() == ids, repr(text)
        assert list(_chinese_pieces(text)) == pieces, repr(text)


@given(st.text(), st.text(), st.integers(3, 20))
def test_any_text_encodes_within_its_limit_and_decodes(pieces, words, text, source, limit):
    for tokenizer in (pieces, words):
        whole, cut = tokenizer.encode(text), tokenizer.encode(text, limit)
        assert cut == [*whole[:-1][: limit - 1], tokenizer.end_id]
        assert all(0 < number < tokenizer.vocab_size for number in whole) and whole.count(tokenizer.end_id) == 1
        assert not {"\ufffc", "⁇"} & (set(tokenizer.decode(whole, source)) - set(source))


@given(st.lists(st.text() | st.text("ab1 \0。网络研究基于茶𠀀"), max_size=5), st.none() | st.integers(3, 20))
def test_texts_encode_together_as_they_do_alone(pieces, words, texts, limit):
    for tokenizer in (pieces, words):
        together = tokenizer.wrap_all(tokenizer.ids_of_all(texts), limit)
        assert [ids.tolist() for ids in together] == [tokenizer.encode(text, limit) for text in texts]


def test_special_ids_come_from_the_tokenizer_and_survive_pickling(pieces, words):
    assert (words.start_id, words.end_id, words.encode("")) == (101, 102, [101, 102])
    assert (pieces.start_id, pieces.end_id, pieces.encode("")) == (0, 1, [1])
    text = (DEMO / "corpus.txt").read_text(encoding="utf-8")[:50] + " <extra_id_0>"
    for tokenizer in (pieces, words):
        assert pickle.loads(pickle.dumps(tokenizer)).encode(text) == tokenizer.encode(text)
        assert not set(tokenizer.encode(text)) & set(tokenizer.sentinel_ids)


@pytest.mark.parametrize(
    ("title", "source", "plain"),
    [
        ("基于Web 2.0的研究", "我们研究基于Web 2.0的网络", "基于web 2.0的研究"),
        ("MP3网络", "一种MP3算法", "mp 3网络"),
        ("基于“茶树”的研究", "研究“茶树”网络", "基于茶树的研究"),
        ("ＡＢ模型研究", "网络的ＡＢ模型", "模型研究"),
        ("Café网络", "the Café 研究", "cafe网络"),
    ],
)
def test_what_wordpiece_loses_is_restored_from_the_source(words, title, source, plain):
    assert words.decode(words.encode(title), source) == title
    assert words.decode(words.encode(title)).replace(" ", "") == plain.replace(" ", "")


def test_sentencepieces_commas_get_their_width_back(pieces):
    ids = pieces.encode("茶树，水稻")
    assert (pieces.decode(ids), pieces.decode(ids, "种茶树，水稻")) == ("茶树,水稻", "茶树，水稻")
    assert pieces.decode(pieces.encode("The library, open"), "THE LIBRARY") == "The library, open"


def test_most_real_titles_come_back_unchanged():
    tokenizer = load_tokenizer(shared("data/tokenizers/t5_pegasus_vocab.txt"))
    pairs = load_pairs(shared("data/csl_prompted/dev.tsv"), 1, 2)
    assert sum(tokenizer.decode(tokenizer.encode(title), source) == title for source, title in pairs) >= 920
