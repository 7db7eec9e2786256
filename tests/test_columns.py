"""Files in which a guess could be wrong: each is read rightly, or gets a question with the flag that answers it."""

import json
import os
import re
import shlex
import threading

import numpy as np
import pandas
import pyarrow
import pytest
from support import FIXTURES

from t5_finetune import UserError, inspect, load_pairs
from t5_finetune.cli.main import run
from t5_finetune.settings.data import Reading
from t5_finetune.text.reading.pairs import PairFile

FILES = FIXTURES / "files"
BUDGET = ("The council approved the budget on Monday.", "Budget approved")
ROADS = ("Crews cleared the roads after the storm.", "Roads cleared")


def written(folder, name, content):
    path = folder / name
    if not isinstance(content, str):
        content = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in content)
    path.write_text(content, encoding="utf-8")
    return path


def sources(path, templates=None, **options):
    return [record.source for record in PairFile(path, Reading.parse(options), False, templates)]


@pytest.mark.parametrize(
    ("name", "count", "first"),
    [
        ("correction.tsv", 4, ("He go to school every day.", "He goes to school every day.")),
        ("translation_no_header.tsv", 3, ("Good morning, Anna.", "Guten Morgen, Anna.")),
        ("nested.jsonl", 2, ("Good morning", "Guten Morgen")),
    ],
)
def test_the_question_gives_a_flag_that_answers_it(name, count, first, capsys):
    assert run(["inspect", str(FILES / name)]) == 2
    answer = re.search(r"Which is the source\? Give (.*?) or ", capsys.readouterr().err)[1]
    assert run(["inspect", str(FILES / name), "--json", *shlex.split(answer)]) == 0
    found = json.loads(capsys.readouterr().out)
    assert (found["rows"], tuple(found["example"].values())) == (count, first)


@pytest.mark.parametrize(
    ("name", "pairs"),
    [
        (
            "instructions.jsonl",
            [
                ("Translate to German\n\nGood morning", "Guten Morgen"),
                ("Translate to French\n\nGood morning", "Bonjour"),
                ("Name a colour", "Green"),
            ],
        ),
        (
            "questions.jsonl",
            [
                ("question: Who wrote it? context: Anna wrote the memo.", "Anna"),
                ("question: When is it due? context: It is due on Friday.", "Friday"),
            ],
        ),
        ("prefix_column.csv", [("to german: Good morning", "Guten Morgen"), ("to french: Good morning", "Bonjour")]),
        ("by_column.json", [BUDGET, ROADS]),
        ("joined_in_another_order.csv", [BUDGET, ROADS]),
        ("commas.txt", [BUDGET, ROADS]),
    ],
)
def test_well_known_layouts_need_no_flag_and_generate_reads_the_same_sources(name, pairs):
    assert load_pairs(FILES / name) == pairs
    assert sources(FILES / name) == [source for source, _ in pairs]


@pytest.mark.parametrize(
    ("row", "pair"),
    [
        ({"prompt": "Say hello", "completion": "Hello"}, ("Say hello", "Hello")),
        ({"text": "Fine film", "label": 0}, ("Fine film", "0")),
        ({"instruction": "Name a colour", "output": "Red"}, ("Name a colour", "Red")),
        (
            {
                "id": "7",
                "title": "Memo",
                "context": "Al left.",
                "question": "Who?",
                "answers": {"text": ["Al"], "at": [0]},
            },
            ("question: Who? context: Al left.", "Al"),
        ),
    ],
)
def test_more_well_known_layouts(row, pair):
    assert load_pairs([row]) == [pair]


def test_an_instruction_may_lack_its_input(tmp_path):
    rows = [{"instruction": "Add", "input": "1 and 2", "output": "3"}, {"instruction": "Greet", "output": "Hi"}]
    assert load_pairs(written(tmp_path, "a.jsonl", rows)) == [("Add\n\n1 and 2", "3"), ("Greet", "Hi")]


@pytest.mark.parametrize(
    ("row", "template"),
    [
        (
            {"system": "Be brief", "instruction": "Add", "input": "1, 2", "output": "3"},
            "{system} {instruction} {input}",
        ),
        ({"question": "Which?", "choices": ["red", "blue"], "answer": "red"}, "{question} {choices}"),
        ({"story": BUDGET[0] + " " + ROADS[0], "question": "When?", "answer": "Monday"}, "{story} {question}"),
        ({"passage": "Al left.", "question": "Who?", "answer": "Al"}, "{passage} {question}"),
    ],
)
def test_a_column_that_looks_like_input_is_asked_about(row, template):
    with pytest.raises(UserError, match=re.escape(f"source_template='{template}'")):
        load_pairs([row])
    assert load_pairs([row], source_template=template)[0][0].startswith(next(iter(row.values())))


