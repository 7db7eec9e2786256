"""Looks up many words at once in NumPy arrays, where a dict of strings spends its time on cache misses.

Words come as one run of UTF-16 units, with a NUL after each. A word of up to four units is its own 64-bit key.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain, pairwise

import numpy as np

_NO_ID, _UNLISTED = -1, -2
_KEY_UNITS = 4
_KEY_MASKS = np.array([2 ** (16 * units) - 1 for units in range(_KEY_UNITS + 1)] + [0], np.uint64)
_SPREAD = np.uint64(0x9E3779B97F4A7C15)  # odd, so that no two keys get the same hash
_BUCKET_BITS = 16
_BUCKET_SHIFT = np.uint64(64 - _BUCKET_BITS)


def _run(words: list[str]) -> bytes:
    return ("\0".join(words) + "\0").encode("utf-16-le")


def _parse(run: bytes) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """The units, and each word's start, length and key. The key of a longer word is 0."""
    units = np.frombuffer(run, "<u2")
    ends = np.flatnonzero(units == 0)
    lengths = np.diff(ends, prepend=-1) - 1
    starts = ends - lengths
    keys = np.ndarray(len(units), "<u8", run + bytes(8), strides=(2,))[starts]
    return units, starts, lengths, keys & _KEY_MASKS[np.minimum(lengths, _KEY_UNITS + 1)]


class WordTable:
    def __init__(
        self, vocab: Mapping[str, int], alone: Mapping[str, int], spell: Callable[[str], Sequence[int]]
    ) -> None:
        """`alone` has the ids of the characters that are tokens by themselves inside a word that `vocab` lacks.

        `spell` gives the ids of any word, at most one a character. It is asked about those that the arrays leave open.
        """
        self._spell = spell
        listed = [word for word in vocab if "\0" not in word]
        units, starts, lengths, keys = _parse(_run(listed))
        ids = np.array([vocab[word] for word in listed], np.int32)
        self._alone = np.full(2**16, _UNLISTED, np.int32)
        self._alone[[0, *map(ord, alone)]] = [_NO_ID, *alone.values()]
        self._single = self._alone.copy()
        self._single[units[starts[lengths == 1]]] = ids[lengths == 1]
        hashes, ids = keys[keys >= 2**16] * _SPREAD, ids[keys >= 2**16]
        order = np.argsort(hashes)
        self._hashes, self._ids = np.append(hashes[order], ~np.uint64(0)), np.append(ids[order], _UNLISTED)
        self._buckets = np.searchsorted(self._hashes, np.arange(2**_BUCKET_BITS, dtype=np.uint64) << _BUCKET_SHIFT)

    def _find(self, keys: np.ndarray) -> np.ndarray:
        """The id of each key, or _UNLISTED. It walks on from the first hash of the key's bucket."""
        hashes = keys * _SPREAD
        places = self._buckets[hashes >> _BUCKET_SHIFT]
        behind = np.arange(len(keys))
        while len(behind := behind[self._hashes[places[behind]] < hashes[behind]]):
            places[behind] += 1
        return np.where(self._hashes[places] == hashes, self._ids[places], _UNLISTED)

    def ids(self, texts: Iterable[list[str]]) -> list[np.ndarray]:
        """The ids of each text, given as words that hold no NUL. A word's ids are put in the places of its units."""
        runs = list(map(_run, texts))
        run = b"".join(runs)
        units, starts, lengths, keys = _parse(run)
        ids = self._alone[units]
        single = starts[lengths == 1]
        ids[single] = self._single[units[single]]
        unsettled = (np.minimum.reduceat(ids, starts) == _UNLISTED) | (lengths > _KEY_UNITS)

        several = np.flatnonzero(keys >= 2**16)
        listed = self._find(keys[several])
        found, replaced = several[listed >= 0], unsettled.copy()
        unsettled[found], replaced[found] = False, True
        ids[np.repeat(replaced, lengths + 1)] = _NO_ID
        ids[starts[found]] = listed[listed >= 0]

        words = units[np.repeat(unsettled, lengths + 1)].tobytes().decode("utf-16-le").split("\0")[:-1]
        spelled = list(map(self._spell, words))
        counts = np.array([*map(len, spelled)], np.int64)
        shifts = np.repeat(starts[unsettled] - (np.cumsum(counts) - counts), counts)
        ids[shifts + np.arange(len(shifts))] = list(chain.from_iterable(spelled))

        kept = np.flatnonzero(ids >= 0)
        ids, bounds = ids[kept], np.searchsorted(kept, np.cumsum([0, *map(len, runs)]) // 2)
        return [ids[start:end] for start, end in pairwise(bounds.tolist())]
