import gzip
import json
from collections import Counter
from itertools import islice, takewhile

import numpy as np
import pandas
import pytest
from hypothesis import given
from hypothesis import strategies as st
from rapidfuzz.distance import LCSseq
from support import DEMO, FIXTURES, read_lines, shared

from t5_finetune import UserError, load_pairs, pseudo_summaries, write_pseudo_summaries
from t5_finetune.cli.main import run
from t5_finetune.feed import corpus_feed
from t5_finetune.feed.encoded import Encoder
from t5_finetune.settings.data import CorpusReading
from t5_finetune.text.pseudo_summary import select
from t5_finetune.text.reading.corpus import Corpus
from t5_finetune.text.span_corruption import corrupt

PASSAGES = (DEMO / "corpus.txt").read_text(encoding="utf-8").splitlines()
DOCUMENTS = [f"{number}{PASSAGES[number % 20]}" for number in range(90)]


def test_the_originals_pairs_of_our_own_texts():
    rows = json.loads((FIXTURES / "originals/text.json").read_bytes())["documents"]
    assert [len(row["pairs"]) for row in rows] == [1, 1, 1, 2, 0, 1]
    assert [pseudo_summaries(row["text"]) for row in rows] == [list(map(tuple, row["pairs"])) for row in rows]


def test_the_originals_pairs():
    rows = read_lines(shared("reference/pseudo_summaries.jsonl"))
    assert len(rows) == 100
    assert [pseudo_summaries(row["text"]) for row in rows] == [list(map(tuple, row["pairs"])) for row in rows]


@given(st.lists(st.text("abc\0茶𠀀", max_size=9), min_size=3, max_size=14))
def test_the_pruned_search_equals_trying_every_piece(pieces):
    def sides(chosen):
        return ["".join(p for i, p in enumerate(pieces) if (i in chosen) == wanted) for wanted in (False, True)]

    chosen = set()
    while not chosen or (len(chosen) < len(pieces) - 1 and len(sides(chosen)[1]) <= len(sides(chosen)[0]) / 4):
        rest = [i for i in range(len(pieces)) if i not in chosen]
        chosen.add(max(rest, key=lambda i: LCSseq.similarity(*sides(chosen | {i}))))
    assert select(pieces, pieces) == chosen


def test_other_scripts_split_at_their_own_sentence_ends():
    sentences = [
        "Dr. Lee paid 3.5 dollars.",
        "Rain fell on the town and the river rose!",
        "The town slept.",
        "The river rose?",
    ]
    assert pseudo_summaries(" ".join(sentences)) == [(" ".join(sentences[:1] + sentences[2:]), sentences[1])]
    ((source, target),) = pseudo_summaries("यह नदी है। वह नदी बड़ी है। आज बारिश हुई। हम घर गए।")
    assert target.endswith("।") and (source + target).count("।") == 4


@pytest.mark.parametrize(
    ("document", "some"),
    [
        ("茶" * 1_000_000, False),
        ("茶。" * 50_000, True),
        ("茶" + ("\n" + " " * 40) * 20_000 + "。树", False),
        ("A b. " * 20_000, True),
        (("茶" * 300_000 + "。") * 3, True),
    ],
    ids=["no separator", "tiny pieces", "empty pieces", "tiny sentences", "huge pieces"],
)
def test_degenerate_documents_give_bounded_pairs(document, some):
    pairs = pseudo_summaries(document)
    assert bool(pairs) == some and all(len(source + target) <= 3 * 4096 for source, target in pairs)


@given(st.integers(0, 19), st.integers(8, 60), st.integers(4, 20))
def test_span_corruption_fits_and_can_be_undone(words, number, source_limit, target_limit):
    restored = []
    for source, target in corrupt(PASSAGES[number], words, source_limit, target_limit, np.random.default_rng(number)):
        assert len(source) <= source_limit and len(target) <= target_limit
        spans = {}
        for token in target[1:-1]:
            if token in words.sentinel_ids:
                span = spans[token] = []
            else:
                span.append(token)
        assert spans and all(spans.values())
        restored += [token for kept in source[1:-1] for token in spans.get(kept, [kept])]
    whole = words.ids(PASSAGES[number])
    assert restored == whole[: len(restored)] and len(whole) - len(restored) < 8


@pytest.fixture
def corpus(tmp_path):
    (tmp_path / "deep").mkdir()
    (tmp_path / "a.jsonl").write_text("".join(json.dumps({"id": 1, "Text": text}) + "\n" for text in DOCUMENTS[:30]))
    (tmp_path / "b.txt").write_text("\n\n".join(DOCUMENTS[30:60]), encoding="utf-16", newline="\r\n")
    (tmp_path / "deep/c.txt.gz").write_bytes(gzip.compress("\n".join(DOCUMENTS[60:]).encode("gbk")))
    return Corpus([str(tmp_path)], CorpusReading())


