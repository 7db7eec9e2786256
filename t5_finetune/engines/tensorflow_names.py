"""Traces a program under names that another process will choose too, so that it is found in the compile cache.

TensorFlow ends a traced function's name with a counter that every eager tensor advances, and the cache's key includes
those names. A resumed run would therefore compile everything again. While a program is traced here, the counter is
replaced with one that starts from a number which follows from the program's name and shapes.
"""

from collections import Counter
from contextlib import AbstractContextManager
from itertools import count
from threading import Lock, get_ident
from typing import Any
from unittest.mock import patch

import xxhash

from t5_finetune.machine.tensorflow import tf

from tensorflow.python.framework import ops  # isort: skip (after the line above, which configures TensorFlow)

_times_traced: Counter[str] = Counter()  # names must still differ within a process
_tracing = Lock()


def _describe(leaf: Any) -> str:
    if not tf.is_tensor(leaf):
        return repr(leaf)
    return f"{isinstance(leaf, tf.Variable)} {leaf.dtype.name} {leaf.shape}"


def _counting_from(start: int) -> AbstractContextManager:
    """Only on this thread. Tensors that another one makes meanwhile must not take its numbers."""
    numbers, usual, thread = count(start), ops.uid, get_ident()
    return patch.object(ops, "uid", lambda: next(numbers) if get_ident() == thread else usual())


def traced(program: Any, arguments: tuple) -> Any:
    """The concrete function of a tf.function for these arguments."""
    key = f"{program.__name__} {tf.nest.map_structure(_describe, arguments)}"
    known = vars(program).setdefault("named_traces", {})  # they must end with the program, and with its variables
    if key not in known:
        with _tracing:
            _times_traced[key] += 1
            # Far above TensorFlow's own counter, with room for 2**24 numbers before the next possible start.
            start = (2**37 + xxhash.xxh3_64_intdigest(f"{key} {_times_traced[key]}".encode()) % 2**37) << 24
            with _counting_from(start):
                known[key] = program.get_concrete_function(*arguments)
        # TensorFlow never frees a graph with a custom gradient, which must not keep the variables it was traced with.
        known[key].graph._resource_tensor_inputs.clear()
    return known[key]
