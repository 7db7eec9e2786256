"""JAX's devices as a mesh of replicas: where arrays lie, and programs whose memory is known before they run."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from operator import itemgetter
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from t5_finetune.engines.base import OutOfMemory, Tensors, Variables

AXIS = "replica"
MARGIN_BYTES = 2**26  # for batches, results, and the gaps between them


@contextmanager
def reporting_memory() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError) as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        raise OutOfMemory() from error


def without_replica_axis(tree: Any) -> Any:
    """Inside `shard_map`, a replica's part of a stacked array is [1, ...]."""
    return jax.tree.map(lambda leaf: leaf[0], tree)


def shapes_of(tree: Any) -> tuple:
    return tuple(leaf.shape for leaf in jax.tree.leaves(tree))


def lowered(program: Any, *arguments: Any) -> Any:
    # By default, recent GPUs round the operands of float32 products to 10 bits.
    with jax.default_matmul_precision("highest"):
        return program.lower(*arguments)


def working_bytes(compiled: Any) -> int:
    """What a program allocates on each device, beyond its arguments."""
    memory = compiled.memory_analysis()
    return memory.temp_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes


class Replicas:
    def __init__(self, devices: list[Any]) -> None:
        self.devices, self.on_gpu = devices, devices[0].platform != "cpu"
        self.mesh = Mesh(np.array(devices), (AXIS,))
        self.whole, self.split = NamedSharding(self.mesh, P()), NamedSharding(self.mesh, P(AXIS))
        # The last CPU device plays the host, which keeps it apart from CPU replicas where there is a spare one.
        self.host = jax.local_devices(backend="cpu")[-1]

    @staticmethod
    def placed(variables: Variables, sharding: Callable[[Any], Any]) -> Tensors:
        """The variables' values, each laid out as sharding(value). A callback may have assigned them anywhere."""
        for variable in variables.values():
            if variable.value.sharding != (wanted := sharding(variable.value)):
                variable.assign(jax.device_put(variable.value, wanted))
        return {name: variable.value for name, variable in variables.items()}

    def stacked(self, batches: Sequence[Any]) -> Any:
        return jax.device_put(jax.tree.map(lambda *leaves: np.stack(leaves), *batches), self.split)

    def unstacked(self, tree: Any) -> list[Any]:
        """Each replica's part, on the host."""
        arrays = jax.device_get(tree)
        return [jax.tree.map(itemgetter(replica), arrays) for replica in range(len(self.devices))]

    def free_bytes(self) -> list[int] | None:
        """None where the allocator has no limit, as on the CPU."""
        statistics = [device.memory_stats() or {} for device in self.devices]
        if not all(device.get("bytes_limit") for device in statistics):
            return None
        return [device["bytes_limit"] - device["bytes_in_use"] for device in statistics]

    def require(self, needed: int) -> None:
        """Before a launch. One that fails reports so only later, and leaves the other replicas in the all-reduce."""
        free = self.free_bytes()
        if free is not None and needed + MARGIN_BYTES > min(free):
            raise OutOfMemory(needed=needed + MARGIN_BYTES)
