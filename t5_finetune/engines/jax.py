"""The JAX engine: one program over a mesh of this machine's replicas, and jax.distributed between machines."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from functools import cache
from typing import Any

import jax
from jax.sharding import PartitionSpec as P

from t5_finetune.engines.base import Engine, Footprint, Held, Objective, Program, Stepper, Tree, UpdateRule, Variables
from t5_finetune.engines.jax_replicas import (
    AXIS,
    Replicas,
    lowered,
    reporting_memory,
    shapes_of,
    without_replica_axis,
    working_bytes,
)
from t5_finetune.engines.jax_step import JaxStepper, sharded_axis
from t5_finetune.errors import UserError
from t5_finetune.machine import nvidia
from t5_finetune.machine.cluster import JOIN_SECONDS, Cluster, described
from t5_finetune.machine.compile_cache import compile_cache
from t5_finetune.machine.hardware import choose_gpus, reuse_freed_memory, wants_gpus
from t5_finetune.model.batch import Buffer, Tensor, Weights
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
    reporting_memory = staticmethod(reporting_memory)

    def __init__(self, devices: list[Any], has_bfloat16: bool, cluster: Cluster | None) -> None:
        self.replicas, self.has_bfloat16, self.cluster = Replicas(devices), has_bfloat16, cluster
        self.devices, self.on_gpu = [f"{device.platform}:{device.id}" for device in devices], self.replicas.on_gpu

    def scope(self) -> AbstractContextManager:
        # Variables begin in host memory, and go to the devices in the layout that their first use asks for.
        return jax.default_device(self.replicas.host)

    def state_scopes(self, sizes: Mapping[str, int], memory: Memory) -> Callable[[str], AbstractContextManager]:
        return lambda weight: self.scope()

    def will_hold(self, footprints: Mapping[str, Footprint], memory: Memory) -> list[int]:
        count, held = len(self.devices), 0
        for part in footprints.values():
            whole = part.weight + part.gradient + (0 if memory.offload else part.state)
            held += whole if sharded_axis(part.shape, count, memory) is None else whole // count
        return [held] * count

    def trace_once(self, function: Callable) -> Callable:
        return jax.jit(function)

    def trace_layer_once(self, layer: Callable[[list[Tensor]], Tensor]) -> Callable[[list[Tensor]], Tensor]:
        return jax.jit(layer)

    def barrier(self, tensor: Tensor) -> Tensor:
        return jax.lax.optimization_barrier(tensor)

    def pullback(self, function: Callable, arguments: list[Tensor], upstream: Tensor) -> Sequence[Tensor]:
        return jax.vjp(function, arguments)[1](upstream)[0]

    def custom_call(
        self, target: str, settings: str, operands: Sequence[Tensor], results: Sequence[Buffer]
    ) -> Sequence[Tensor]:
        shapes = [jax.ShapeDtypeStruct(result.shape, result.dtype) for result in results]
        options = {"custom_call_api_version": 2, "legacy_backend_config": settings}
        return jax.ffi.ffi_call(target, shapes, output_layouts=[result.axes for result in results], **options)(
            *operands
        )

    def hold(self, trees: Sequence[Tree]) -> Held:
        with reporting_memory():
            return Held(jax.block_until_ready(self.replicas.stacked(trees)))

    def fetch(self, held: Held) -> list[Tree]:
        return self.replicas.unstacked(held.value)

    def program(self, function: Callable[..., tuple[Tree, Tree]], weights: Variables) -> Program:
        replicas = self.replicas
        compiled: dict[tuple, tuple[Any, int]] = {}

        def on_a_replica(values: Weights, state: Tree, others: Tree) -> Tree:
            state, (inputs, *constants) = without_replica_axis((state, others))
            return jax.tree.map(lambda leaf: leaf[None], function(values, inputs, state, *constants))

        specs = (P(), P(AXIS), P(AXIS))
        on_all = jax.shard_map(on_a_replica, mesh=replicas.mesh, in_specs=specs, out_specs=P(AXIS), check_vma=False)
        program = jax.jit(on_all, donate_argnums=1)

        def on_the_mesh(value: Tensor) -> Any:  # weights that training has sharded stay so
            return value.sharding if getattr(value.sharding, "mesh", None) == replicas.mesh else replicas.whole

        def run(inputs: Sequence[Tree], state: Held, *constants: Held) -> list[Tree]:
            with reporting_memory():
                values = replicas.placed(weights, on_the_mesh)
                arguments = state.value, (replicas.stacked(inputs), *(held.value for held in constants))
                key = shapes_of(arguments), tuple(value.sharding for value in values.values())
                if key not in compiled:
                    executable = lowered(program, values, *arguments).compile()
                    compiled[key] = executable, working_bytes(executable)
                executable, needed = compiled[key]
                replicas.require(needed)
                outputs, state.value = jax.block_until_ready(executable(values, *arguments))
                return replicas.unstacked(outputs)

        return run

    def rewriter(self, function: Callable[..., Tensor]) -> Callable[..., None]:
        def rewrite(variable: Tensor, *arrays: Tensor) -> None:
            program = jax.jit(function, donate_argnums=0, out_shardings=variable.value.sharding)
            with reporting_memory():
                variable.assign(program(variable.value, *arrays))

        return rewrite

    def stepper(
        self, objective: Objective, rule: UpdateRule, weights: Variables, memory: Memory, sums_dtype: str
    ) -> Stepper:
        return JaxStepper(self.replicas, self.cluster, objective, rule, weights, memory, sums_dtype)

    def reserve_memory(self) -> None:
        """JAX takes its whole part of a GPU with the first array."""

    def _gpu_free_bytes(self) -> list[int]:
        return self.replicas.free_bytes() or [card.total_bytes for card in nvidia.cards()[: len(self.devices)]]

    def peak_bytes(self) -> int | None:
        if not self.on_gpu:
            return None
        return max((device.memory_stats() or {}).get("peak_bytes_in_use", 0) for device in self.replicas.devices)


_join = cache(_Cluster)


def choose_memory_fraction(devices: Devices) -> None:
    """JAX's default is 75% of a card, whatever is free. It takes one fraction for all, so the fullest card decides."""
    if not wants_gpus(devices) or {"XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"} & set(os.environ):
        return
    numbers = None if devices.gpus == "all" else [int(number) for number in devices.gpus.split(",")]
    cards = [card for card in nvidia.cards() if numbers is None or card.number in numbers]
    limit = devices.memory_limit_bytes or float("inf")
    if fractions := [min(nvidia.usable_bytes(card), limit) / card.total_bytes for card in cards]:
        os.environ["XLA_CLIENT_MEM_FRACTION"] = f"{max(min(fractions), 0.001):.4f}"


