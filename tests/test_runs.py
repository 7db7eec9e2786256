"""Whole runs from Python: several tasks, what a model hands on, and the user's files."""

import gzip
import json
import os
import shutil
import stat
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np
import pandas
import pytest
from support import DEMO, read_lines, saved, small_checkpoint

import t5_finetune
from t5_finetune import UserError, compare, evaluate, finetune, generate, load_pairs, pretrain
from t5_finetune.cli.main import run as command
from t5_finetune.feed import corpus_feed
from t5_finetune.feed.encoded import Encoder, encode_files
from t5_finetune.feed.survey import hold_out
from t5_finetune.feed.updates import Ingredient, PairFeed
from t5_finetune.files import cache_folder, new_folder
from t5_finetune.jobs.catalog import JOBS
from t5_finetune.runs.folder import RunFolder
from t5_finetune.settings.data import Reading
from t5_finetune.settings.decoding import Decoding
from t5_finetune.text.reading import text_file
from t5_finetune.text.reading.pairs import PairFile
from t5_finetune.weights import native
from t5_finetune.workers import InOrder

NEWS = load_pairs(DEMO / "train.tsv")
MARKUP = "<img src=x>"
REVIEWS = pandas.DataFrame(
    {
        "id": range(24),
        "review": [f"{word} {n}" for n in range(12) for word in ("fine", "dull")],
        "label": ["good", "bad"] * 12,
    }
)
QUESTIONS = [
    {"id": n, "question": "Where?", "context": title, "answer": title.split()[0]}
    for n, (_, title) in enumerate(NEWS[:12])
]
QUICK = {
    "max_unknown": 0.5,
    "batch_size": 8,
    "max_source_length": 16,
    "max_target_length": 8,
    "precision": "float32",
    "log_every": 1,
}


@pytest.fixture(scope="module")
def base(tmp_path_factory, pieces):
    return saved(replace(small_checkpoint(pieces), decoding=Decoding(max_length=4)), tmp_path_factory.mktemp("base"))


@pytest.fixture(scope="module")
def mixed(base, tmp_path_factory):
    """Three tasks, from a file, a DataFrame and dictionaries; off the main thread, as a notebook's widget would."""
    folder = tmp_path_factory.mktemp("mixed")
    tasks = [
        {"path": DEMO / "valid.tsv", "task": MARKUP},
        {"path": REVIEWS, "task": "mood", "source_template": "mood: {review}", "weight": 2},
        {"path": QUESTIONS, "task": "quiz"},
    ]
    valid = [tasks[0], {"path": REVIEWS[:8], "task": "mood"}, {"path": QUESTIONS[:4], "task": "quiz"}]
    test = {"path": REVIEWS[:8].rename(columns={"review": "body", "label": "truth"}), "task": "mood"}
    keywords = QUICK | {"model": base, "train": tasks, "valid": valid, "test": test, "output": folder / "run"}
    keywords |= {"test_source_column": "body", "test_target_column": "truth", "prefix": "> "}
    with ThreadPoolExecutor() as thread:
        return thread.submit(finetune, **keywords, epochs=6, learning_rate=0.02, dropout=0, max_length=5).result()


def test_each_task_is_scored_by_its_own_figure_and_in_the_mean(mixed):
    tasks = mixed.scores["tasks"]
    assert {name: task["figure"] for name, task in tasks.items()} == {MARKUP: "rougeL", "mood": "exact", "quiz": "f1"}
    assert mixed.scores["score"] == pytest.approx(np.mean([task[task["figure"]] for task in tasks.values()]))
    assert mixed.scores["score"] == max(line.get("valid_score", 0) for line in mixed.metrics)
    assert mixed.step == 6 * 9 and tasks["mood"]["exact"] >= 50  # 8 + 2 * 24 + 12 pairs an epoch
    assert mixed.test["exact"] == tasks["mood"]["exact"] and mixed.best == mixed.folder / "best"
    assert read_lines(mixed.folder / "test_predictions.jsonl")[0]["source"] == "mood: fine 0"


