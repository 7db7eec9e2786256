import csv
import gzip
import io
import json

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import DEMO, shared

from t5_finetune import UserError, load_pairs
from t5_finetune.settings.data import Reading
from t5_finetune.text.reading.pairs import PairFile
from t5_finetune.text.reading.text_file import MAX_RECORD

DOCUMENTS = (DEMO / "corpus.txt").read_text(encoding="utf-8").splitlines()
PAIRS = [
    (DOCUMENTS[0], "NA"),
    (DOCUMENTS[1] + ' "引号", 逗号; 分号', "null"),
    (DOCUMENTS[2] + "\n第二行\t制表", "007"),
    ('"开头"' + DOCUMENTS[3], "=1.50"),
    (DOCUMENTS[4], "竹子"),
]


def table(pairs=PAIRS, header=("source", "target"), **dialect):
    text = io.StringIO()
    csv.writer(text, **({"lineterminator": "\n"} | dialect)).writerows([header, *pairs] if header else pairs)
    return text.getvalue()


def records(names=("source", "target")):
    return [dict(zip(names, pair, strict=True)) for pair in PAIRS]


def json_lines(rows, **options):
    return "".join(json.dumps(row, **options) + "\n" for row in rows)


@pytest.fixture
def read(tmp_path):
    def written(name, content, **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_pairs(tmp_path / name, **options)

    return written


TEXTS = {
    "a.csv": table(),
    "semicolons.csv": table(delimiter=";"),
    "declared.csv": "sep=;\n" + table(delimiter=";"),
    "all-quoted.csv": table(quoting=csv.QUOTE_ALL),
    "titled.csv": "论文数据,\n,\n" + table(header=(" 正文", "标题 ")) + ",\n\n",
    "indexed.csv": table([(n, *pair, "") for n, pair in enumerate(PAIRS)], ("", "Article", "HIGHLIGHTS", "")),
    "joined.csv": table(PAIRS[:2]) + table(PAIRS[2:]),
    "a.tsv": table(header=("src", "tgt"), delimiter="\t"),
    "headerless.txt": table([pair[::-1] for pair in PAIRS], None, delimiter="\t"),
    "abstracts.tsv": table([pair[::-1] for pair in PAIRS], ("标题", "摘要"), delimiter="\t"),
    "summaries.tsv": table(header=("正文", "摘要"), delimiter="\t"),
    "a.jsonl": json_lines(records(), ensure_ascii=False) + "\n",
    "lines.json": json_lines(records(("Content", "Title"))),
    "array.json": json.dumps(records(("text", "summary")), ensure_ascii=False),
    "pretty.json": json.dumps(records(), indent=2, ensure_ascii=False),
}


@pytest.mark.parametrize("name", TEXTS)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "gbk", "utf-16"])
def test_every_way_of_saving_gives_the_same_pairs(read, name, encoding):
    assert read(name, TEXTS[name].encode(encoding)) == PAIRS
    assert read(name + ".gz", gzip.compress(TEXTS[name].replace("\n", "\r\n").encode(encoding))) == PAIRS


def test_parquet_and_workbooks(tmp_path):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records()), tmp_path / "a.parquet")
    assert load_pairs(tmp_path / "a.parquet") == PAIRS
    book = openpyxl.Workbook()
    book.active.append(["Exported for training"])
    sheet = book.create_sheet("data")
    for row in [
        ["A title"],
        [],
        [None, "source", "target"],
        *([None, *pair] for pair in PAIRS),
        [None, "a year", 2024],
    ]:
        sheet.append(row)
    sheet["C7"].data_type = "s"
    book.save(tmp_path / "a.xlsx")
    assert load_pairs(tmp_path / "a.xlsx") == [*PAIRS, ("a year", "2024")]
    book.copy_worksheet(sheet)
    book.save(tmp_path / "a.xlsx")
    with pytest.raises(UserError, match="sheet="):
        load_pairs(tmp_path / "a.xlsx")
    assert load_pairs(tmp_path / "a.xlsx", sheet="data")[:5] == PAIRS


