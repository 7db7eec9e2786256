"""Pair files, checked and tokenized once, and kept on disk so that their size does not matter."""

import array
import json
import os
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Self

import numpy as np
import xxhash
from filelock import FileLock

from t5_finetune.console import say
from t5_finetune.feed.examples import Example
from t5_finetune.files import cache_folder, checksum, replacing_folder
from t5_finetune.settings.data import Lengths
from t5_finetune.text.reading.pairs import PairFile
from t5_finetune.text.tokenizers.base import Tokenizer
from t5_finetune.workers import default_workers, parallel_map

_CACHE_VERSION = 2  # rises whenever a file could read or tokenize differently
_PARALLEL_BYTES = 20_000_000
_CHUNK_CHARACTERS = 100_000
_CACHED = ("ids", "facts", "notes.json")
# For each pair: tokens kept, tokens before cutting, and unknown tokens, on each side; and hashes of its text.
_FACTS = np.dtype([("kept", "i4", 2), ("whole", "i4", 2), ("unknown", "i4", 2), ("source", "u8"), ("pair", "u8")])

Chunk = list[tuple[str, str]]


@dataclass(frozen=True)
class Encoder:
    tokenizer: Tokenizer
    prefix: str
    max_source_length: int
    max_target_length: int

    @classmethod
    def of(cls, tokenizer: Tokenizer, settings: Lengths) -> Self:
        return cls(tokenizer, settings.prefix, settings.max_source_length, settings.max_target_length)

    @property
    def limits(self) -> tuple[int, int]:
        return self.max_source_length, self.max_target_length

    @property
    def dtype(self) -> type:
        return np.uint16 if self.tokenizer.vocab_size < 2**16 else np.uint32


def _hashes(pairs: Chunk) -> tuple[list[int], list[int]]:
    """Of each source, and of each pair."""
    sources = [xxhash.xxh3_64_intdigest(source.encode()) for source, _ in pairs]
    seeded = zip(pairs, sources, strict=True)
    return sources, [xxhash.xxh3_64_intdigest(target.encode(), seed) for (_, target), seed in seeded]


def _encode(encoder: Encoder, pairs: Chunk) -> tuple[bytes, bytes]:
    tokenizer, (source_limit, target_limit) = encoder.tokenizer, encoder.limits
    ids = array.array(np.dtype(encoder.dtype).char)
    counts: list[int] = []
    for source, target in pairs:
        for text, limit in ((encoder.prefix + source, source_limit), (target, target_limit)):
            whole = tokenizer.ids(text)
            kept = tokenizer.wrap(whole, limit)
            ids.fromlist(kept)
            counts += len(kept), len(whole), whole.count(tokenizer.unknown_id)
    facts = np.zeros(len(pairs), _FACTS)
    facts["kept"], facts["whole"], facts["unknown"] = np.reshape(counts, (-1, 2, 3)).transpose(2, 0, 1)
    facts["whole"] += len(tokenizer.wrap([]))
    facts["source"], facts["pair"] = _hashes(pairs)
    return ids.tobytes(), facts.tobytes()


def _chunks(file: PairFile) -> Iterator[Chunk]:
    chunk, size = [], 0
    for source, references, _ in file:
        chunk.append((source, references[0]))
        size += len(source) + len(references[0])
        if size > _CHUNK_CHARACTERS:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


def fingerprint_of(file: PairFile) -> str:
    """`EncodedPairs.fingerprint`, by a pass over the text."""
    digest = xxhash.xxh3_64()
    for chunk in _chunks(file):
        digest.update(np.array(_hashes(chunk)[1], np.uint64).tobytes())
    return digest.hexdigest()


def _checksums(folder: Path) -> str:
    return " ".join(checksum(folder / name) for name in _CACHED)


def _is_whole(folder: Path) -> bool:
    try:
        return (folder / "checksums").read_bytes() == _checksums(folder).encode()
    except OSError:
        return False