def test_the_report_has_each_task_and_a_confusion_table(mixed):
    page = mixed.report.read_text(encoding="utf-8")
    assert f"exact {mixed.scores['tasks']['mood']['exact']:.2f}" in page and page.count("Confusion") == 1
    assert "Token accuracy" in page and MARKUP not in page and "&lt;img src=x&gt;" in page


def test_generate_and_evaluate_use_the_models_templates_and_carry_columns(mixed, tmp_path):
    found = generate(model=mixed.best, input=REVIEWS[:8], keep_column="id")
    expected = [row for row in read_lines(mixed.folder / "best_predictions.jsonl") if row["task"] == "mood"]
    assert found.rows == [
        {"source": r["source"], "prediction": r["prediction"], "id": n} for n, r in enumerate(expected)
    ]
    with pytest.raises(UserError, match="task='mood'"):
        generate(model=mixed.best, text="fine 0")
    scored = evaluate(predictions=found, data=REVIEWS[:8], target_column="label", source_column="review")
    assert scored.scores.values["exact"] == mixed.scores["tasks"]["mood"]["exact"]
    assert np.sum(scored.confusion.counts) == 8 and "A row for each reference" in str(scored)


def test_compare_pairs_rows_and_names_what_differs(mixed, tmp_path, capsys):
    other = shutil.copytree(mixed.folder, tmp_path / "other")
    rows = [row | {"prediction": row["references"][0]} for row in read_lines(other / "best_predictions.jsonl")]
    (other / "best_predictions.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows[::-1]))
    (other / "run.json").write_text((other / "run.json").read_text().replace('"seed": 0', '"seed": 5'))
    found = compare(mixed, other, output=tmp_path / "page.html")
    assert found.settings == {"seed": [0, 5]} and [table.rows for table in found.tables] == [8, 8, 4, 8]
    (first, _), (second, gain) = found.tables[0].scores["rougeL"]
    assert (first, second) == pytest.approx((mixed.scores["tasks"][MARKUP]["rougeL"], 100)) and gain.p_value < 0.01
    assert MARKUP not in found.page.read_text(encoding="utf-8")
    assert command(["compare", str(mixed.folder), str(other), "--output", str(found.page), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["tables"][3]["scores"]["exact"][1]["difference"]["p_value"] == 1
    found.page.write_text("my own page")
    with pytest.raises(UserError, match="already exists"):
        compare(mixed, other, output=found.page)


@pytest.mark.slow
def test_further_training_inherits_and_a_fall_leaves_the_start_as_the_best(mixed, tmp_path, capsys):
    start = shutil.copytree(mixed.best, tmp_path / "start")
    flipped = REVIEWS.assign(label="neither")
    keywords = {
        "train": flipped,
        "valid": REVIEWS,
        "keep_column": "id",
        "max_unknown": 0.5,
        "batch_size": 8,
        "precision": "float32",
    }
    keywords |= {"scorer": lambda prediction, references: prediction in references, "learning_rate": 0.05}
    run = finetune(model=start, **keywords, output=tmp_path / "run", max_steps=12, validate_first=True)
    assert run.best_step == 0
    assert "ends worse than it began: custom was" in capsys.readouterr().err and "ends worse" in run.report.read_text()
    before, after = native.read(start), native.read(run.best)
    np.testing.assert_array_equal(after.tensors["output"], before.tensors["output"])
    assert (after.input.prefix, after.input.max_source_length, after.input.max_target_length) == ("> ", 16, 8)
    assert after.input.source_template == "mood: {review}" and after.decoding == before.decoding
    assert [row["id"] for row in read_lines(run.folder / "predictions.jsonl")] == list(range(24))


@pytest.mark.slow
def test_a_run_resumes_from_its_folder_alone_and_leaves_the_users_files(base, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(base, "start")
    shutil.copy(DEMO / "train.tsv", "a.tsv")
    keywords = QUICK | {
        "model": "start",
        "train": ["a.tsv", DEMO / "valid.tsv"],
        "best_by": "loss",
        "learning_rate": 0.01,
    }
    unbroken = finetune(**keywords, max_steps=6, output="unbroken")
    first = finetune(**keywords, max_steps=2)
    mine = [first.folder / name / "mine/notes.txt" for name in ("best", "last", "tensorboard")]
    for path in mine:
        path.parent.mkdir()
        path.write_text("mine")
    shutil.rmtree("start")
    assert finetune(**keywords, max_steps=4, beams=2, save_every=1).folder == first.folder
    moved = first.folder.resolve()
    monkeypatch.chdir(DEMO)
    assert command(["finetune", "--output", str(moved), "--max-steps", "6"]) == 0
    monkeypatch.chdir(tmp_path)
    losses = [
        [line["loss"] for line in read_lines(run.folder / "metrics.jsonl") if "loss" in line]
        for run in (first, unbroken)
    ]
    np.testing.assert_allclose(*losses, rtol=1e-6)
    assert "best/ is step 6" in first.report.read_text() and [path.read_text() for path in mine] == ["mine"] * 3
    saved(small_checkpoint(t5_finetune.load_tokenizer(base), seed=1), Path("start"))
    assert finetune(**keywords, max_steps=6, output=moved).step == 6 and "has changed since" in capsys.readouterr().err
    assert finetune(**keywords, max_steps=1).folder != first.folder


@pytest.mark.slow
@pytest.mark.parametrize("remedy", ["mend", "skip"])
def test_pretraining_gets_past_a_bad_byte(base, tmp_path, monkeypatch, remedy):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(text_file, "_SAMPLE_BYTES", 4000)
    for module in ("feed.corpus_feed", "jobs.pretrain"):
        monkeypatch.setattr(f"t5_finetune.{module}.TASK_CHARACTERS", 1000)
    monkeypatch.setattr(corpus_feed, "WINDOW_CHARACTERS", 5000)
    monkeypatch.setattr("t5_finetune.text.tokenizers.adapt._SAMPLE_CHARACTERS", 2000)
    passages = (DEMO / "corpus.txt").read_bytes().splitlines()
    lines = [b"%d%s\n" % (number, passages[number % 20]) for number in range(100)]
    Path("corpus.txt").write_bytes(b"".join([*lines[:90], b"\xff", *lines[90:]]))
    keywords = QUICK | {"model": base, "corpus": "corpus.txt", "workers": 0}
    with pytest.raises(UserError, match=r"line 91: .*skip_bad_rows=True.* is saved"):
        pretrain(**keywords)
    (folder,) = Path("checkpoints").iterdir()
    before = read_lines(folder / "metrics.jsonl")
    if remedy == "mend":
        Path("corpus.txt").write_bytes(b"".join(lines[1:]))
        with pytest.raises(UserError, match="different run"):
            pretrain(**keywords, output=folder)
        Path("corpus.txt").write_bytes(b"".join(lines))
    run = pretrain(**keywords, skip_bad_rows=remedy == "skip")
    assert run.folder == folder and run.metrics[: len(before)] == before and run.metrics[-1]["epoch"] == 1


@pytest.mark.parametrize("record", ['{"name": "my experiment"}', '{"format_version": 1}', "[]", "not JSON"])
def test_a_folder_with_someone_elses_run_json_is_left_alone(base, tmp_path, record):
    (tmp_path / "run.json").write_text(record)
    with pytest.raises(UserError, match="not a run's"):
        finetune(model=base, train=NEWS, output=tmp_path)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("run.json", record)]


def test_saving_carries_the_users_files_along_even_from_a_damaged_checkpoint(pieces, tmp_path):
    folder, checkpoint = RunFolder(tmp_path), small_checkpoint(pieces)
    for step in range(3):
        folder.save_best(checkpoint)
        folder.save_last(checkpoint, {"state": np.zeros(1)}, {"step": step})
        for place in (folder.best, folder.last):
            (place / f"{step}.txt").write_text("mine")
    (folder.last / native.MANIFEST).write_text("")
    folder.go_back_to(folder.latest())
    assert folder.progress() == {"step": 1}
    for place in (folder.best, folder.last):
        assert sorted(path.name for path in place.glob("?.txt")) == ["0.txt", "1.txt", "2.txt"]


def test_a_private_folder_stays_private_and_a_users_folder_is_never_swept_as_a_cache(tmp_path, monkeypatch):
    (tmp_path / "private").mkdir(mode=0o700)
    with new_folder(tmp_path / "private") as folder:
        (folder / "file").touch()
    assert stat.S_IMODE((tmp_path / "private").stat().st_mode) == 0o700
    monkeypatch.setenv("T5_FINETUNE_CACHE", str(tmp_path))
    (cache_folder("ours") / "file").touch()
    for name in ("ours", "private"):
        os.utime(tmp_path / name / "file", (0, 0))
    assert [len(list(cache_folder(name).iterdir())) for name in ("ours", "private")] == [0, 1]


def encoded(pieces, *data):
    return encode_files([PairFile(pairs, Reading()) for pairs in data], Encoder(pieces, "", 64, 16))


@pytest.mark.parametrize("name", ["ids", "facts", "notes.json", "checksums"])
def test_a_damaged_token_cache_is_made_again(pieces, tmp_path, monkeypatch, capsys, name):
    monkeypatch.setenv("T5_FINETUNE_CACHE", str(tmp_path))
    expected = [np.concatenate(example).tolist() for example in map(encoded(pieces, NEWS)[0].__getitem__, range(48))]
    (path,) = tmp_path.glob(f"tokens/*/{name}")
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 80 * 40])
    (again,) = encoded(pieces, NEWS)
    assert [np.concatenate(again[row]).tolist() for row in range(len(again))] == expected
    assert "is damaged, and is made again" in capsys.readouterr().err


def test_a_weight_repeats_a_files_rows_and_a_fraction_takes_them_in_turn(pieces):
    files = encoded(pieces, NEWS[:4], NEWS[4:12])
    feed = PairFeed([Ingredient(files[0], np.arange(4), 2), Ingredient(files[1], np.arange(8), 0.5)], 4, 0)
    titles = [title for _, title in NEWS[:12]]

    def seen(updates):
        known = {tuple(pieces.encode(title, 16)): number for number, title in enumerate(titles)}
        return [known[tuple(target)] for update in updates for _, target in update.examples]

    updates = list(islice(feed.updates(None), 6))
    assert updates[-1].epochs == 2 and np.bincount(seen(updates)).tolist() == [4] * 4 + [1] * 8
    assert seen(islice(feed.updates(updates[3].position), 2)) == seen(updates[4:])


def test_a_held_out_source_leaves_every_training_file(pieces):
    training, held = hold_out(encoded(pieces, NEWS, [(source, "another task") for source, _ in NEWS[::-1]]), 0)
    assert not {*training[0], *(47 - training[1])} & {*held[0], *(47 - held[1])} and len(training[0]) == 46


def test_generate_never_writes_over_its_input_and_writes_gzip_and_pipes(base, tmp_path):
    texts = tmp_path / "texts.txt"
    texts.write_text("".join(f"{title}\n" for _, title in NEWS[:6]))
    os.link(texts, tmp_path / "link.jsonl")
    for name, message in [("link.jsonl", "same file as the input"), ("out.csv", "would hold JSON Lines")]:
        with pytest.raises(UserError, match=message):
            generate(model=base, input=texts, output=tmp_path / name, overwrite=True)
    output = tmp_path / "out.jsonl.gz"
    rows = generate(model=base, input=texts, output=output).rows
    whole = gzip.decompress(output.read_bytes())
    assert [row["source"] for row in rows] == texts.read_text().splitlines() and whole.count(b"\n") == 6
    output.write_bytes(gzip.compress(whole)[:-40])
    assert generate(model=base, input=texts, output=output).rows == rows
    os.mkfifo(tmp_path / "pipe")
    received = []
    reader = threading.Thread(target=lambda: received.append((tmp_path / "pipe").read_bytes()), daemon=True)
    reader.start()
    generate(model=base, input=texts, output=tmp_path / "pipe")
    reader.join()
    assert received == [whole]


def test_evaluate_applies_the_encoding_to_predictions_that_are_not_utf_8(tmp_path):
    (tmp_path / "data.tsv").write_bytes("title\ttext\n网络\t基于网络的研究\n".encode("gbk"))
    (tmp_path / "theirs.txt").write_bytes("网络\n".encode("gbk"))
    (tmp_path / "ours.jsonl").write_bytes('{"source": "基于网络的研究", "prediction": "网络"}\n'.encode())
    for name in ("theirs.txt", "ours.jsonl"):
        found = evaluate(predictions=tmp_path / name, data=tmp_path / "data.tsv", encoding="gbk")
        assert found.scores.values["exact"] == 100


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"batch_size": 0}, "batch_size=0: Input should be greater than or equal to 1"),
        ({"learning_rat": 1}, "learning_rat is not a setting. Did you mean learning_rate=?"),
        ({"unload": True}, "unload is not a setting."),
        ({"valid": NEWS}, "valid= needs train=."),
        ({"train": {"path": NEWS, "wieght": 2}}, "train=: wieght is not a setting. Did you mean weight=?"),
    ],
)
def test_errors_name_keywords(keywords, message):
    with pytest.raises(UserError) as caught:
        finetune(**keywords)
    assert str(caught.value) == message


