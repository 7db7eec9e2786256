"""Opens users' text files, plain or gzip, as text."""

import gzip
import io
import math
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import charset_normalizer

from t5_finetune.errors import UserError

MAX_RECORD = 10_000_000  # characters; a long novel has about three million
JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_SAMPLE_BYTES = 2**20
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "gb18030", "cp950", "cp1252"]


def existing_file(name: str | Path) -> Path:
    path = Path(name).expanduser()
    if not path.is_file():
        raise UserError(f"{path} {'is not a regular file' if path.exists() else 'does not exist'}.")
    return path


def suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def starts_as_json(head: str) -> bool:
    return bool(re.match(r'\ufeff?\s*(\[\s*)?\{\s*"', head))


def too_long(place: str) -> UserError:
    return UserError(f"{place}: a record is longer than the limit of {MAX_RECORD:,} characters.")


def _encoding_of(path: Path, file: IO[bytes]) -> str:
    sample = file.read(_SAMPLE_BYTES)
    if b"\0" not in sample:
        sample += file.readline(4 * MAX_RECORD)  # so that it does not end inside a character
    file.seek(0)
    matches = charset_normalizer.from_bytes(
        sample, threshold=math.inf, cp_isolation=_ENCODINGS, preemptive_behaviour=False
    )
    # Valid UTF-8 and a byte-order mark are no accident, however odd the text; other encodings must read as language.
    names = [m.encoding for m in matches if m.encoding.startswith("utf")] or [
        m.encoding for m in matches if m.chaos < 0.2
    ]
    if len(names) != 1:
        found = f"could be {' or '.join(names)}" if names else "is not in an encoding that can be recognized"
        raise UserError(f"{path} {found}. Save it as UTF-8, or give --encoding.")
    return names[0]


@contextmanager
def open_text(path: Path, encoding: str | None = None) -> Iterator[io.TextIOWrapper]:
    """Every kind of line end reads as "\\n"."""
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rb") as file:
            encoding = encoding or _encoding_of(path, file)
            try:
                text = io.TextIOWrapper(file, encoding)
            except LookupError:
                raise UserError(f"--encoding {encoding} is not an encoding that Python knows.") from None
            yield text
    except UnicodeError as error:
        raise UserError(f"{path} is not all {encoding} text ({error}). Mend it, or give --encoding.") from error
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise UserError(f"{path} is damaged, or is not gzip: {error}") from error


def lines(file: IO[str], name: object) -> Iterator[str]:
    """Lines with their ends, without the byte-order marks that begin a file or each of several joined ones."""
    while line := file.readline(MAX_RECORD + 1):
        if len(line) > MAX_RECORD:
            raise too_long(str(name))
        yield line.removeprefix("\ufeff")