def test_a_template_takes_nested_keys_and_never_reads_a_row_as_a_template():
    rows = [{"q": "{a.b} {0} {{x}} %s", "a": {"b": "{q}", "c": ["first", "second"]}, "target": "t"}]
    found = load_pairs(rows, source_template="{{{q}}} {a.b} {a.c.1}")
    assert found == [("{{a.b} {0} {{x}} %s} {q} second", "t")]
    for template, message in [("{q.__class__}", "no column"), ("{q", "lone {"), ("q", "names no column")]:
        with pytest.raises(UserError, match=message):
            load_pairs(rows, source_template=template)
    with pytest.raises(UserError, match=r'"translation.en", "translation.de"'):
        load_pairs(FILES / "nested.jsonl")


def test_a_first_row_that_may_be_a_header_is_asked_about():
    for name, header in (("first_row_short.tsv", False), ("correction.tsv", True)):
        with pytest.raises(UserError, match=r"line 1, .* a header or data\? Give header=True or header=False"):
            load_pairs(FILES / name, 1, 0)
        assert len(load_pairs(FILES / name, 1, 0, header=header)) == 4


@pytest.mark.parametrize(
    "content",
    [
        "你好吗？\tHow are you doing today?\n天气很好。\tThe weather is very nice.\n",
        "".join(f"{number}\t{BUDGET[0]}\n" for number in range(4)),
    ],
    ids=["translation", "ids"],
)
def test_a_short_first_column_that_is_no_title_is_asked_about(tmp_path, content):
    with pytest.raises(UserError, match="Which is the source"):
        load_pairs(written(tmp_path, "a.tsv", content))


def test_another_tables_header_stops_the_reading(tmp_path):
    with pytest.raises(UserError, match=r"line 3: .* header of another table"):
        load_pairs(written(tmp_path, "a.csv", "title,content\na,b\ntext,summary\nc,d\n"))


SENTENCES = {
    "euc_jp": "嵐のあと、作業員が北部の道路を片付けた。図書館は金曜日に子供向けの閲覧室を開く。",
    "cp932": "嵐のあと、作業員が北部の道路を片付けた。図書館は金曜日に子供向けの閲覧室を開く。",
    "cp950": "颱風過後，工人清理了北部的道路。圖書館將在週五為兒童開放新的閱覽室。",
    "cp1254": "Fırtınadan sonra ekipler kuzeydeki yolları açtı. Kütüphane cuma günü çocuklar için bir oda açacak.",
    "cp1251": "После бури рабочие расчистили дороги. В пятницу библиотека откроет новый читальный зал.",
    "cp1250": "Po burzy służby oczyściły drogi na północy powiatu. W piątek biblioteka otworzy nową czytelnię.",
    "cp1252": "Nach dem Sturm räumten Arbeiter die Straßen im Norden. Am Freitag öffnet die Bücherei einen Lesesaal.",
}


@pytest.mark.parametrize("encoding", SENTENCES)
def test_legacy_encodings(tmp_path, encoding):
    text = SENTENCES[encoding]
    (tmp_path / "a.tsv").write_bytes(f"title\ttext\n{text[:9]}\t{text}\n".encode(encoding))
    assert load_pairs(tmp_path / "a.tsv") == [(text, text[:9].strip())]


def test_korean_is_korean_and_utf_8_after_a_megabyte_of_ascii_is_utf_8(tmp_path):
    assert load_pairs(FILES / "korean_cp949.tsv") == load_pairs(FILES / "korean_cp949.tsv", encoding="cp949")
    path = written(tmp_path, "a.tsv", "title\ttext\n" + f"t\t{'word ' * 2000}\n" * 110 + "t\tcafé\n")
    assert load_pairs(path)[-1] == ("café", "t")


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("multiline.tsv", ["A: Hello.\nB: Hi.\nA: How are you?\nB: Fine.\nA: Bye."]),
        (
            "one_column.csv",
            ["The council approved the budget.", "Prices rose, then fell.", "", "Crews cleared roads; buses ran."],
        ),
        ("one_column.tsv", ["The council approved the budget.", "Crews cleared the roads."]),
        ("one_column_no_header.csv", (FILES / "one_column_no_header.csv").read_text().splitlines()),
    ],
)
def test_the_sources_that_generate_reads(name, expected):
    assert sources(FILES / name) == expected


@pytest.mark.parametrize(
    "lines", [["text", '"Yes", he said', "", "a,b"], ["好,今天下雨我们不出门了", "对,明天天晴再出去走一走"]]
)
def test_a_plain_text_file_gives_every_line_whole(tmp_path, lines):
    assert sources(written(tmp_path, "a.txt", "\n".join(lines) + "\n")) == lines


