"""The JAX engine: one program over a mesh of this machine's replicas, and jax.distributed between machines."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from functools import cache
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from t5_finetune.engines.base import Engine, Rule, Stepper, Tensor, Totals, Tree, Variables
from t5_finetune.engines.jax_step import AXIS, JaxStepper, first_of_each
from t5_finetune.errors import UserError
from t5_finetune.machine.cluster import JOIN_SECONDS, Cluster, described
from t5_finetune.machine.hardware import choose_gpus, compile_cache, reuse_freed_memory, wants_gpus
from t5_finetune.settings.training import Devices, Memory


class _Cluster(Cluster):
    def __init__(self, coordinator: str, size: int, index: int) -> None:
        from jax._src.distributed import global_state

        jax.distributed.initialize(
            coordinator,
            size,
            index,
            initialization_timeout=JOIN_SECONDS,
            coordinator_bind_address=coordinator,
            cluster_detection_method="deactivate",
        )
        self._client = global_state.client
        super().__init__(size, index)

    def _set(self, key: str, value: str) -> None:
        self._client.key_value_set(key, value)

    def _take(self, key: str) -> str | None:
        try:
            value = self._client.key_value_try_get(key)
        except jax.errors.JaxRuntimeError as error:
            if "NOT_FOUND" in str(error):
                return None
            raise
        self._client.key_value_delete(key)
        return value


class JaxEngine(Engine):
    name = "JAX"

    def __init__(self, devices: list[Any], has_bfloat16: bool, cluster: Cluster | None) -> None:
        self.devices = [f"{device.platform}:{device.id}" for device in devices]
        self.on_gpu, self.has_bfloat16, self.cluster = devices[0].platform != "cpu", has_bfloat16, cluster
        self.mesh = Mesh(np.array(devices), (AXIS,))
        self.whole, self.split = NamedSharding(self.mesh, P()), NamedSharding(self.mesh, P(AXIS))
        # The last CPU device plays the host, which keeps it apart from CPU replicas where there is a spare one.
        self.host = jax.local_devices(backend="cpu")[-1]

    def scope(self) -> AbstractContextManager:
        # Variables begin in host memory, and go to the devices in the layout that their first use asks for.
        return jax.default_device(self.host)

    def state_scope(self, weight: str, sizes: Mapping[str, int], memory: Memory) -> AbstractContextManager:
        return self.scope()

    def trace_once(self, function: Callable, layer: bool = False) -> Callable:
        return jax.jit(function)

    def pullback(self, function: Callable, arguments: list[Tensor], upstream: Tensor) -> Sequence[Tensor]:
        return jax.vjp(function, arguments)[1](upstream)[0]

    @staticmethod
    def placed(variables: Variables, sharding: Callable[[Any], Any]) -> Tree:
        """The variables' values, each laid out as sharding(value). A callback may have assigned them anywhere."""
        for variable in variables.values():
            if variable.value.sharding != (wanted := sharding(variable.value)):
                variable.assign(jax.device_put(variable.value, wanted))
        return {name: variable.value for name, variable in variables.items()}

    def stacked(self, batches: Sequence[Tree]) -> Tree:
        return jax.device_put(jax.tree.map(lambda *leaves: np.stack(leaves), *batches), self.split)

    def replicate(
        self, function: Callable[[Tree, Tree], Tensor], weights: Variables
    ) -> Callable[[Sequence[Tree]], list]:
        def local(values: Tree, batch: Tree) -> Tensor:
            return function(values, first_of_each(batch))[None]

        program = jax.jit(
            jax.shard_map(local, mesh=self.mesh, in_specs=(P(), P(AXIS)), out_specs=P(AXIS), check_vma=False)
        )

        def on_the_mesh(value: Any) -> Any:  # weights that training has sharded stay so
            return value.sharding if getattr(value.sharding, "mesh", None) == self.mesh else self.whole

        return lambda batches: list(np.asarray(program(self.placed(weights, on_the_mesh), self.stacked(batches))))

    def stepper(self, totals: Totals, rule: Rule, weights: Variables, memory: Memory) -> Stepper:
        return JaxStepper(self, totals, rule, weights, memory)

    def is_out_of_memory(self, error: Exception) -> bool:
        return "RESOURCE_EXHAUSTED" in str(error)

    def peak_bytes(self) -> int | None:
        return max(device.memory_stats()["peak_bytes_in_use"] for device in self.mesh.devices) if self.on_gpu else None


_join = cache(_Cluster)


def start(devices: Devices, training: bool) -> Engine:
    cpus = devices.cpu_replicas or 1
    reuse_freed_memory()
    if jax.config.jax_compilation_cache_dir is None and (folder := compile_cache("jax", jax.__version__)):
        jax.config.update("jax_compilation_cache_dir", str(folder))
    # Otherwise recent GPUs round float32 products to 10 bits.
    os.environ.setdefault("NVIDIA_TF32_OVERRIDE", "0")
    with suppress(RuntimeError):  # JAX has already started
        if cpus > max(1, jax.config.jax_num_cpu_devices):
            jax.config.update("jax_num_cpu_devices", cpus)
    addresses, index = described() if training else ([], 0)
    cluster = _join(addresses[0], len(addresses), index) if len(addresses) > 1 else None
    usable = [device for device in jax.local_devices() if device.platform != "cpu"] if wants_gpus(devices) else []
    chosen = [usable[number] for number in choose_gpus(devices, len(usable), "JAX", "jax-cuda")]
    if chosen:
        return JaxEngine(chosen, all(float(getattr(gpu, "compute_capability", 8)) >= 8 for gpu in chosen), cluster)
    if len(processors := jax.local_devices(backend="cpu")) < cpus:
        raise UserError("JAX has already started with fewer CPU devices. Build the model before any other use of it.")
    # JAX's CPU products are slower in bfloat16 than in float32, even where the processor has the instructions.
    return JaxEngine(processors[:cpus], False, cluster)