def test_files_folders_globs_and_gzip_stream_from_any_window(corpus, tmp_path):
    windows = list(corpus.windows(1500))
    assert [document for window in windows for document in window.documents] == DOCUMENTS and len(windows) > 9
    for number, window in enumerate(windows):
        assert [w.documents for w in corpus.windows(1500, None, window.place)] == [
            w.documents for w in windows[number:]
        ]
    globbed = Corpus([str(tmp_path / "**/*.txt*")], CorpusReading())
    assert [file.path.name for file in globbed.files] == ["b.txt", "c.txt.gz"]
    (tmp_path / "a.jsonl").write_text('{"text": "one"}\n{"text"\n')
    with pytest.raises(UserError, match=r"a.jsonl, line 2"):
        list(corpus.windows(1500))


@pytest.mark.parametrize("objective", ["pseudo-summary", "span-corruption"])
def test_an_epoch_is_the_shuffled_corpus_without_validation_and_resumes_anywhere(corpus, words, monkeypatch, objective):
    for name, value in {"WINDOW_CHARACTERS": 5000, "TASK_CHARACTERS": 400, "GROUP_TASKS": 3}.items():
        monkeypatch.setattr(corpus_feed, name, value)
    feed = corpus_feed.CorpusFeed(corpus, corpus_feed.Objective(objective, Encoder(words, "", 384, 128)), 7, 0, 0)

    def flat(updates):
        return [(*source, *target) for update in updates for source, target in update.examples]

    updates = list(takewhile(lambda update: update.epochs <= 2, feed.updates(None)))
    first, second = flat(updates[: len(updates) // 2]), flat(updates[len(updates) // 2 :])
    assert [update.epochs for update in updates if update.epochs % 1 == 0] == [1, 2] and first != second
    assert len(first) == len(second) == len(DOCUMENTS) - len(feed.validation) < len(DOCUMENTS)
    if objective == "pseudo-summary":
        every = [(*words.encode(a), *words.encode(b)) for document in DOCUMENTS for a, b in pseudo_summaries(document)]
        assert Counter(first + [(*a, *b) for a, b in feed.validation]) == Counter(every)
    for number, update in enumerate(updates[:-3], 1):
        resumed = islice(feed.updates(json.loads(json.dumps(update.position))), 3)
        assert flat(resumed) == flat(updates[number : number + 3])


def test_the_command_writes_the_pairs_in_order_with_workers_too(tmp_path, monkeypatch):
    monkeypatch.setattr("t5_finetune.jobs.pseudo_summaries.TASK_CHARACTERS", 500)
    monkeypatch.setattr(corpus_feed, "TASK_CHARACTERS", 500)
    arguments = ["pseudo-summaries", "--corpus", str(DEMO / "corpus.txt"), "--output", str(tmp_path / "pairs.jsonl")]
    assert run([*arguments, "--workers", "2"]) == 0
    assert load_pairs(tmp_path / "pairs.jsonl") == [pair for text in PASSAGES for pair in pseudo_summaries(text)]
    assert run(arguments) == 2


def documents_of(path, **options):
    return [text for window in Corpus([str(path)], CorpusReading(**options)).windows(1500) for text in window.documents]


def test_a_stray_blank_line_merges_no_documents_and_real_paragraphs_stay_whole(tmp_path):
    path = tmp_path / "corpus.txt"
    path.write_text("\n".join([*PASSAGES[:7], "", *PASSAGES[7:]]), encoding="utf-8")
    assert documents_of(path) == PASSAGES and "a document a line" in Corpus([str(path)], CorpusReading()).describe()
    for documents in [text.replace("。", "。\n").strip() for text in PASSAGES], ["\n".join(PASSAGES[:3])] * 5:
        path.write_text("\n\n".join(documents), encoding="utf-8")
        assert documents_of(path) == documents


@pytest.mark.parametrize("name", ["corpus.txt", "corpus.jsonl"])
def test_a_bad_byte_is_named_by_its_line_and_can_be_skipped(tmp_path, name):
    lines = [text if name == "corpus.txt" else json.dumps({"text": text}, ensure_ascii=False) for text in DOCUMENTS]
    data = [line.encode() for line in lines]
    data[70] = data[70][:30] + b"\xff" + data[70][30:]
    (tmp_path / name).write_bytes(b"\n".join(data))
    with pytest.raises(UserError, match="line 71: some bytes are not text"):
        documents_of(tmp_path / name, encoding="utf-8")
    assert documents_of(tmp_path / name, encoding="utf-8", skip_bad_rows=True) == DOCUMENTS[:70] + DOCUMENTS[71:]


def test_python_gets_the_pairs_of_a_data_frame_and_gzip_output_is_gzip(tmp_path):
    expected = [pair for text in PASSAGES for pair in pseudo_summaries(text)]
    frame = pandas.DataFrame({"id": range(20), "text": PASSAGES})
    assert list(write_pseudo_summaries(corpus=frame).pairs) == expected
    written = write_pseudo_summaries(corpus=DEMO / "corpus.txt", output=tmp_path / "pairs.jsonl.gz")
    assert gzip.decompress(written.output.read_bytes()).count(b"\n") == written.count == len(expected)
