"""The TensorFlow engine: MirroredStrategy, and MultiWorkerMirroredStrategy for the all-reduce between machines."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cache

from t5_finetune.engines.base import Engine, Footprint, Held, Objective, Program, Stepper, Tree, UpdateRule, Variables
from t5_finetune.engines.tensorflow_custom_call import custom_call
from t5_finetune.engines.tensorflow_layers import TracedLayer, pullback
from t5_finetune.engines.tensorflow_programs import ReplicatedProgram, fetch, hold
from t5_finetune.engines.tensorflow_replicas import Replicas, on_the_host, reporting_memory
from t5_finetune.engines.tensorflow_step import MirroredStepper, OffloadedStepper, ShardedStepper
from t5_finetune.errors import UserError
from t5_finetune.machine.cluster import Cluster, described
from t5_finetune.machine.hardware import choose_gpus, cpu_has_bfloat16, reuse_freed_memory, wants_gpus
from t5_finetune.machine.tensorflow import configure, graph, read, tf
from t5_finetune.model.batch import Tensor
from t5_finetune.settings.training import Devices, Memory


class _Cluster(Cluster):
    def __init__(self, size: int, index: int, on_gpu: bool) -> None:
        from tensorflow.python.eager.context import context

        # The default, AUTO, sends a GPU's gradients through host memory.
        kinds = tf.distribute.experimental.CommunicationImplementation
        options = tf.distribute.experimental.CommunicationOptions(implementation=kinds.NCCL if on_gpu else kinds.RING)
        self.strategy = tf.distribute.MultiWorkerMirroredStrategy(communication_options=options)
        self._context = context()
        super().__init__(size, index)

    def _set(self, key: str, value: str) -> None:
        self._context.set_config_key_value(key, value)

    def _take(self, key: str) -> str | None:
        try:
            value = self._context.get_config_key_value(key, timeout_in_ms=2)
        except tf.errors.DeadlineExceededError:
            return None
        self._context.delete_config_key_value(key)
        return value


class TensorFlowEngine(Engine):
    name = "TensorFlow"
    custom_call = staticmethod(custom_call)
    pullback = staticmethod(pullback)
    reporting_memory = staticmethod(reporting_memory)

    def __init__(self, replicas: Replicas, has_bfloat16: bool, cluster: Cluster | None) -> None:
        self.replicas, self.has_bfloat16, self.cluster = replicas, has_bfloat16, cluster
        self.devices, self.on_gpu = replicas.devices, replicas.on_gpu
        self.sums_in_bfloat16 = replicas.in_sync == 1  # neither NcclAllReduce nor the collective operations take it
        # On a GPU, loading a program waits for running kernels, and so could deadlock with an all-reduce.
        self.predicts_beside_updates = not self.on_gpu

    @contextmanager
    def scope(self) -> Iterator[None]:
        # First values are computed on the CPU. Some of TensorFlow's prebuilt kernels, such as the cast in Keras's
        # counter, reach a Hopper card only as PTX that a driver before 555 cannot read.
        with self.replicas.strategy.scope(), tf.device("/CPU:0"):
            yield

    def _homes(self, sizes: Mapping[str, int]) -> dict[str, str]:
        """For sharding, the replica that has each weight's state: largest first, each to the one that has least."""
        homes, loads = {}, dict.fromkeys(self.devices, 0)
        for name in sorted(sizes, key=lambda name: -sizes[name]):
            homes[name] = min(loads, key=lambda device: loads[device])
            loads[homes[name]] += sizes[name]
        return homes

    def _shards(self, memory: Memory) -> bool:
        return memory.shard and not memory.offload and len(self.devices) > 1

    def state_scopes(self, sizes: Mapping[str, int], memory: Memory) -> Callable[[str], AbstractContextManager]:
        if memory.offload:
            return lambda weight: tf.device(self.replicas.host)
        if self._shards(memory):
            homes = self._homes(sizes)
            return lambda weight: tf.device(homes[weight])
        return lambda weight: self.scope()

    def will_hold(self, footprints: Mapping[str, Footprint], memory: Memory) -> list[int]:
        held = dict.fromkeys(self.devices, sum(part.weight + part.gradient for part in footprints.values()))
        homes = self._homes({name: part.gradient for name, part in footprints.items()})
        for name, part in () if memory.offload else footprints.items():
            for device in [homes[name]] if self._shards(memory) else self.devices:
                held[device] += part.state
        return list(held.values())

    def trace_once(self, function: Callable) -> Callable:
        return graph(function)

    def trace_layer_once(self, layer: Callable[[list[Tensor]], Tensor]) -> Callable[[list[Tensor]], Tensor]:
        return TracedLayer(layer)

    def barrier(self, tensor: Tensor) -> Tensor:
        from tensorflow.compiler.tf2xla.python.xla import optimization_barrier

        return tf.ensure_shape(optimization_barrier(tensor)[0], tensor.shape)

    def hold(self, trees: Sequence[Tree]) -> Held:
        return hold(self.replicas, trees)

    def fetch(self, held: Held) -> list[Tree]:
        return fetch(held)

    def program(self, function: Callable[..., tuple[Tree, Tree]], weights: Variables) -> Program:
        return ReplicatedProgram(self.replicas, function, weights)

    def rewriter(self, function: Callable[..., Tensor]) -> Callable[..., None]:
        def rewritten(variable: Tensor, *arrays: Tensor) -> None:
            variable.assign(function(read(variable), *arrays), read_value=False)

        program = graph(rewritten, jit_compile=True)

        @graph
        def on_all(copies: Sequence[Tensor], arrays: tuple) -> None:
            self.replicas.call_on_each(program, [(copy, *arrays) for copy in copies])

        def rewrite(variable: Tensor, *arrays: Tensor) -> None:
            with reporting_memory():
                on_all(self.replicas.strategy.experimental_local_results(variable.value), on_the_host(arrays))

        return rewrite

    def stepper(
        self, objective: Objective, rule: UpdateRule, weights: Variables, memory: Memory, sums_dtype: str
    ) -> Stepper:
        if memory.offload:
            return OffloadedStepper(self.replicas, objective, rule, weights, sums_dtype)
        if self._shards(memory):
            homes = self._homes({name: parameter.size for name, parameter in rule.parameters.items()})
            return ShardedStepper(self.replicas, objective, rule, weights, homes)
        return MirroredStepper(self.replicas, objective, rule, weights, sums_dtype)

    def reserve_memory(self) -> None:
        if self.on_gpu:
            self.replicas.reserve_memory()

    def _gpu_free_bytes(self) -> list[int]:
        return self.replicas.free_bytes()

    def peak_bytes(self) -> int | None:
        return max(self.replicas.memory_in_use("peak")) if self.on_gpu else None


