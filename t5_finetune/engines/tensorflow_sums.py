"""Each replica's running sums of gradients and totals, kept in buckets that the all-reduce takes as they are."""

import ctypes
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from t5_finetune.engines.base import Tensors
from t5_finetune.engines.tensorflow_replicas import Replicas, nothing
from t5_finetune.machine.tensorflow import read, tf
from t5_finetune.model.batch import Tensor, Totals
from t5_finetune.model.parameters import Parameter

BUCKET_VALUES = 2**24  # 64 MB of float32
_ALIGNMENT = 64  # values; a slice that ends at such a boundary shares its tensor's buffer


def in_groups(sizes: Sequence[int], capacity: int) -> list[list[int]]:
    """The places in `sizes`, in runs that each hold at most `capacity`. A larger item stands alone."""
    groups: list[list[int]] = []
    filled = 0
    for place, size in enumerate(sizes):
        if not groups or filled + size > capacity:
            groups.append([])
            filled = 0
        groups[-1].append(place)
        filled += size
    return groups


def _view(memory: Tensor, shape: tuple[int, ...], dtype: Any) -> Tensor:
    """The start of a float32 tensor's buffer, as a tensor of another shape and dtype. Nothing is copied."""
    return tf.reshape(tf.reshape(tf.bitcast(memory, dtype), (-1,))[: math.prod(shape)], shape)


class Sums:
    """A bucket is one sum in its own shape, or several joined end to end. A lone replica joins nothing."""

    def __init__(
        self, replicas: Replicas, parameters: Mapping[str, Parameter], zero_totals: Totals, dtype: str
    ) -> None:
        self._replicas, self._names, self._zero_totals, self.dtype = replicas, list(parameters), zero_totals, dtype
        self._shapes = [parameter.shape for parameter in parameters.values()] + [() for _ in zero_totals]
        self._sizes = [math.prod(shape) for shape in self._shapes]
        dtypes = [parameter.gradient_dtype(dtype) for parameter in parameters.values()]
        dtypes += ["float32" for _ in zero_totals]
        assert dtype == "float32" or replicas.in_sync == 1
        self._groups = in_groups(self._sizes, BUCKET_VALUES if replicas.in_sync > 1 else 0)
        self.shapes = [self._bucket_shape(group) for group in self._groups]
        self._dtypes = [tf.as_dtype(dtypes[group[0]]) for group in self._groups]
        self.buckets: list[list[Any]] = []  # for each replica, its variables
        for device in replicas.devices:
            with tf.device(device):
                self.buckets.append([tf.Variable(nothing(kind), shape=tf.TensorShape(None)) for kind in self._dtypes])
        for replica in range(len(replicas.devices)):
            self._allocate(replica)

    def _bucket_shape(self, group: list[int]) -> tuple[int, ...]:
        if len(group) == 1:
            return self._shapes[group[0]]
        return (-(-sum(self._sizes[place] for place in group) // _ALIGNMENT) * _ALIGNMENT,)

    def _allocate(self, replica: int) -> None:
        with tf.device(self._replicas.devices[replica]):
            for variable, shape in zip(self.buckets[replica], self.shapes, strict=True):
                variable.assign(np.zeros(shape, variable.dtype.as_numpy_dtype), read_value=False)

    def release(self) -> None:
        """For good. Graphs that were traced with the variables may keep them."""
        for replica in range(len(self.buckets)):
            self._release(replica)

    def _release(self, replica: int) -> None:
        with tf.device(self._replicas.devices[replica]):
            for variable in self.buckets[replica]:
                variable.assign(nothing(variable.dtype), read_value=False)

    @property
    def bytes_on_a_replica(self) -> int:
        return sum(math.prod(shape) * dtype.size for shape, dtype in zip(self.shapes, self._dtypes, strict=True))

    def values_of(self, variables: Sequence[Any]) -> list[Tensor]:
        values = read(list(variables))
        for value, shape in zip(values, self.shapes, strict=True):
            value.set_shape(shape)
        return values

    def join(self, gradients: Tensors, totals: Totals) -> list[Tensor]:
        tensors = [*(gradients[name] for name in self._names), *totals]
        buckets = []
        for group, shape, dtype in zip(self._groups, self.shapes, self._dtypes, strict=True):
            members = [tf.cast(tensors[place], dtype) for place in group]
            if len(group) == 1:
                buckets.append(members[0])
                continue
            padding = tf.zeros(shape[0] - sum(self._sizes[place] for place in group), dtype)
            buckets.append(tf.concat([*(tf.reshape(member, (-1,)) for member in members), padding], axis=0))
        return buckets

    def split(self, buckets: Sequence[Tensor]) -> tuple[Tensors, Totals]:
        """In float32."""
        tensors = [None] * len(self._shapes)
        for group, bucket in zip(self._groups, buckets, strict=True):
            parts = [bucket] if len(group) == 1 else tf.split(bucket, [*(self._sizes[place] for place in group), -1])
            for place, part in zip(group, parts, strict=False):
                tensors[place] = tf.cast(tf.reshape(part, self._shapes[place]), tf.float32)
        totals = tf.nest.pack_sequence_as(self._zero_totals, tensors[len(self._names) :])
        return dict(zip(self._names, tensors, strict=False)), totals

    def all_reduce(self) -> None:
        self._replicas.all_reduce(self.buckets, self.shapes)

    @contextmanager
    def borrowed(self, replica: int, weights: Mapping[str, Any]) -> Iterator[None]:
        """While this lasts, one pass on the replica takes as much memory as usual, and may safely run out of it.

        XLA overwrites a variable's buffer if nothing else refers to it, and frees that buffer if the launch fails,
        while the variable still points at it. So the sums give up their memory and point at the buffers of weights, or
        of a spare block, that are also held here. XLA then allocates new ones.

        The spare block is the pass's margin. It is taken first, so that it fences the sums' memory off from the rest:
        if XLA's working memory spread into it, the new sums would fail, and XLA would never give the former back.
        """
        held = []
        try:
            with tf.device(self._replicas.devices[replica]):
                spare = tf.raw_ops.Empty(shape=[BUCKET_VALUES], dtype=tf.float32, init=False)
                self._release(replica)
                for group, shape, variable in zip(self._groups, self.shapes, self.buckets[replica], strict=True):
                    is_a_gradient = len(group) == 1 and group[0] < len(self._names)
                    memory = weights[self._names[group[0]]].read_value() if is_a_gradient else spare
                    held.append(_view(memory, shape, variable.dtype))
                    del memory
                    variable.assign(held[-1], read_value=False)
            yield
        finally:
            # In this order the sums come to lie beside the weights, and the free memory stays in one piece.
            self._release(replica)
            spare = None
            held.clear()
            self._allocate(replica)


def abandon(variables: object) -> None:
    """Keep these from ever being freed: a launch that failed has freed their buffers, and a second time would abort."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(variables))
