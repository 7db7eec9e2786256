import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import DEMO, shared

from t5_finetune import load_pairs, load_tokenizer
from t5_finetune.text.tokenizers import kinds
from t5_finetune.text.tokenizers.adapt import adapt_tokenizer
from t5_finetune.text.tokenizers.sentence_piece import SentencePiece

# Model-written.
TO_ENGLISH = [
    ("你好，你今天怎么样？", "Hello, how are you today?"),
    ("汤姆（我的猫）很胖，对吗？", "Tom (my cat) is fat, right?"),
    ("注意：会议十点半开始，共有一千人！", "Note: the meeting starts at 10:30, with 1,000 people!"),
    ("会议在10：30开始（2024年）。", "The meeting starts at 10:30 (2024)."),
    ("２０２４年的第２届比赛", "The 2nd contest, in 2024"),
    ("他说：“OK，Tom！”", "He said: OK, Tom!"),
    ("房间有90m²，住2人。", "The room has 90 square metres, for 2 people."),
]
WIDE_TITLES = [
    ("明天有雨", "明天下雨，带伞！"),
    ("比赛结果", "主队获胜：比分3:1"),
    ("春茶", "春茶上市（附价格），销量……"),
    ("秋茶", "秋茶减产，价格……"),
]


@pytest.fixture(scope="module")
def mixed():
    texts = [text for pair in (*TO_ENGLISH, *WIDE_TITLES, *load_pairs(DEMO / "train.tsv")) for text in pair]
    return SentencePiece.train([*texts, "面积室住宅今天下雨了我们不出门气好种茶树水稻;"], 600)


def restored(tokenizer, source, target):
    return tokenizer.decode(tokenizer.encode(target), source)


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
    assert restored(words, source, title) == title
    assert words.decode(words.encode(title)).replace(" ", "") == plain.replace(" ", "")


def test_right_outputs_are_left_alone_with_and_without_training(mixed):
    for tokenizer in (mixed, adapt_tokenizer(mixed, TO_ENGLISH), adapt_tokenizer(mixed, WIDE_TITLES)):
        for source, target in [*TO_ENGLISH, ("面积90m²", "2室住宅"), ("２０２４年春茶", "2024年春茶")]:
            assert restored(tokenizer, source, target) == target


def test_without_training_a_mark_needs_its_neighbours_in_the_source(mixed):
    assert restored(mixed, "春天，茶农", "茶树,水稻") == "茶树,水稻"
    assert restored(mixed, "种茶树，水稻", "茶树，水稻") == "茶树，水稻"
    assert restored(mixed, "面积90m²", "90m²住宅") == "90m²住宅"


def test_the_targets_teach_the_width_of_marks_and_it_is_saved(mixed):
    wide = kinds.from_files(kinds.to_files(adapt_tokenizer(mixed, WIDE_TITLES)))
    for target in ("今天下雨了，我们不出门！", "下雨了？比分2:0……", "住宅（2室）"):
        assert restored(wide, "天气不好", target) == target != restored(mixed, "天气不好", target)
    assert wide.fingerprint == mixed.fingerprint and wide.decode(wide.encode("下雨，带伞")) == "下雨,带伞"
    narrow = adapt_tokenizer(mixed, [("种茶树，水稻", "茶树,水稻"), ("面积90m²", "90m²")] * 4)
    assert restored(narrow, "今天下雨了，我们不出门", "下雨了,我们") == "下雨了,我们"


@given(st.text("ab A1,，（)²\n茶树", max_size=12), st.text("ab A1,，(）²茶树", max_size=12))
def test_restoring_changes_only_what_tokenizing_cannot_tell_apart(mixed, text, source):
    ids = [number for number in mixed.encode(text) if number != mixed.unknown_id]
    assert mixed.encode(mixed.decode(ids, source)) == mixed.encode(mixed.decode(ids))


@pytest.mark.parametrize("name", ["t5_pegasus_vocab.txt", "sentencepiece_cn.model"])
def test_real_titles_come_back_whole_and_none_is_spoiled(name):
    untrained = load_tokenizer(shared(f"data/tokenizers/{name}"))
    training, dev = (load_pairs(shared(f"data/csl/{split}.tsv")) for split in ("train", "dev"))
    others = load_pairs(shared("data/csl_prompted/dev.tsv"), 1, 2)
    trained = adapt_tokenizer(untrained, training)
    for tokenizer in (untrained, trained):
        right = [
            pair for pair in (*dev, *others, *TO_ENGLISH) if tokenizer.decode(tokenizer.encode(pair[1])) == pair[1]
        ]
        spoiled = [target for source, target in right if restored(tokenizer, source, target) != target]
        assert len(right) > 1000 and len(spoiled) <= len(right) / 1000, spoiled
    for pairs in (dev, others):
        assert sum(restored(trained, source, target) == target for source, target in pairs) >= 0.95 * len(pairs)
