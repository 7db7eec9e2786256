"""Dropout from a hash instead of a random generator.

A mask depends on a token's key (seed, update, example, position), the site and the feature, and on nothing else.
So it is the same under any layout, device count or accumulation, and when remat computes it a second time.
"""

from typing import Any

import numpy as np
from keras import ops

Tensor = Any
_GOLDEN = 0x9E3779B1


def _word(value: int) -> Tensor:
    return ops.convert_to_tensor(np.uint32(value % 2**32))


def _scramble(words: Tensor, shift: int, factor: int) -> Tensor:
    return ops.bitwise_xor(words, ops.right_shift(words, _word(shift))) * _word(factor)


def fold(keys: Tensor, site: int) -> Tensor:
    """Keys for one layer, or for one site within it."""
    return _scramble(keys + _word((site + 1) * 0x85EBCA6B), 15, 0x2C1B3C6D)


def _bits(keys: Tensor, numbers: Tensor) -> Tensor:
    return _scramble(_scramble(keys + ops.cast(numbers, "uint32") * _word(_GOLDEN), 16, 0x7FEB352D), 15, 0x846CA68B)


def uniform(keys: Tensor, number: Tensor) -> Tensor:
    """The draw of this number, in [0, 1), for each key."""
    return ops.cast(ops.right_shift(_bits(keys, number), _word(8)), "float32") * 2.0**-24


def dropout(values: Tensor, keys: Tensor, features: Tensor, rate: float) -> Tensor:
    """`keys` (one a token) and `features` (their numbers within a token) broadcast to the shape of `values`."""
    kept = _bits(keys, features) >= _word(int(rate * 2**32))
    return ops.where(kept, values * (1 / (1 - rate)), ops.zeros((), values.dtype))
