"""The TensorFlow engine: MirroredStrategy, and MultiWorkerMirroredStrategy for the all-reduce between machines."""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import cache
from typing import Any

from t5_finetune.engines.base import Engine, Rule, Stepper, Tensor, Totals, Tree, Variables
from t5_finetune.engines.tensorflow_layers import pullback, traced_once
from t5_finetune.engines.tensorflow_step import DividedStepper, MirroredStepper
from t5_finetune.errors import UserError
from t5_finetune.machine.cluster import Cluster, described
from t5_finetune.machine.hardware import choose_gpus, cpu_features, wants_gpus
from t5_finetune.machine.tensorflow import configure, graph, read, tf
from t5_finetune.settings.training import Devices, Memory


class _Cluster(Cluster):
    def __init__(self, size: int, index: int) -> None:
        from tensorflow.python.eager.context import context

        options = tf.distribute.experimental.CommunicationOptions(bytes_per_pack=2**28)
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

    def __init__(self, devices: list[str], host: str, has_bfloat16: bool, cluster: _Cluster | None) -> None:
        self.devices, self.host, self.has_bfloat16, self.cluster = devices, host, has_bfloat16, cluster
        self.on_gpu = "GPU" in devices[0]
        # NCCL's default packs all gradients into one all-reduce.
        reducer = tf.distribute.NcclAllReduce() if self.on_gpu else tf.distribute.ReductionToOneDevice()
        self.strategy = tf.distribute.MirroredStrategy(devices, reducer)
        self.reducing_strategy = cluster.strategy if cluster else self.strategy

    def scope(self) -> AbstractContextManager:
        return self.strategy.scope()

    def homes(self, sizes: Mapping[str, int], memory: Memory) -> dict[str, str]:
        """The one device that has each weight's optimizer state, or nothing if every replica has it all."""
        if memory.offload:
            return dict.fromkeys(sizes, self.host)
        homes, loads = {}, dict.fromkeys(self.devices, 0)
        for name in sorted(sizes, key=lambda name: -sizes[name]) if memory.shard and len(loads) > 1 else ():
            homes[name] = min(loads, key=loads.__getitem__)
            loads[homes[name]] += sizes[name]
        return homes

    def state_scope(self, weight: str, sizes: Mapping[str, int], memory: Memory) -> AbstractContextManager:
        home = self.homes(sizes, memory).get(weight)
        return tf.device(home) if home else self.scope()

    def trace_once(self, function: Callable, layer: bool = False) -> Callable:
        return traced_once(function) if layer else graph(function)

    def pullback(self, function: Callable, arguments: list[Tensor], upstream: Tensor) -> Sequence[Tensor]:
        return pullback(function, arguments, upstream)

    def copies(self, variables: Variables) -> list[dict[str, Any]]:
        """Each replica's own copies of mirrored Keras variables."""
        local = {name: self.strategy.experimental_local_results(v.value) for name, v in variables.items()}
        return [{name: copies[replica] for name, copies in local.items()} for replica in range(len(self.devices))]

    def on_each(self, program: Any, arguments: Sequence[tuple]) -> list:
        """Inside a graph, call `program` on every replica with that replica's arguments. It is traced once."""
        concrete = program.get_concrete_function(*arguments[0])
        results = []
        for device, own in zip(self.devices, arguments, strict=True):
            with tf.device(device):
                results.append(concrete(*own))
        return results

    def replicate(
        self, function: Callable[[Tree, Tree], Tensor], weights: Variables
    ) -> Callable[[Sequence[Tree]], list]:
        copies = self.copies(weights)
        program = graph(lambda variables, batch: function(read(variables), batch), jit_compile=True)
        return graph(lambda batches: self.on_each(program, list(zip(copies, batches, strict=True))))

    def stepper(self, totals: Totals, rule: Rule, weights: Variables, memory: Memory) -> Stepper:
        homes = self.homes({name: math.prod(weight.shape) for name, weight in weights.items()}, memory)
        return (
            DividedStepper(self, totals, rule, weights, homes)
            if homes
            else MirroredStepper(self, totals, rule, weights)
        )

    def is_out_of_memory(self, error: Exception) -> bool:
        return isinstance(error, tf.errors.ResourceExhaustedError)

    def peak_bytes(self) -> int | None:
        return max(tf.config.experimental.get_memory_info(d)["peak"] for d in self.devices) if self.on_gpu else None


_join = cache(_Cluster)


def start(devices: Devices, training: bool) -> Engine:
    tf.get_logger().setLevel(logging.ERROR)
    physical = tf.config.list_physical_devices("GPU") if wants_gpus(devices) else []
    numbers = choose_gpus(devices, len(physical), "TensorFlow", "cuda")
    cpus = devices.cpu_replicas or 1
    configure(cpus, numbers)
    # Otherwise recent GPUs round float32 products to 10 bits.
    tf.config.experimental.enable_tensor_float_32_execution(False)
    chosen, visible = [physical[number] for number in numbers], tf.config.get_visible_devices("GPU")
    addresses, index = described() if training else ([], 0)
    if len(addresses) > 1 and cpus > 1:
        raise UserError("MultiWorkerMirroredStrategy has one CPU replica a worker, so leave out --cpu-replicas.")
    cluster = _join(len(addresses), index) if len(addresses) > 1 else None
    processors = [device.name for device in tf.config.list_logical_devices("CPU")]
    if len(processors) < cpus or not set(chosen) <= set(visible):
        raise UserError("TensorFlow has already started with other devices. Build the model before any other use.")
    if chosen:
        capabilities = [tf.config.experimental.get_device_details(g).get("compute_capability", (0, 0)) for g in chosen]
        names, has_bfloat16 = [f"/GPU:{visible.index(gpu)}" for gpu in chosen], min(capabilities) >= (8, 0)
    else:
        names, has_bfloat16 = [f"/CPU:{n}" for n in range(cpus)], bool(cpu_features() & {"avx512_bf16", "amx_bf16"})
    # The last logical CPU plays the host, which keeps it apart from CPU replicas.
    host = "/CPU:0" if chosen or cluster else processors[-1]
    return TensorFlowEngine(
        list(cluster.strategy.extended.worker_devices) if cluster else names, host, has_bfloat16, cluster
    )
