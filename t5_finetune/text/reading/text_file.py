"""Opens users' text files, plain or gzip, as text."""

import codecs
import gzip
import io
import re
import shutil
import sys
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import IO, cast

import chardet

from t5_finetune.errors import UserError

MAX_RECORD = 10_000_000  # characters; a long novel has about three million
JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
STANDARD_INPUT = "-"
# Stands where bytes could not be decoded, so that the row that holds them can be named, and skipped if asked.
BAD_BYTES = "\udfff"
_SAMPLE_BYTES = 2**20
_LEAST_CONFIDENCE = 0.2

codecs.register_error("t5_finetune.mark", lambda error: (BAD_BYTES, cast(UnicodeDecodeError, error).end))


class LocalFile:
    """A file that can be read many times. A pipe is copied, and the copy lasts as long as this object."""

    def __init__(self, name: str | Path) -> None:
        self.path = Path(name).expanduser()
        self.name = "standard input" if name == STANDARD_INPUT else str(self.path)
        if name != STANDARD_INPUT:
            if not self.path.exists():
                raise UserError(f"{self.path} does not exist.")
            if self.path.is_dir():
                raise UserError(f"{self.path} is a folder. Name a file.")
            if self.path.is_file():
                return
        self._scratch = tempfile.TemporaryDirectory()
        with nullcontext(sys.stdin.buffer) if name == STANDARD_INPUT else self.path.open("rb") as pipe:
            self.path = Path(self._scratch.name) / self.path.name
            with self.path.open("wb") as copy:
                shutil.copyfileobj(pipe, copy)

    def __str__(self) -> str:
        return self.name


def suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def starts_as_json(head: str) -> bool:
    return bool(re.match(r'\ufeff?\s*(\[\s*)?\{\s*"', head))


def too_long(place: str) -> UserError:
    return UserError(f"{place}: a record is longer than the limit of {MAX_RECORD:,} characters.")


@contextmanager
def open_bytes(file: LocalFile) -> Iterator[IO[bytes]]:
    with file.path.open("rb") as raw:
        is_gzip = file.path.suffix.lower() == ".gz" or raw.read(2) == b"\x1f\x8b"
        raw.seek(0)
        try:
            yield cast(IO[bytes], gzip.GzipFile(fileobj=raw)) if is_gzip else raw
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise UserError(f"{file} is damaged, or is not gzip: {error}") from error


def encoding_of(file: LocalFile, given: str | None = None) -> str:
    if given:
        try:
            io.TextIOWrapper(io.BytesIO(), given)
        except LookupError:
            raise UserError(f"--encoding {given!r} is not an encoding that Python knows.") from None
        return given
    with open_bytes(file) as data:
        sample = data.read(_SAMPLE_BYTES)
    found = chardet.detect(sample, max_bytes=_SAMPLE_BYTES, compat_names=False, prefer_superset=False)
    if not sample or found["encoding"] == "ascii":  # which says nothing of what follows the sample
        return "utf-8"
    if not found["encoding"]:
        raise UserError(f"{file} does not look like text. If it is, name its encoding with --encoding.")
    if found["confidence"] < _LEAST_CONFIDENCE:
        raise UserError(
            f"{file} is not valid UTF-8, and its encoding is uncertain. The best guess is --encoding "
            f"{found['encoding']!r}. If it is UTF-8 with damaged bytes, --encoding 'utf-8' names their lines."
        )
    return found["encoding"]


@contextmanager
def open_text(file: LocalFile, encoding: str) -> Iterator[io.TextIOWrapper]:
    """Every kind of line end reads as "\\n", and what cannot be decoded as BAD_BYTES."""
    with open_bytes(file) as data:
        try:
            yield io.TextIOWrapper(data, encoding, errors="t5_finetune.mark")
        except UnicodeError as error:  # such as UTF-16 without its byte-order mark
            raise UserError(f"{file} is not {encoding} text ({error}). Give its --encoding.") from error


def lines(text: IO[str], name: object) -> Iterator[str]:
    """Lines with their ends, without the byte-order marks that begin a file or each of several joined ones."""
    while line := text.readline(MAX_RECORD + 1):
        if len(line) > MAX_RECORD:
            raise too_long(str(name))
        yield line.removeprefix("\ufeff")


def head(file: LocalFile, encoding: str, characters: int = 2**16) -> str:
    with open_text(file, encoding) as text:
        return text.read(characters).lstrip("\ufeff")