def test_lists_of_sentences_and_of_references(tmp_path):
    rows = [{"source": ["One.", "Two."], "target": ["a", "b"]}, {"source": ["一句。", "两句。"], "target": 1.5}]
    (tmp_path / "a.jsonl").write_text(json_lines(rows).replace("1.5", "1.50"))
    found = [record[:2] for record in PairFile(tmp_path / "a.jsonl", Reading())]
    assert found == [("One. Two.", ("a", "b")), ("一句。两句。", ("1.50",))]


@pytest.mark.parametrize(
    "cells",
    [['"Yes" he said', "plain"], ['"never closed', "plain", 'closed later"'], ['"a quotation"', "plain", "also plain"]],
)
def test_quotes_that_a_script_wrote_stay_text(read, cells):
    pairs = [(f"{cell}", "t") for cell in cells]
    assert read("a.tsv", "".join(f"t\t{source}\n" for source, _ in pairs)) == pairs


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.tsv", "a long source text\tshort\n" * 3, "Which is the source"),
        ("a.tsv", "a\tbb\tcc\n" * 3, "no header, and 3 columns"),
        ("a.csv", "content,title,summary\nx,y,z\n", r"several columns .*'title', 'summary'"),
        ("a.csv", "id,text\n1,some text\n", "cannot tell"),
        ("a.csv", "kopf,rumpf\n" + "a title,a source of ordinary length\n" * 3, '"kopf", "rumpf"'),
        ("a.tsv", "t\twords\nt\twords\nt\tsou\trce\n", "line 3: 3 cells where 2"),
        ("a.tsv", "t\twords\nlonely\nt\tsource\n", "line 2: 1 cell where 2"),
        ("a.csv", 'source,target\nx,y\n"open,y\nx,y\n', "line 3: a quoted cell"),
        ("a.tsv", 't\t"say ""x"""\nt\t"y" said\n', "quotes='literal'"),
        ("a.jsonl", '{"source": "x", "target": "y"}\n{"source": "x"}\n', 'line 2: "target" is missing'),
        ("a.jsonl", '{"source": "x", "target": "y"}\n\n{"source": \n', "line 3: not valid JSON"),
        ("a.jsonl", '{"source": [["a"]], "target": "y"}\n', "line 1: a cell holds a list"),
        ("a.jsonl", '{"source": "\\ud800", "target": "y"}\n', "line 1: .*surrogate"),
        ("a.json", '[\n{"source": "x", "target": "y"},\n', "item 2: not valid JSON"),
        ("a.tsv", "", "no rows"),
        ("a.csv", "source,target\n", "no usable rows"),
        ("a.txt", "only one column\n", "one column"),
        ("a.tsv.gz", "not gzip", "damaged"),
        ("a.xlsx", "not a workbook", "cannot be read as a workbook"),
        ("a.parquet", "not parquet", "cannot be read as Parquet"),
    ],
)
def test_what_is_malformed_or_ambiguous_is_named(read, name, content, message):
    with pytest.raises(UserError, match=message):
        read(name, content)


def test_odd_utf_8_is_utf_8_and_an_uncertain_encoding_is_asked_about(read):
    assert read("a.tsv", "★☆\t★☆◆◇→←※ ①②③\n") == [("★☆◆◇→←※ ①②③", "★☆")]
    english = "A title\tThe model’s output is “better” than it was, and it is longer than a title.\n".encode("gbk")
    with pytest.raises(UserError, match="encoding is uncertain"):
        read("a.tsv", english)
    assert "“better”" in read("a.tsv", english, encoding="gbk")[0][0]


def test_one_damaged_byte_does_not_turn_chinese_into_another_encoding(read):
    data = TEXTS["a.tsv"].encode()
    damaged = data[:101] + b"\xff" + data[101:]
    with pytest.raises(UserError, match="encoding='utf-8' names their lines"):
        read("a.tsv", damaged)
    with pytest.raises(UserError, match="line 2: some bytes are not text"):
        read("a.tsv", damaged, encoding="utf-8")
    assert read("a.tsv", damaged, encoding="utf-8", skip_bad_rows=True) == PAIRS[1:]