def _write(files: dict[Path, PairFile], encoder: Encoder, workers: int | None) -> None:
    """One set of workers serves all the files, since each worker takes a second or more to start."""
    is_large = sum(file.text_bytes for file in files.values()) > _PARALLEL_BYTES
    if is_large:
        say("Checking and tokenizing the data; later runs reuse the result.")
    destinations: deque[Path] = deque()

    def chunks() -> Iterator[Chunk]:
        for folder, file in files.items():
            for chunk in _chunks(file):
                destinations.append(folder)
                yield chunk

    workers = default_workers() if workers is None else workers
    with closing(parallel_map(partial(_encode, encoder), chunks(), workers if is_large else 0)) as results:
        for folder, encoded in groupby(results, lambda _: destinations.popleft()):
            with replacing_folder(folder) as new:
                with (new / "ids").open("wb") as ids, (new / "facts").open("wb") as facts:
                    for chunk_ids, chunk_facts in encoded:
                        ids.write(chunk_ids)
                        facts.write(chunk_facts)
                (new / "notes.json").write_text(json.dumps(files[folder].left_out()))
                (new / "checksums").write_text(_checksums(new))


class EncodedPairs:
    def __init__(self, file: PairFile, encoder: Encoder, folder: Path) -> None:
        """`encode_files` makes these."""
        self.file, self.encoder = file, encoder
        self.notes: list[str] = json.loads((folder / "notes.json").read_text())
        self._facts_path, self._ids_path = folder / "facts", folder / "ids"
        self.lengths = np.array(self.facts["kept"])
        self._starts = np.concatenate([[0], np.cumsum(self.lengths.sum(axis=1))])
        self._ids_file = os.open(self._ids_path, os.O_RDONLY)  # not mapped: the pages that were read would stay
        weakref.finalize(self, os.close, self._ids_file)

    @property
    def facts(self) -> np.ndarray:
        """Mapped anew for each use, so that they take no memory while the model trains."""
        return np.memmap(self._facts_path, _FACTS, "r")

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, row: int) -> Example:
        dtype = np.dtype(self.encoder.dtype)
        start, end = self._starts[row : row + 2] * dtype.itemsize
        ids = np.frombuffer(os.pread(self._ids_file, end - start, start), dtype).astype(np.int32)
        return ids[: self.lengths[row, 0]], ids[self.lengths[row, 0] :]

    def is_used(self) -> np.ndarray:
        """For each token, whether any pair has it."""
        found = np.zeros(self.encoder.tokenizer.vocab_size, bool)
        with self._ids_path.open("rb") as file:
            while piece := file.read(2**19):
                found[np.frombuffer(piece, self.encoder.dtype).astype(np.intp)] = True
        return found

    @property
    def fingerprint(self) -> str:
        """Of the pairs, not of the file: saving it again in another form leaves this as it is."""
        return xxhash.xxh3_64_hexdigest(self.facts["pair"].tobytes())


def encode_files(files: Sequence[PairFile], encoder: Encoder, workers: int | None = None) -> list[EncodedPairs]:
    """From the cache, where its checksums show that it is whole."""
    cache = cache_folder("tokens")
    encoding = [_CACHE_VERSION, encoder.tokenizer.fingerprint, encoder.prefix, *encoder.limits]
    folders = [cache / xxhash.xxh3_128_hexdigest(json.dumps([file.key, *encoding]).encode()) for file in files]
    with ExitStack() as locks:
        for name in sorted({folder.name[:2] for folder in folders}):
            locks.enter_context(FileLock(cache / f"{name}.lock"))
        missing = {folder: file for folder, file in zip(folders, files, strict=True) if not _is_whole(folder)}
        for folder in filter(Path.exists, missing):
            say(f"The token cache of {missing[folder].name} is damaged, and is made again.")
        _write(missing, encoder, workers)
        for folder in folders:
            os.utime(folder)
        return [EncodedPairs(file, encoder, folder) for file, folder in zip(files, folders, strict=True)]
