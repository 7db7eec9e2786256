"""Dropout from a hash instead of a random generator.

A mask depends on a token's seed (made of the run's seed, the update, the example and the position), on the site
in the model and on the feature, and on nothing else. So it is the same under any layout, device count or
accumulation, and when remat computes it a second time.
"""

import numpy as np
from keras import ops

from t5_finetune.model.batch import Tensor

_GOLDEN_RATIO = 0x9E3779B1


def _uint32(value: int) -> Tensor:
    return ops.convert_to_tensor(np.uint32(value % 2**32))


def _scramble(bits: Tensor, shift: int, factor: int) -> Tensor:
    return ops.bitwise_xor(bits, ops.right_shift(bits, _uint32(shift))) * _uint32(factor)


def seeds_at(seeds: Tensor, site: int) -> Tensor:
    """Independent seeds for one layer, or for one site within it."""
    return _scramble(seeds + _uint32((site + 1) * 0x85EBCA6B), 15, 0x2C1B3C6D)


def _random_bits(seeds: Tensor, counters: Tensor) -> Tensor:
    bits = seeds + ops.cast(counters, "uint32") * _uint32(_GOLDEN_RATIO)
    return _scramble(_scramble(bits, 16, 0x7FEB352D), 15, 0x846CA68B)


def uniform(seeds: Tensor, counter: Tensor) -> Tensor:
    """For each seed, its draw number `counter`, in [0, 1)."""
    return ops.cast(ops.right_shift(_random_bits(seeds, counter), _uint32(8)), "float32") * 2.0**-24


def dropout(values: Tensor, seeds: Tensor, features: Tensor, rate: float) -> Tensor:
    """`seeds` (one a token) and `features` (their numbers within a token) broadcast to the shape of `values`."""
    kept = _random_bits(seeds, features) >= _uint32(int(rate * 2**32))
    return ops.where(kept, values * (1 / (1 - rate)), ops.zeros((), values.dtype))


def token_dropout(values: Tensor, seeds: Tensor | None, site: int, rate: float) -> Tensor:
    """Dropout on flat [tokens, features] values."""
    if not rate:
        return values
    return dropout(values, seeds_at(seeds, site)[:, None], np.arange(values.shape[-1], dtype=np.int32), rate)
