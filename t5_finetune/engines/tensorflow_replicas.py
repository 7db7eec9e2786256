"""TensorFlow's devices as replicas: their copies of variables, their inputs, their memory and the all-reduce."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from t5_finetune.engines.base import OutOfMemory, Variables
from t5_finetune.engines.tensorflow_names import traced
from t5_finetune.machine.tensorflow import allocator_limits, read, tf

_UNITS = {"B": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30, "TiB": 2**40}


def nothing(dtype: Any) -> np.ndarray:
    """What a variable holds while it has given up its buffer."""
    return np.zeros(0, dtype.as_numpy_dtype)


@contextmanager
def reporting_memory() -> Iterator[None]:
    try:
        yield
    except tf.errors.OpError as error:
        # A failed copy to a device has another type than a failed allocation.
        if not isinstance(error, tf.errors.ResourceExhaustedError) and "Dst tensor is not init" not in error.message:
            raise
        size = re.search(rf"trying to allocate ([\d.]+)({'|'.join(_UNITS)})", error.message)
        raise OutOfMemory(needed=int(float(size[1]) * _UNITS[size[2]]) if size else None) from error


def on_the_host(arrays: Any) -> Any:
    """A program's inputs as tensors. Left to itself, TensorFlow passes some types through the first GPU, and waits."""
    with tf.device("/CPU:0"):
        return read(arrays)


class Replicas:
    def __init__(self, devices: list[str], host: str, cluster_strategy: Any = None) -> None:
        self.devices, self.host, self.on_gpu = devices, host, "GPU" in devices[0]
        self.has_several_gpus = self.on_gpu and len(devices) > 1  # each compiles for itself, where CPUs share
        # Gradients are summed in buckets that are already joined, so the strategy is to pack nothing.
        reducer = tf.distribute.NcclAllReduce(num_packs=0) if self.on_gpu else tf.distribute.ReductionToOneDevice()
        self.strategy = tf.distribute.MirroredStrategy(devices, reducer)
        self._reducing_strategy = cluster_strategy or self.strategy
        self.in_sync: int = self._reducing_strategy.num_replicas_in_sync  # over all machines

    def copies(self, variables: Variables) -> list[dict[str, Any]]:
        """Each replica's copies of mirrored Keras variables."""
        local = {name: self.strategy.experimental_local_results(v.value) for name, v in variables.items()}
        return [{name: copies[replica] for name, copies in local.items()} for replica in range(len(self.devices))]

    def call_on(self, replica: int, program: Any, arguments: Sequence[tuple]) -> Any:
        """Inside a graph, call `program` with arguments[replica]. All replicas use the first one's trace."""
        concrete = traced(program, arguments[0])
        with tf.device(self.devices[replica]):
            return concrete(*arguments[replica])

    def call_on_each(self, program: Any, arguments: Sequence[tuple], compiling: bool = False) -> list:
        """While `compiling`, the others wait for the first replica, and then find its program in the compile cache."""
        first = self.call_on(0, program, arguments)
        results = [leaf for leaf in tf.nest.flatten(first) if leaf is not None]
        with tf.control_dependencies(results if compiling else []):
            return [first, *(self.call_on(replica, program, arguments) for replica in range(1, len(self.devices)))]

    def all_reduce(self, buckets: Sequence[Sequence[Any]], shapes: Sequence[tuple[int, ...]]) -> None:
        """Inside a graph, replace each replica's variables in `buckets` with their sums over all replicas.

        This allocates nothing on a GPU, so no replica can fail and leave the others waiting: a variable gives up its
        buffer, NCCL overwrites an input that nothing else refers to, and the variable takes the buffer back.
        """

        def on_a_replica() -> None:
            context = tf.distribute.get_replica_context()
            replica = tf.get_static_value(context.replica_id_in_sync_group) % len(self.devices)
            previous: list[Any] = []
            for variable, shape in zip(buckets[replica], shapes, strict=True):
                with tf.control_dependencies(previous):
                    value = variable.read_value()
                    given_up = variable.assign(nothing(variable.dtype), read_value=False)
                value.set_shape(shape)
                with tf.control_dependencies([given_up]):
                    value = tf.identity(value)
                previous = [variable.assign(context.all_reduce("sum", value), read_value=False)]

        if self.in_sync > 1:
            self._reducing_strategy.run(on_a_replica)

    def memory_in_use(self, figure: str) -> list[int]:
        """On each GPU; `figure` is "current" or "peak"."""
        return [tf.config.experimental.get_memory_info(device)[figure] for device in self.devices]

    def memory_limits(self) -> list[int]:
        limits = allocator_limits()
        return [limits[f"GPU:{tf.DeviceSpec.from_string(device).device_index}"] for device in self.devices]

    def free_bytes(self) -> list[int]:
        return [limit - used for limit, used in zip(self.memory_limits(), self.memory_in_use("current"), strict=True)]

    def reserve_memory(self) -> None:
        """The allocator grows by blocks that it cannot join, so one large request comes before the small ones."""
        for device, limit, peak in zip(self.devices, self.memory_limits(), self.memory_in_use("peak"), strict=True):
            # The blocks that it already has add up to less than four times its peak.
            megabytes = (limit - 4 * peak) // 2**20 - 16
            if megabytes * 2**20 > limit / 2:
                with tf.device(device):
                    tf.raw_ops.Empty(shape=[megabytes, 2**18], dtype=tf.float32, init=False)
                tf.config.experimental.reset_memory_stats(device)
