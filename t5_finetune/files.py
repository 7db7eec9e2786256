"""Writes that a crash cannot leave half done, checksums, and the cache folder."""

import gzip
import hashlib
import json
import os
import shutil
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, Literal, cast

import platformdirs
import xxhash

from t5_finetune.errors import UserError

_CACHED_SECONDS = 14 * 24 * 3600
_OTHER_FORMATS = (".csv", ".tsv", ".xlsx", ".parquet", ".zip", ".bz2", ".xz", ".zst")


def cache_folder(name: str) -> Path:
    """Entries that have not been touched for two weeks are removed, if the folder is one that we made."""
    chosen = os.environ.get("T5_FINETUNE_CACHE")
    root = Path(chosen or platformdirs.user_cache_dir("t5-finetune"))
    root.mkdir(parents=True, exist_ok=True)
    folder, mark = root / name, root / f".{name}.t5-finetune"
    with suppress(FileExistsError):
        folder.mkdir(mode=0o700)  # token ids give the user's text back, and compiled programs are code
        mark.touch()
    for entry in folder.iterdir() if mark.exists() or not chosen else ():
        with suppress(OSError):  # another process got there first
            if time.time() - entry.stat().st_mtime > _CACHED_SECONDS:
                shutil.rmtree(entry) if entry.is_dir() else entry.unlink()
    return folder


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, cast(Any, xxhash.xxh3_128)).hexdigest()


def sampled_checksum(paths: Iterable[Path]) -> str:
    """Of each file's size and 16 samples of its bytes, so that files of any size are known again quickly."""
    digest = xxhash.xxh3_64()
    for path in paths:
        size = path.stat().st_size
        digest.update(b"%d:" % size)
        with path.open("rb") as file:
            for offset in range(0, size, max(2**18, size // 16)):
                file.seek(offset)
                digest.update(file.read(2**18))
    return digest.hexdigest()


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def is_stream(path: Path) -> bool:
    """Whether it is a pipe or a device, such as /dev/stdout, which can only be written from start to end."""
    is_descriptor = path.is_symlink() and path.is_relative_to("/dev")
    return is_descriptor or (path.exists() and not path.is_file() and not path.is_dir())


def is_gzip(path: Path) -> bool:
    return path.suffix.lower() == ".gz"


def open_for_writing(path: Path, mode: Literal["wt", "at"], compressed: bool) -> IO[str]:
    return gzip.open(path, mode, encoding="utf-8") if compressed else path.open(mode, encoding="utf-8")


def output_file(name: str, inputs: Iterable[Path] = ()) -> Path:
    """The path for JSON Lines that the user names, checked."""
    path = Path(name).expanduser()
    if path.is_dir():
        raise UserError(f"--output {name!r} is a folder. Name a file.")
    if Path(path.name.lower().removesuffix(".gz")).suffix in _OTHER_FORMATS:
        raise UserError(f"--output {name!r} would hold JSON Lines. End its name in .jsonl or .jsonl.gz.")
    if path.is_file() and any(path.samefile(source) for source in inputs):
        raise UserError(f"--output {name!r} is the same file as the input.")
    return path


@contextmanager
def replacing_file(path: Path) -> Iterator[IO[str]]:
    """Yield a file that takes the place of `path` once it is whole. It is compressed if the name ends in .gz."""
    compressed = is_gzip(path)
    if is_stream(path):
        with open_for_writing(path, "at", compressed) as file:
            yield file
        return
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    try:
        with open_for_writing(partial, "wt", compressed) as file:
            if path.exists():
                shutil.copymode(path, partial)
            yield file
        _flush(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def replace_text(path: Path, text: str) -> None:
    with replacing_file(path) as file:
        file.write(text)


def json_lines(rows: Iterable[dict[str, Any]]) -> str:
    lines = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
    # JSON allows these as they are, but many readers end a line at them.
    return lines.replace("\u2028", "\\u2028").replace("\u2029", "\\u2029").replace("\x85", "\\u0085")


@contextmanager
def replacing_folder(path: Path, keep_as: Path | None = None) -> Iterator[Path]:
    """Yield an empty folder that becomes `path` once it is whole and on disk.

    What stood at `path` moves to `keep_as`, or is deleted last. A crash between the two renames leaves it there.
    """
    partial = path.with_name(f".{path.name}.partial")
    old = keep_as or path.with_name(f".{path.name}.old")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    try:
        if path.exists():
            shutil.copymode(path, partial)
        yield partial
        for written in [*partial.rglob("*"), partial]:
            _flush(written)
        if path.exists():
            shutil.rmtree(old, ignore_errors=True)
            path.rename(old)
        partial.rename(path)
        _flush(path.parent)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    if keep_as is None:
        shutil.rmtree(old, ignore_errors=True)


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """`replacing_folder` for a path that the user names, which must hold nothing yet."""
    path = path.expanduser()
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise UserError(f"{path} already exists. Name a new or empty folder.")
    with replacing_folder(path.resolve()) as folder:
        yield folder