@pytest.mark.parametrize(
    ("name", "start", "unit"),
    [("a.tsv", "t\t", "x"), ("a.csv", 'source,target\nx,"', "x" * 999 + "\n"), ("a.json", '[{"source": "', "x")],
    ids=["line", "quoted cell", "array"],
)
def test_a_record_past_the_limit_is_refused(read, name, start, unit):
    with pytest.raises(UserError, match="longer than the limit"):
        read(name, start + unit * (13 * MAX_RECORD // 10 // len(unit)))


def test_a_large_json_array_streams(read):
    rows = [{"source": f"{n} {DOCUMENTS[n % 20]}", "target": str(n)} for n in range(4000)]
    assert read("a.json", json.dumps(rows, indent=1)) == [(row["source"], row["target"]) for row in rows]


def test_skipped_and_empty_rows_are_counted_and_named(read, capsys):
    assert read("a.tsv", "t\twords\nbad\n\tsource\nt\t \nt\tother\n", skip_bad_rows=True) == [
        ("words", "t"),
        ("other", "t"),
    ]
    messages = capsys.readouterr().err
    assert "2 with an empty source or target (line 3, 4)" in messages and "1 malformed (line 2)" in messages


CELL = st.text('ab 中文",;\t\n\\\u2028', min_size=1, max_size=12).map(str.strip).filter(bool)


@given(st.lists(st.tuples(CELL, CELL), min_size=1, max_size=6), st.sampled_from(",;\t"))
def test_a_written_table_reads_back_or_asks(tmp_path_factory, pairs, delimiter):
    path = tmp_path_factory.getbasetemp() / ("any.tsv" if delimiter == "\t" else "any.csv")
    path.write_text(table(pairs, delimiter=delimiter), encoding="utf-8")
    try:
        assert load_pairs(path, encoding="utf-8") == pairs
    except UserError as error:
        assert delimiter == "\t" and "quotes=" in str(error)
        assert load_pairs(path, encoding="utf-8", quotes="spreadsheet") == pairs


@given(st.binary(max_size=60), st.sampled_from(["tsv", "csv", "jsonl", "json", "txt"]))
def test_any_bytes_give_pairs_or_a_message(tmp_path_factory, data, kind):
    path = tmp_path_factory.getbasetemp() / f"bytes.{kind}"
    path.write_bytes(data)
    try:
        assert all(source and target for source, target in load_pairs(path))
    except UserError as error:
        assert path.name in str(error)


@pytest.mark.parametrize(
    ("name", "columns", "count"),
    [
        ("csl/train.tsv", (), 2800),
        ("csl/dev.tsv", (), 350),
        ("csl_prompted/dev.tsv", (1, 2), 1000),
        ("scitldr/train.jsonl", ("source", "title"), 1992),
        ("scitldr/dev.jsonl", ("source", "target"), 619),
        ("layouts/mts_dialog_train.csv", ("dialogue", "section_text"), 1201),
        ("layouts/t5_pegasus_sample.tsv", (), 20),
    ],
)
def test_public_files_lose_no_row_and_no_character(name, columns, count):
    path = shared(f"data/{name}")
    pairs = load_pairs(path, *columns)
    assert len(pairs) == count
    if name.startswith("csl"):
        with path.open(encoding="utf-8", newline="") as file:
            rows = list(csv.reader(file, delimiter="\t", quoting=csv.QUOTE_NONE if columns else csv.QUOTE_MINIMAL))
        assert pairs == [(row[1].strip(), row[2 if columns else 0].strip()) for row in rows]


def test_a_table_in_a_markdown_fence_gives_only_its_rows(tmp_path):
    from t5_finetune.settings.data import Reading
    from t5_finetune.text.reading.pairs import PairFile

    (tmp_path / "copied.csv").write_text("```csv\narticle,headline\nThe pool opens.,Pool\nIt rains.,Rain\n```\n")
    for targets in (True, False):
        records = PairFile(str(tmp_path / "copied.csv"), Reading(), targets)
        assert [record.source for record in records] == ["The pool opens.", "It rains."]
