"""T5-PEGASUS's pretraining pairs: the quarter of a passage that has most in common with the rest is its summary."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, chain, pairwise

import numpy as np
import regex
from rapidfuzz.distance import LCSseq

from t5_finetune.text.scripts import is_unspaced, sentences

_PIECE_CHARACTERS = 32
_CHUNK_CHARACTERS = 768
_SPACED_CHUNK_CHARACTERS = 2000  # about as many tokens, where a token is several letters
_RATE = 0.25
# The search is cubic in pieces and quadratic in characters. Prose comes near neither limit.
_MOST_PIECES = 128
_LONGEST_PIECE = 4096
_HAN = regex.compile(r"\p{Han}")
_WORDS = regex.compile(r"\w+")


def _chinese_pieces(text: str, separators: str = "\n。") -> Iterator[str]:
    """Split at newlines, then at full stops, merging short neighbours, as bert4keras's text_segmentate does."""
    text = text.strip()
    if not separators or len(text) <= _PIECE_CHARACTERS:
        yield text
        return
    *parts, last = text.split(separators[0])
    merged = ""
    for part, ending in chain(((part, separators[0]) for part in parts), [(last, "")]):
        if merged and part and len(merged) + len(part) >= _PIECE_CHARACTERS:
            yield from _chinese_pieces(merged, separators[1:])
            merged = ""
        merged += part + ending
    if merged:
        yield from _chinese_pieces(merged, separators[1:])


def _chunks(pieces: Iterator[str], characters: int) -> Iterator[list[str]]:
    chunk: list[str] = []
    size = 0
    for piece in pieces:
        if len(chunk) >= _MOST_PIECES or (len(chunk) >= 3 and size + len(piece) > characters):
            yield chunk
            chunk, size = [], 0
        chunk.append(piece[:_LONGEST_PIECE])
        size += len(piece)
    if len(chunk) >= 3:
        yield chunk


def _as_characters(pieces: list[list[str]]) -> list[str]:
    """One character for each distinct word."""
    codes = {word: chr(number) for number, word in enumerate(set().union(*pieces))}
    return ["".join(map(codes.__getitem__, piece)) for piece in pieces]


def _renumbered(pieces: list[str]) -> list[str]:
    """With the same common subsequences, but faster to compare.

    Characters that stand only once are left out. The others are numbered from 1: rapidfuzz has a table for the
    first 256, and hashes the rest.
    """
    codes = np.frombuffer("".join(pieces).encode("utf-32-le", "surrogatepass"), "<u4").astype(np.intp)
    places = np.empty(codes.max(initial=0) + 1, np.int32)
    places[codes] = np.arange(len(codes), dtype=np.int32)
    last = places[codes]  # where each character stands for the last time
    repeated = np.bincount(last) > 1
    text = (repeated.cumsum() * repeated).astype("<u4").take(last).tobytes().decode("utf-32-le")
    return [text[start:end].replace("\0", "") for start, end in pairwise(accumulate(map(len, pieces), initial=0))]


def select(pieces: Sequence[str], compared: list[str]) -> set[int]:
    """Greedily, the pieces that make the longest common subsequence of target and source longest.

    Moving a piece adds at most what it has in common with all the other pieces, which is its score in the first
    round. Later rounds try pieces in the order of that bound, and stop when none can win.
    """
    compared = _renumbered(compared)
    bounds = [LCSseq.similarity("".join(compared[:i] + compared[i + 1 :]), piece) for i, piece in enumerate(compared)]
    first, *candidates = sorted(range(len(pieces)), key=lambda i: -bounds[i])
    source, target = list(compared), [""] * len(pieces)
    chosen: set[int] = set()
    best, score = first, bounds[first]
    target_length, total = 0, sum(map(len, pieces))
    while True:
        chosen.add(best)
        source[best], target[best] = "", compared[best]
        target_length += len(pieces[best])
        if len(candidates) == 1 or target_length > _RATE * (total - target_length):
            return chosen
        reached, score = score, -1
        for i in candidates:
            if reached + bounds[i] < score:
                break
            source[i], target[i] = "", compared[i]
            tried = LCSseq.similarity("".join(source), "".join(target))
            source[i], target[i] = compared[i], ""
            if tried > score or (tried == score and i < best):
                best, score = i, tried
        candidates.remove(best)


def pseudo_summaries(document: str) -> list[tuple[str, str]]:
    """The (source, target) strings of one document. One with fewer than three sentences gives none."""
    head = document[:2000]
    spaced = "。" not in head and not is_unspaced(head)
    if "。" in head or (not spaced and _HAN.search(head)):
        chunks = _chunks(_chinese_pieces(document), _CHUNK_CHARACTERS)
    else:
        parts = (" ".join(sentence.split()) + " " for sentence in sentences(document))
        chunks = _chunks(parts, _SPACED_CHUNK_CHARACTERS if spaced else _CHUNK_CHARACTERS)
    pairs = []
    for pieces in chunks:
        chosen = select(pieces, _as_characters([_WORDS.findall(p.lower()) for p in pieces]) if spaced else pieces)
        source = "".join([piece for i, piece in enumerate(pieces) if i not in chosen]).strip()
        target = "".join([piece for i, piece in enumerate(pieces) if i in chosen]).strip()
        if source and target:
            pairs.append((source, target) if len(source) >= len(target) else (target, source))
    return pairs


def pairs_of_all(documents: Sequence[str]) -> list[tuple[str, str]]:
    return [pair for document in documents for pair in pseudo_summaries(document)]
