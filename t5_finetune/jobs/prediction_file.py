"""The file that `generate` writes, and goes on with after a stop."""

import gzip
import json
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from t5_finetune.errors import UserError
from t5_finetune.files import is_gzip, json_lines, replace_text, replacing_file
from t5_finetune.settings.decoding import Decoding
from t5_finetune.text.reading.pairs import Record

_FORMAT_VERSION = 2  # of the hidden file that says which job wrote the output; version 1 did not have the number


def whole_lines(path: Path) -> Iterator[bytes]:
    """Up to where the writing stopped."""
    with gzip.open(path) if is_gzip(path) else path.open("rb") as file, suppress(EOFError, zlib.error):
        yield from (line for line in file if line.endswith(b"\n"))


@contextmanager
def locked(path: Path) -> Iterator[None]:
    path.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(path.with_name(f".{path.name}.lock"), timeout=0)
    try:
        lock.acquire()
    except Timeout:
        raise UserError(f"Another job is writing {path}.") from None
    try:
        yield
    finally:
        lock.release()


def _is_same_job(note: Path, job: dict[str, Any]) -> bool:
    """A setting that is newer than the stored job counts as having had its default."""
    try:
        stored = Decoding().model_dump(mode="json") | {"keep_column": []} | json.loads(note.read_bytes())
    except (OSError, ValueError, TypeError):
        return False
    return stored.get("format_version", 1) <= _FORMAT_VERSION and job.items() <= stored.items()


def rows_done(path: Path, job: dict[str, Any], records: Iterator[Record], overwrite: bool) -> int:
    """How many of `records` the file already answers; they are taken from the iterator. A torn line is removed."""
    note = path.with_name(f".{path.name}.job")
    if overwrite or not path.exists() or not path.stat().st_size:
        replace_text(path, "")
        replace_text(note, json.dumps({"format_version": _FORMAT_VERSION} | job))
        return 0
    refusal = UserError(f"{path} already holds other results. Name another file, or give --overwrite.")
    if not _is_same_job(note, job):
        raise refusal
    done = 0
    with replacing_file(path) as kept:
        for line in whole_lines(path):
            record = next(records, None)
            try:
                row = json.loads(line)
            except ValueError:
                raise refusal from None
            expected = json_lines([{"source": record.source} | (record.kept or {})]) if record else "null"
            if record is None or not isinstance(row, dict) or not json.loads(expected).items() <= row.items():
                raise refusal
            kept.write(line.decode())
            done += 1
    return done
