"""A pair file, checked and tokenized once, and kept on disk so that its size does not matter."""

import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Self

import numpy as np
import xxhash
from filelock import FileLock

from t5_finetune.console import say
from t5_finetune.feed.layout import Example
from t5_finetune.files import cache_folder, checksum, replacing_folder
from t5_finetune.settings.data import Lengths
from t5_finetune.text.reading.pairs import PairFile
from t5_finetune.text.tokenizers.base import Tokenizer
from t5_finetune.workers import default_workers, parallel_map

_CACHE_VERSION = 1  # rises whenever a file could read or tokenize differently
_PARALLEL_BYTES = 20_000_000
_CHUNK_CHARACTERS = 100_000
# For each pair: tokens kept, tokens before cutting, and unknown tokens, on each side; and hashes of its text.
_FACTS = np.dtype([("kept", "i4", 2), ("whole", "i4", 2), ("unknown", "i4", 2), ("source", "u8"), ("pair", "u8")])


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


def _encode(encoder: Encoder, pairs: list[tuple[str, str]]) -> tuple[bytes, bytes]:
    tokenizer = encoder.tokenizer
    facts, kept = np.zeros(len(pairs), _FACTS), []
    sides = [encoder.prefix + source for source, _ in pairs], [target for _, target in pairs]
    for side, (texts, limit) in enumerate(zip(sides, encoder.limits, strict=True)):
        whole = tokenizer.ids_of_all(texts)
        kept.append(tokenizer.wrap_all(whole, limit))
        facts["kept"][:, side], facts["whole"][:, side] = [*map(len, kept[side])], [*map(len, whole)]
        rows = np.repeat(np.arange(len(pairs)), facts["whole"][:, side])
        facts["unknown"][:, side] = np.bincount(rows[np.concatenate(whole) == tokenizer.unknown_id], None, len(pairs))
    facts["whole"] += len(tokenizer.wrap([]))
    facts["source"] = hashes = [xxhash.xxh3_64_intdigest(source.encode()) for source, _ in pairs]
    facts["pair"] = [xxhash.xxh3_64_intdigest(text.encode(), own) for text, own in zip(sides[1], hashes, strict=True)]
    return np.concatenate([*chain(*zip(*kept, strict=True))]).astype(encoder.dtype).tobytes(), facts.tobytes()


def _chunks(file: PairFile) -> Iterator[list[tuple[str, str]]]:
    chunk, size = [], 0
    for source, references in file:
        chunk.append((source, references[0]))
        size += len(source) + len(references[0])
        if size > _CHUNK_CHARACTERS:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


def _write(file: PairFile, encoder: Encoder, workers: int | None, folder: Path) -> None:
    large = file.path.stat().st_size > _PARALLEL_BYTES / (4 if file.path.suffix in (".gz", ".parquet") else 1)
    if large:
        say(f"Checking and tokenizing {file.path.name}; later runs reuse the result.")
    workers = (default_workers() if workers is None else workers) if large else 0
    with (folder / "ids").open("wb") as ids, (folder / "facts").open("wb") as facts:
        for chunk_ids, chunk_facts in parallel_map(partial(_encode, encoder), _chunks(file), workers):
            ids.write(chunk_ids)
            facts.write(chunk_facts)
    (folder / "notes.json").write_text(json.dumps(file.left_out()))


class EncodedPairs:
    def __init__(self, file: PairFile, encoder: Encoder, workers: int | None = None) -> None:
        self.file, self.encoder = file, encoder
        tokenizer = encoder.tokenizer
        key = [_CACHE_VERSION, file.path.name, checksum(file.path), file.options.model_dump(), tokenizer.fingerprint]
        key += [encoder.prefix, encoder.max_source_length, encoder.max_target_length]
        cache = cache_folder("tokens")
        folder = cache / xxhash.xxh3_128_hexdigest(json.dumps(key).encode())
        with FileLock(cache / f"{folder.name[:2]}.lock"):
            if not (folder / "ids").exists():
                with replacing_folder(folder) as new:
                    _write(file, encoder, workers, new)
            os.utime(folder)
        self.notes: list[str] = json.loads((folder / "notes.json").read_text())
        self.facts = np.fromfile(folder / "facts", _FACTS)
        self.lengths = self.facts["kept"]
        self._starts = np.concatenate([[0], np.cumsum(self.lengths.sum(axis=1))])
        self._ids: np.ndarray = np.memmap(folder / "ids", encoder.dtype, "r")

    def __len__(self) -> int:
        return len(self.facts)

    def __getitem__(self, row: int) -> Example:
        ids = np.array(self._ids[self._starts[row] : self._starts[row + 1]], np.int32)
        return ids[: self.lengths[row, 0]], ids[self.lengths[row, 0] :]

    @property
    def fingerprint(self) -> str:
        """Of the pairs, not of the file: saving it again in another form leaves this as it is."""
        return xxhash.xxh3_64_hexdigest(self.facts["pair"].tobytes())