def test_a_table_is_never_taken_for_its_column_names_and_a_test_files_columns_have_their_flags(base):
    with pytest.raises(UserError, match="give a table as input="):
        generate(model=base, text=REVIEWS[["review"]])
    with pytest.raises(UserError, match="test_source_column= and test_target_column="):
        finetune(model=base, train=REVIEWS, source_column="review", test=NEWS)


def test_every_command_is_a_function():
    renamed = {
        "pseudo-summaries": "write_pseudo_summaries",
        "vocab prune": "prune_vocab",
        "vocab transfer": "transfer_vocab",
    }
    assert {renamed.get(name, name) for name in JOBS} <= set(t5_finetune.__all__)


def test_workers_serve_a_script_that_has_no_main_guard(tmp_path):
    corpus = tmp_path / "corpus.txt"
    corpus.write_bytes((DEMO / "corpus.txt").read_bytes() * 130)
    script = "import t5_finetune\nprint('started')\n"
    script += f"print(len(list(t5_finetune.write_pseudo_summaries(corpus={str(corpus)!r}, workers=2).pairs)))"
    (tmp_path / "script.py").write_text(script)
    assert corpus.stat().st_size > 10 * corpus_feed.TASK_CHARACTERS  # so that workers are used
    done = subprocess.run([sys.executable, tmp_path / "script.py"], capture_output=True, text=True)
    assert done.stdout.split() == ["started", "2600"], done.stderr


def test_balanced_updates_go_on_from_any_position_and_differ_between_epochs(pieces):
    (pairs,) = encoded(pieces, NEWS[:26])
    feed = PairFeed([Ingredient(pairs, np.arange(26))], 4, 0, is_balanced=True)

    def seen(updates):
        return [tuple(target) for update in updates for _, target in update.examples]

    updates = list(islice(feed.updates(None), 14))
    assert sorted(seen(updates[:7])) == sorted(seen(updates[7:])) == sorted(tuple(pairs[row][1]) for row in range(26))
    assert seen(updates[:7]) != seen(updates[7:])
    assert seen(islice(feed.updates(updates[3].position), 10)) == seen(updates[4:])


def test_the_writer_keeps_its_order_and_writes_nothing_after_a_failure(tmp_path):
    writer, started, written = InOrder(), threading.Event(), []
    for work in (started.wait, lambda: written.append(1), (tmp_path / "no/file").touch, lambda: written.append(2)):
        writer.submit(work)
    assert not written
    started.set()
    with pytest.raises(FileNotFoundError):
        writer.wait()
    with pytest.raises(FileNotFoundError):
        writer.submit(written.append, 3)
    assert written == [1]
