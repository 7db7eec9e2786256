"""Updates that all hold about the same number of tokens, so that one compiled shape fits them with little padding.

The examples are sorted by length and cut into as many strata as an update has examples. Each update takes one from
each stratum, at random. Every example still comes once in an epoch, and every update has long and short ones.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from t5_finetune.feed.examples import Example, lengths_of
from t5_finetune.workers import batched


def balanced(lengths: np.ndarray, batch_size: int) -> np.ndarray:
    """A new order for examples that are already shuffled, whose tokens are `lengths`. A last short update stays."""
    updates = len(lengths) // batch_size
    whole = updates * batch_size
    strata = np.argsort(lengths[:whole], kind="stable").astype(np.uint32).reshape(batch_size, updates)
    strata.sort(axis=1)  # each goes back to its shuffled order
    return np.concatenate([strata.T.ravel(), np.arange(whole, len(lengths), dtype=np.uint32)])


def shuffled_batches(examples: Sequence[Example], batch_size: int, is_balanced: bool) -> Iterator[list[Example]]:
    """Of examples in memory, in an order that is the same every time."""
    order = np.random.default_rng(0).permutation(len(examples))
    if is_balanced:
        order = order[balanced(lengths_of(examples).sum(axis=1)[order], batch_size)]
    return batched((examples[number] for number in order), batch_size)
