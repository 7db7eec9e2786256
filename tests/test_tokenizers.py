import json
import pickle
import random

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from support import DEMO, FIXTURES, originals, read_lines, reference, shared
from tokenizers import normalizers

from t5_finetune import UserError, load_pairs, load_tokenizer
from t5_finetune.text.pseudo_summary import _chinese_pieces
from t5_finetune.text.tokenizers.adapt import adapt_tokenizer
from t5_finetune.text.tokenizers.word_piece import WordPiece


def test_the_originals_ids_on_its_vocabulary():
    tokenizer = load_tokenizer(shared("data/tokenizers/t5_pegasus_vocab.txt"))
    rows = read_lines(shared("reference/wordpiece_ids.jsonl"))
    assert len(rows) == 362 and [tokenizer.encode(row["text"]) for row in rows] == [row["ids"] for row in rows]
    together = tokenizer.ids_of_all([row["text"] for row in rows])
    assert [ids.tolist() for ids in together] == [row["ids"][1:-1] for row in rows]


def test_bert4keras_ids_and_pieces_on_stored_texts():
    tokenizer = load_tokenizer(FIXTURES / "t5-pegasus/vocab.txt")
    rows = read_lines(FIXTURES / "t5-pegasus/texts.jsonl")
    assert len(rows) > 100
    for row in rows:
        assert tokenizer.encode(row["text"]) == row["ids"], repr(row["text"])
        assert list(_chinese_pieces(row["text"])) == row["pieces"], repr(row["text"])


@pytest.mark.slow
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
        assert not set(tokenizer.encode(text)) & set(tokenizer.sentinel_ids)
        for version in (tokenizer, tokenizer.extended(["_"], ["<extra"], sentinels=True)):
            assert pickle.loads(pickle.dumps(version)).encode(text) == version.encode(text)


def test_a_lone_surrogate_is_a_clear_error(pieces, words):
    for tokenizer in (pieces, words, pieces.extended([], [], True)):
        with pytest.raises(UserError, match=r"U\+D83D, a lone surrogate"):
            tokenizer.encode("a \ud83d b")


def test_a_tokenizer_json_by_itself_keeps_its_normalizer(tmp_path):
    built = tokenizers.Tokenizer(tokenizers.models.Unigram())
    built.normalizer = normalizers.Sequence([normalizers.NFKC(), normalizers.Lowercase()])
    built.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    settings = {"special_tokens": ["<pad>", "</s>", "<unk>"], "unk_token": "<unk>", "show_progress": False}
    sources = [source for source, _ in load_pairs(DEMO / "train.tsv")]
    built.train_from_iterator(sources, tokenizers.trainers.UnigramTrainer(vocab_size=500, **settings))
    built.save(str(tmp_path / "tokenizer.json"))
    for text in ["Boats Sail North", "\uff42\uff4f\uff41\uff54"]:
        assert load_tokenizer(tmp_path).encode(text) == [*built.encode(text).ids, 1]


def test_t5_smalls_spaces_are_cleaned_up_unless_the_targets_have_them():
    tokenizer, text = load_tokenizer("google-t5/t5-small"), "the bridge is closed . it opens in May ."
    assert tokenizer.decode(tokenizer.encode(text)) == "the bridge is closed. it opens in May."
    assert adapt_tokenizer(tokenizer, [("a bridge", text)]).decode(tokenizer.encode(text)) == text
