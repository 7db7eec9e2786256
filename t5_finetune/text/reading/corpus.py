"""Streams the documents of a corpus from any position: JSON Lines and plain text, in files, folders or globs."""

import glob
import io
import os
import random
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from t5_finetune.console import say
from t5_finetune.errors import UserError
from t5_finetune.files import sampled_checksum
from t5_finetune.settings.data import CorpusReading, Reading
from t5_finetune.text.reading.columns import find_columns
from t5_finetune.text.reading.pairs import BadRow, cell_texts
from t5_finetune.text.reading.structured import json_line
from t5_finetune.text.reading.table import Malformed
from t5_finetune.text.reading.text_file import JSON_SUFFIXES, lines, open_text, starts_as_json, suffix
from t5_finetune.text.scripts import join_sentences

_TEXT_SUFFIXES = ("", ".txt", ".text", ".md", *JSON_SUFFIXES)
_LONGEST_PARAGRAPH = 100_000  # characters; past this, a document ends with its line


class Place(NamedTuple):
    file: int = 0  # in the order of reading
    offset: int = 0  # what `tell` gave
    line: int = 0
    bytes: int = 0  # of the whole corpus, for showing progress


class Window(NamedTuple):
    place: Place  # where it starts
    documents: list[str]
    start: float  # shares of the corpus's bytes
    end: float


def corpus_files(names: Sequence[str]) -> list[Path]:
    files: dict[Path, None] = {}
    for name in names:
        path = Path(name).expanduser()
        matches = [path] if path.exists() else sorted(map(Path, glob.glob(str(path), recursive=True)))
        if not matches:
            raise UserError(f"{name} does not exist, and matches no file.")
        for match in matches:
            if not match.is_dir():
                if suffix(match) in (".csv", ".parquet", ".xlsx"):
                    raise UserError(f"{match} is a table. A corpus is JSON Lines or plain text.")
                files[match.resolve()] = None
                continue
            inside = [
                file
                for file in sorted(match.rglob("*"))
                if file.is_file() and not any(part.startswith(".") for part in file.relative_to(match).parts)
            ]
            if others := [file for file in inside if suffix(file) not in _TEXT_SUFFIXES]:
                say(f"Passing over {len(others):,} files that are not named as text, such as {others[0]}.")
            files |= dict.fromkeys(file.resolve() for file in inside if suffix(file) in _TEXT_SUFFIXES)
    if not files:
        raise UserError(f"{', '.join(names)} holds no text or JSON Lines file.")
    return list(files)


class Corpus:
    def __init__(self, names: Sequence[str], options: CorpusReading) -> None:
        self.files, self.options = corpus_files(names), options
        self.fingerprint = sampled_checksum(self.files)
        self.bytes = sum(path.stat().st_size for path in self.files)

    def _json_documents(self, file: io.TextIOWrapper, path: Path, start: Place) -> Iterator[tuple[int, str]]:
        sample = [line for _, line in zip(range(20), lines(file, path), strict=False) if line.strip()]
        if sample and sample[0].lstrip().startswith("["):
            raise UserError(f"{path} is a JSON array. A corpus has one JSON object a line, so that it can be streamed.")
        if not sample:
            return
        rows = list(enumerate(map(json_line, sample), 1))
        key = find_columns(rows, Reading(source_column=self.options.text_column), False, path, "--text-column").source
        file.seek(start.offset)
        for number, line in enumerate(lines(file, path), start.line + 1):
            if not line.strip():
                continue
            try:
                cells = json_line(line)
                if not isinstance(cells, dict):
                    raise BadRow(cells.problem if isinstance(cells, Malformed) else "a JSON object was expected")
                yield number, join_sentences(cell_texts(cells, key))
            except BadRow as problem:
                if not self.options.skip_bad_rows:
                    raise UserError(f"{path}, line {number}: {problem}. Mend it, or give --skip-bad-rows.") from None
                say(f"Skipping {path}, line {number}: {problem}.")

    def _plain_documents(self, file: io.TextIOWrapper, path: Path, start: Place) -> Iterator[tuple[int, str]]:
        by_line = self.options.documents == "lines"
        if self.options.documents is None:
            # Short lines are the sentences of a longer text; with blank lines, those mark the documents.
            head = file.read(2**16).strip()
            by_line = not re.search(r"\n\s*\n", head) and len(head) > 100 * (head.count("\n") + 1)
        file.seek(start.offset)
        parts: list[str] = []
        number = size = 0
        for number, line in enumerate(lines(file, path), start.line + 1):
            parts.append(line)
            size += len(line)
            if by_line or not line.strip() or size > _LONGEST_PARAGRAPH:
                yield number, "".join(parts).strip()
                parts, size = [], 0
        yield number, "".join(parts).strip()

    def windows(self, characters: int, seed: int | None = None, start: Place | None = None) -> Iterator[Window]:
        """Runs of documents of about this many characters. `seed` shuffles the order of the files."""
        files = self.files if seed is None else random.Random(seed).sample(self.files, len(self.files))
        begun = start = start or Place()
        before = sum(path.stat().st_size for path in files[: start.file])
        documents: list[str] = []
        size = 0
        for index, path in enumerate(files[start.file :], start.file):
            with open_text(path, self.options.encoding) as file:
                is_json = suffix(path) in JSON_SUFFIXES or starts_as_json(file.read(2**12))
                file.seek(0)
                read = self._json_documents if is_json else self._plain_documents
                for line, document in read(file, path, start if index == start.file else Place()):
                    if document:
                        documents.append(document)
                        size += len(document) + 50  # a string's own size, which bounds a window of tiny documents
                    if size >= characters:
                        after = Place(index, file.tell(), line, before + os.lseek(file.fileno(), 0, os.SEEK_CUR))
                        yield Window(begun, documents, begun.bytes / self.bytes, after.bytes / self.bytes)
                        documents, size, begun = [], 0, after
            before += path.stat().st_size
        if documents:
            yield Window(begun, documents, begun.bytes / self.bytes, 1.0)
