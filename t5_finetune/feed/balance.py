"""Updates that all hold about the same number of tokens, so that one compiled shape fits them with little padding.

The examples are sorted by length and cut into as many strata as an update has examples. Each update takes one from
each stratum, at random. Every example still comes once in an epoch, and every update has long and short ones.
"""

import numpy as np


def balanced(lengths: np.ndarray, batch_size: int) -> np.ndarray:
    """A new order for examples that are already shuffled, whose tokens are `lengths`. A last short update stays."""
    updates = len(lengths) // batch_size
    whole = updates * batch_size
    strata = np.argsort(lengths[:whole], kind="stable").astype(np.uint32).reshape(batch_size, updates)
    strata.sort(axis=1)  # each goes back to its shuffled order
    return np.concatenate([strata.T.ravel(), np.arange(whole, len(lengths), dtype=np.uint32)])
