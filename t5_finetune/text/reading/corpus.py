"""Streams the documents of a corpus from any position: JSON Lines and plain text, in files, folders or globs."""

import glob
import io
import os
import random
import re
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from t5_finetune.console import say
from t5_finetune.errors import UserError
from t5_finetune.files import json_lines, sampled_checksum
from t5_finetune.settings.data import CorpusReading, Reading
from t5_finetune.text.reading.columns import find_text_column
from t5_finetune.text.reading.json_file import json_line
from t5_finetune.text.reading.memory import memory_table
from t5_finetune.text.reading.sample import Sample
from t5_finetune.text.reading.table import BadRow, Cells, Column, Malformed, Row, Table, cell_texts, checked_text
from t5_finetune.text.reading.text_file import (
    JSON_SUFFIXES,
    STANDARD_INPUT,
    LocalFile,
    encoding_of,
    head,
    lines,
    open_bytes,
    open_text,
    starts_as_json,
    suffix,
)
from t5_finetune.text.scripts import join_sentences, sentences

_TEXT_SUFFIXES = ("", ".txt", ".text", ".md", *JSON_SUFFIXES)
_LONGEST_PARAGRAPH = 100_000  # characters; past this, a document ends with its line
_SAMPLE_ROWS = 20
_DESCRIBED_FILES = 100


class Place(NamedTuple):
    file: int = 0  # in the order of reading
    offset: int = 0  # what `tell` gave
    line: int = 0
    bytes: int = 0  # of the whole corpus, for showing progress


class Window(NamedTuple):
    place: Place  # where it starts
    documents: list[str]
    start: float  # fractions of the corpus's bytes
    end: float


class _Form(NamedTuple):
    encoding: str
    column: Column | None = None  # of JSON Lines
    by_line: bool = True

    def __str__(self) -> str:
        if self.column is not None:
            return f"{self.encoding}, JSON Lines, with the text under {self.column!r}"
        return f"{self.encoding}, " + ("a document a line" if self.by_line else "documents between blank lines")


def _files_in(folder: Path) -> list[Path]:
    inside = [
        file
        for file in sorted(folder.rglob("*"))
        if file.is_file() and not any(part.startswith(".") for part in file.relative_to(folder).parts)
    ]
    if others := [file for file in inside if suffix(file) not in _TEXT_SUFFIXES]:
        say(f"Passing over {len(others):,} files that are not named as text, such as {others[0]}.")
    return [file for file in inside if suffix(file) in _TEXT_SUFFIXES]


def corpus_files(names: Sequence[str]) -> list[LocalFile]:
    files: dict[str, None] = {}
    for name in names:
        path = Path(name).expanduser()
        if name == STANDARD_INPUT or os.path.exists(path):
            matches = [path]
        elif not (matches := sorted(map(Path, glob.glob(str(path), recursive=True)))):
            raise UserError(f"{name:.200} does not exist, and matches no file.")
        for match in matches:
            if not match.is_dir() and suffix(match) in (".csv", ".parquet", ".xlsx"):
                raise UserError(f"{match} is a table. A corpus is JSON Lines or plain text.")
            for file in _files_in(match) if match.is_dir() else [match]:
                files[str(file.resolve() if file.is_file() else file)] = None
    if not files:
        raise UserError(f"{', '.join(names)} holds no text or JSON Lines file.")
    return [LocalFile(name) for name in files]


def _has_a_document_a_line(text: str) -> bool:
    """Short lines are the sentences of longer texts. Long ones are documents, unless blank lines often group them."""
    rows = [line for line in text.split("\n") if line.strip()]
    gaps = len(re.findall(r"\n\s*\n", text.strip()))
    are_long = len(text) > 100 * len(rows) or sum(len(sentences(line)) >= 3 for line in rows) > len(rows) / 2
    return are_long and (gaps < 3 or gaps < len(rows) / 20)


def _text_column(name: str, rows: list[Row], given: str | None) -> Column:
    return find_text_column(Sample(rows, Table(name, rows.__iter__), Reading()), given)


def _document(cells: Cells | Malformed, column: Column) -> str:
    if not isinstance(cells, dict):
        raise BadRow(cells.problem if isinstance(cells, Malformed) else "a JSON object was expected")
    return join_sentences(cell_texts(cells, column))