_join = cache(_Cluster)


def start(devices: Devices, training: bool) -> Engine:
    tf.get_logger().setLevel(logging.ERROR)
    reuse_freed_memory()
    physical = tf.config.list_physical_devices("GPU") if wants_gpus(devices) else []
    numbers = choose_gpus(devices, len(physical), "TensorFlow", "cuda")
    cpus = devices.cpu_replicas or 1
    configure(cpus, numbers, devices.memory_limit_bytes)
    # Otherwise recent GPUs round float32 products to 10 bits.
    tf.config.experimental.enable_tensor_float_32_execution(False)
    chosen, visible = [physical[number] for number in numbers], tf.config.get_visible_devices("GPU")
    addresses, index = described() if training else ([], 0)
    if len(addresses) > 1 and cpus > 1:
        raise UserError("MultiWorkerMirroredStrategy has one CPU replica a worker, so leave out --cpu-replicas.")
    cluster = _join(len(addresses), index, bool(chosen)) if len(addresses) > 1 else None
    try:
        processors = [device.name for device in tf.config.list_logical_devices("CPU")]
    except (tf.errors.OpError, RuntimeError) as error:
        raise UserError(f"TensorFlow cannot start on the GPUs; another process may have filled one. {error}") from error
    if len(processors) < cpus or not set(chosen) <= set(visible):
        raise UserError("TensorFlow has already started with other devices. Build the model before any other use.")
    if chosen:
        details = [tf.config.experimental.get_device_details(gpu) for gpu in chosen]
        has_bfloat16 = all(gpu.get("compute_capability", (0, 0)) >= (8, 0) for gpu in details)
        names = [f"/GPU:{visible.index(gpu)}" for gpu in chosen]
    else:
        has_bfloat16 = cpu_has_bfloat16()
        names = [f"/CPU:{number}" for number in range(cpus)]
    if cluster:
        replicas = Replicas(list(cluster.strategy.extended.worker_devices), "/CPU:0", cluster.strategy)
    else:  # the last logical CPU plays the host, which keeps it apart from CPU replicas
        replicas = Replicas(names, "/CPU:0" if chosen else processors[-1])
    return TensorFlowEngine(replicas, has_bfloat16, cluster)
