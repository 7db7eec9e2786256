import os
import subprocess

import pytest
from support import command, placed, saved, small_checkpoint

from t5_finetune import UserError
from t5_finetune.settings.data import Reading
from t5_finetune.text.reading.arriving import arriving_lines, begins_as_lines


@pytest.fixture
def pipe():
    reading, writing = os.pipe()
    with open(reading, "rb") as reader, open(writing, "wb", buffering=0) as writer:
        yield reader, writer


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (b"Well, a text.\n", True),
        ("茶树".encode()[:4], True),
        (b"a title\ta text\n", False),
        (b"text,summary\n", False),
        (b'{"source": "a"}\n', False),
        (b"[\n", False),
        (b"\x1f\x8b\x08", False),
        ("茶树喜欢温暖\n".encode("gbk"), False),
    ],
)
def test_only_plain_lines_are_answered_as_they_come(pipe, data, expected):
    reader, writer = pipe
    writer.write(data)
    assert begins_as_lines(reader, Reading()) == expected
    assert reader.read(len(data)) == data


def test_lines_come_before_the_input_ends_and_a_bad_one_is_named(pipe):
    reader, writer = pipe
    windows = arriving_lines(reader, 1)
    writer.write("\ufeffone\r\n\n茶树".encode()[:-1])
    assert [next(windows), next(windows)] == [["one"], [""]]
    writer.write("树\n".encode()[2:] + b"bad \xff")
    writer.close()
    assert next(windows) == ["茶树"]
    with pytest.raises(UserError, match="line 4"):
        next(windows)


@pytest.mark.slow
def test_generate_answers_each_line_of_a_pipe_before_the_next(tmp_path, pieces):
    checkpoint, texts = small_checkpoint(pieces), ["The library opens.", "", "Bees visit the tea trees."]
    expected = placed(checkpoint).generate(texts, max_length=6, sample=True)
    arguments = ["--model", saved(checkpoint, tmp_path), "--max-length", 6, "--sample", "--precision", "float32"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "encoding": "utf-8"}
    with subprocess.Popen(command("generate", *arguments), **pipes) as process:
        for text, answer in zip(texts, expected, strict=True):
            print(text, file=process.stdin, flush=True)
            assert process.stdout.readline() == answer + "\n"
    assert process.returncode == 0