class Corpus:
    """`data` holds paths and globs, or rows, or one table in memory. Those are written to a temporary file."""

    def __init__(self, data: Sequence[Any], options: CorpusReading) -> None:
        self.options = options
        self.bad_line: tuple[int, int] | None = None  # the file's index and the line's number, once one stops a pass
        self._forms: dict[Path, _Form] = {}
        if all(isinstance(name, str) for name in data):
            self.files = corpus_files(data)
        else:
            self.files = [self._write_out(data[0] if len(data) == 1 else data)]
        self.fingerprint = sampled_checksum(file.path for file in self.files)
        self.bytes = sum(file.path.stat().st_size for file in self.files)

    def _write_out(self, data: Any) -> LocalFile:
        table = memory_table(list(data) if isinstance(data, Iterator) else data, needs_targets=False)
        column = _text_column(table.name, list(islice(table.rows(), _SAMPLE_ROWS)), self.options.text_column)
        self._scratch = tempfile.TemporaryDirectory()
        path = Path(self._scratch.name) / "data.jsonl"
        with path.open("w", encoding="utf-8") as output:
            for number, cells in table.rows():
                try:
                    output.write(json_lines([{str(column): _document(cells, column)}]))
                except BadRow as problem:
                    self._skip_or_stop(f"{table.name}, row {number}", problem)
        self._forms[path] = _Form("utf-8", column)
        return LocalFile(path)

    def _skip_or_stop(self, place: str, problem: BadRow) -> None:
        if not self.options.skip_bad_rows:
            raise UserError(f"{place}: {problem}. Mend it, or give --skip-bad-rows.") from None
        say(f"Skipping {place}: {problem}.")

    def _bad_line(self, file: LocalFile, number: int, problem: BadRow) -> None:
        if not self.options.skip_bad_rows:
            self.bad_line = self.files.index(file), number
        self._skip_or_stop(f"{file}, line {number}", problem)

    def fingerprint_before(self, index: int, line: int) -> str:
        """Of all but one file's lines from this one on, so that mending that line leaves it as it is."""
        digest = xxhash.xxh3_64(sampled_checksum(file.path for i, file in enumerate(self.files) if i != index).encode())
        for file in self.files[index : index + 1]:
            with open_bytes(file) as data:
                for earlier in islice(data, line - 1):
                    digest.update(earlier)
        return digest.hexdigest()

    def _detect(self, file: LocalFile) -> _Form:
        encoding = encoding_of(file, self.options.encoding)
        beginning = head(file, encoding)
        if not beginning.strip() or not (suffix(file.path) in JSON_SUFFIXES or starts_as_json(beginning)):
            told = self.options.documents
            return _Form(encoding, by_line=told == "lines" if told else _has_a_document_a_line(beginning))
        if beginning.lstrip().startswith("["):
            raise UserError(f"{file} is a JSON array. A corpus has one JSON object a line, so that it can be streamed.")
        with open_text(file, encoding) as text:
            rows = ((number, json_line(line)) for number, line in enumerate(lines(text, file), 1) if line.strip())
            return _Form(encoding, _text_column(file.name, list(islice(rows, _SAMPLE_ROWS)), self.options.text_column))

    def _form(self, file: LocalFile) -> _Form:
        if file.path not in self._forms:
            self._forms[file.path] = self._detect(file)
        return self._forms[file.path]

    def describe(self) -> str:
        """Its size, and how its files are read."""
        forms = Counter(str(self._form(file)) for file in self.files[:_DESCRIBED_FILES])
        described = [f"Corpus: {self.bytes:,} bytes in {len(self.files):,} file(s)"]
        described += [f"  {count:,} read as {form}" for form, count in forms.most_common()]
        if len(self.files) > _DESCRIBED_FILES:
            described.append("  the others are looked at as they come")
        return "\n".join(described)

    def _documents(self, text: io.TextIOWrapper, file: LocalFile, first_line: int) -> Iterator[tuple[int, str]]:
        """Each with the number of its last line."""
        form = self._form(file)
        parts: list[str] = []
        number = size = 0
        for number, line in enumerate(lines(text, file), first_line):
            try:
                if form.column is not None and line.strip():
                    parts.append(_document(json_line(line), form.column))
                else:
                    parts.append(checked_text(line))
            except BadRow as problem:
                self._bad_line(file, number, problem)
            size += len(line)
            if form.by_line or not line.strip() or size > _LONGEST_PARAGRAPH:
                yield number, "".join(parts).strip()
                parts, size = [], 0
        yield number, "".join(parts).strip()

    def windows(self, characters: int, seed: int | None = None, start: Place | None = None) -> Iterator[Window]:
        """Runs of documents of about this many characters. `seed` shuffles the order of the files."""
        files = self.files if seed is None else random.Random(seed).sample(self.files, len(self.files))
        begun = start = start or Place()
        before = sum(file.path.stat().st_size for file in files[: start.file])
        documents: list[str] = []
        size = 0
        for index, file in enumerate(files[start.file :], start.file):
            first = start if index == start.file else Place()
            with open_text(file, self._form(file).encoding) as text:
                text.seek(first.offset)
                for line, document in self._documents(text, file, first.line + 1):
                    if document:
                        documents.append(document)
                        size += len(document) + 50  # a string's overhead, which bounds a window of tiny documents
                    if size >= characters:
                        after = Place(index, text.tell(), line, before + os.lseek(text.fileno(), 0, os.SEEK_CUR))
                        yield Window(begun, documents, begun.bytes / self.bytes, after.bytes / self.bytes)
                        documents, size, begun = [], 0, after
            before += file.path.stat().st_size
        if documents:
            yield Window(begun, documents, begun.bytes / self.bytes, 1.0)