@cache
def _use_compile_cache() -> None:
    from jax._src.compilation_cache import decompress_executable

    if jax.config.jax_compilation_cache_dir is None and (
        folder := compile_cache("jax", jax.__version__, decompress_executable)
    ):
        jax.config.update("jax_compilation_cache_dir", str(folder))


def start(devices: Devices, training: bool) -> Engine:
    cpus = devices.cpu_replicas or 1
    reuse_freed_memory()
    _use_compile_cache()
    choose_memory_fraction(devices)
    with suppress(RuntimeError):  # JAX has already started
        if cpus > max(1, jax.config.jax_num_cpu_devices):
            jax.config.update("jax_num_cpu_devices", cpus)
    addresses, index = described() if training else ([], 0)
    cluster = _join(addresses[0], len(addresses), index) if len(addresses) > 1 else None
    usable = [device for device in jax.local_devices() if device.platform != "cpu"] if wants_gpus(devices) else []
    chosen = [usable[number] for number in choose_gpus(devices, len(usable), "JAX", "jax-cuda")]
    if len(kinds := {gpu.device_kind for gpu in chosen}) > 1:
        raise UserError(
            f"JAX compiles one program for all GPUs, and these differ: {', '.join(sorted(kinds))}. "
            "Choose like ones with --gpus, or use --backend tensorflow."
        )
    if chosen:
        return JaxEngine(chosen, all(float(getattr(gpu, "compute_capability", 8)) >= 8 for gpu in chosen), cluster)
    if len(processors := jax.local_devices(backend="cpu")) < cpus:
        raise UserError("JAX has already started with fewer CPU devices. Build the model before any other use of it.")
    # JAX's CPU products are slower in bfloat16 than in float32, even where the processor has the instructions.
    return JaxEngine(processors[:cpus], False, cluster)