def test_a_models_template_is_applied_once_to_whatever_column_holds_the_source(tmp_path):
    lines = written(tmp_path, "a.txt", "Rain fell\nclassify: Sun shone\n")
    assert sources(lines, {"": "classify: {review}"}) == ["classify: Rain fell", "classify: Sun shone"]
    tasks = {"mood": "classify: {review}", "quiz": "{question} | {context}"}
    assert sources(FILES / "questions.jsonl", tasks)[0] == "Who wrote it? | Anna wrote the memo."
    with pytest.raises(UserError, match="--task 'mood' or --task 'quiz'"):
        sources(lines, tasks)


def test_keywords_are_asked_about_and_what_becomes_of_a_list_is_said():
    rows = [{"text": BUDGET[0], "target": ["council", "budget", "schools"]}]
    with pytest.raises(UserError, match="target_lists='join'"):
        load_pairs(rows)
    assert load_pairs(rows, target_lists="join") == [(BUDGET[0], "council, budget, schools")]
    assert "the first is trained on" in str(inspect([{"text": "x", "target": [BUDGET[0], ROADS[0]]}]))


def test_repeated_target_columns_are_references_and_inspect_names_every_decision(tmp_path):
    path = written(tmp_path, "a.csv", "Exported today;;;\nid;text;one;two\n7;Rain fell;rain;wet\n")
    assert list(PairFile(path, Reading(target_column=["one", "two"]), keep=["id"])) == [
        ("Rain fell", ("rain", "wet"), {"id": "7"})
    ]
    described = str(inspect(path, target_column="two"))
    for decision in ("utf-8", "semicolons", "header on line 2", "column 'text'", "unused columns: 'id', 'one'"):
        assert decision in described


@pytest.mark.parametrize("orient", ["records", "columns", "split", "table"])
def test_json_as_pandas_writes_it(tmp_path, orient):
    frame = pandas.DataFrame([BUDGET, ("No title", None), ROADS], columns=["text", "title"])
    assert load_pairs(written(tmp_path, "c.json", '[{"source": "the version", "target": 1.10}]'))[0][1] == "1.10"
    frame.to_json(tmp_path / "a.json", orient=orient)
    assert load_pairs(tmp_path / "a.json") == [BUDGET, ROADS]
    assert load_pairs(written(tmp_path, "b.json", json.dumps(frame.to_dict("records")))) == [BUDGET, ROADS]


class DataSet:
    """As much of a Hugging Face data set as the reader uses."""

    class ClassLabel:
        names = ("bad", "good")
        int2str = names.__getitem__

    features = property(lambda self: {"text": object(), "label": self.ClassLabel()})

    def __iter__(self):
        return iter([{"text": "Fine", "label": 1}, {"text": "Dull", "label": 0}, {"text": "Unseen", "label": -1}])


def test_data_in_memory():
    columns = {"title": [BUDGET[1], None, ROADS[1]], "text": [BUDGET[0], "No title", np.array([ROADS[0]])]}
    for data in (
        [BUDGET, ROADS],
        iter([list(BUDGET), list(ROADS)]),
        columns,
        pandas.DataFrame(columns),
        pandas.DataFrame([BUDGET, ROADS]).convert_dtypes(),
        pyarrow.table({"source": [BUDGET[0], ROADS[0]], "target": [BUDGET[1], ROADS[1]]}),
    ):
        assert load_pairs(data) == [BUDGET, ROADS]
    assert load_pairs(DataSet()) == [("Fine", "good"), ("Dull", "bad")]
    for data, message in [
        ({"train": DataSet(), "test": DataSet()}, "splits"),
        ([BUDGET, ("a \ud800", "b")], "row 2: .*surrogate"),
        ([BUDGET, "ab"], "row 2: a .* pair"),
        (7, "Data is a path"),
    ]:
        with pytest.raises(UserError, match=message):
            load_pairs(data)


def test_a_pipe_reads_as_a_file_does(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    threading.Thread(target=(tmp_path / "pipe").write_bytes, args=[(FILES / "commas.txt").read_bytes()]).start()
    assert load_pairs(tmp_path / "pipe") == [BUDGET, ROADS]


@pytest.mark.parametrize("above", ["", "sep=,\n", "Texts to summarize\n\n"])
def test_lines_above_one_columns_header_and_blank_lines_at_the_end_get_no_prediction(tmp_path, above):
    assert sources(written(tmp_path, "a.csv", f'{above}text\n"Rain, at last"\nSun\n\n \n')) == ["Rain, at last", "Sun"]
