"""The TensorFlow engine: MirroredStrategy, with one XLA program on each replica.

Keras's own step turns XLA off under a strategy and clips before the all-reduce. Here the gradients and the update
are XLA programs that take one replica's variables as arguments, and the all-reduce runs between them.
"""

import logging
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

from t5_finetune.engines.base import Engine, Stepper, Tensor, Totals, Tree, Update, Variables
from t5_finetune.engines.hardware import choose_gpus, cpu_features, wants_gpus
from t5_finetune.engines.tensorflow_runtime import configure, tf
from t5_finetune.errors import UserError
from t5_finetune.settings import Devices


def _read(variables: Tree) -> Tree:
    return tf.nest.map_structure(lambda variable: variable.read_value(), variables)


def _assign(variables: Tree, values: Tree) -> None:
    tf.nest.map_structure(lambda variable, value: variable.assign(value, read_value=False), variables, values)


def _graph(function: Callable, **options: Any) -> Any:
    return tf.function(function, autograph=False, **options)


class TensorFlowEngine(Engine):
    name = "TensorFlow"

    def __init__(self, devices: list[str], on_gpu: bool, has_bfloat16: bool) -> None:
        self.devices, self.on_gpu, self.has_bfloat16 = devices, on_gpu, has_bfloat16
        # NCCL's default packs all gradients into one all-reduce.
        reducer = tf.distribute.NcclAllReduce() if on_gpu else tf.distribute.ReductionToOneDevice()
        self.strategy = tf.distribute.MirroredStrategy(devices, reducer)

    def scope(self) -> AbstractContextManager:
        return self.strategy.scope()

    def trace_once(self, function: Callable) -> Callable:
        # Differentiating a nested tf.function turns its inputs into XLA constants, and so recompiles every step.
        return function

    def remat(self, function: Callable) -> Callable:
        def recomputed(*arguments: Tree) -> Tensor:
            # tf.recompute_grad takes flat floating-point arguments only.
            leaves = tf.nest.flatten(arguments)
            floats = [index for index, leaf in enumerate(leaves) if leaf.dtype.is_floating]

            def of_floats(*values: Tensor) -> Tensor:
                given = dict(zip(floats, values, strict=True))
                return function(*tf.nest.pack_sequence_as(arguments, [given.get(i, x) for i, x in enumerate(leaves)]))

            return tf.recompute_grad(of_floats)(*(leaves[index] for index in floats))

        return recomputed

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
        program = _graph(lambda variables, batch: function(_read(variables), batch), jit_compile=True)
        return _graph(lambda batches: self.on_each(program, list(zip(copies, batches, strict=True))))

    def stepper(self, totals: Totals, update: Update, weights: Variables, state: Variables) -> Stepper:
        return _Stepper(self, totals, update, weights, state)

    def is_out_of_memory(self, error: Exception) -> bool:
        return isinstance(error, tf.errors.ResourceExhaustedError)


class _Stepper(Stepper):
    def __init__(
        self, engine: TensorFlowEngine, totals: Totals, update: Update, weights: Variables, state: Variables
    ) -> None:
        self._engine = engine
        self._weights, self._state = engine.copies(weights), engine.copies(state)
        self._sums = []
        for device in engine.devices:
            with tf.device(device):
                gradients = {name: tf.Variable(tf.zeros(weight.shape)) for name, weight in weights.items()}
                self._sums.append((gradients, tf.Variable(tf.zeros(3))))

        def add_gradients(variables: Tree, sums: Tree, batch: Tree, first: Tensor) -> Tensor:
            values = _read(variables)
            own = totals(values, batch)
            dense = map(tf.convert_to_tensor, tf.gradients(own[0], list(values.values())))
            new = dict(zip(values, dense, strict=True)), own
            _assign(sums, tf.nest.map_structure(lambda old, x: tf.where(first, x, old + x), _read(sums), new))
            return own

        def apply_update(variables: Tree, slots: Tree, sums: Tree, factor: Tensor) -> Tensor:
            gradients, summed = tf.nest.map_structure(tf.convert_to_tensor, sums)
            *new, metrics = update(_read(variables), _read(slots), gradients, summed, factor)
            _assign([variables, slots], new)
            return metrics

        self.gradient_program = _graph(add_gradients, jit_compile=True)
        self.update_program = _graph(apply_update, jit_compile=True)
        self._accumulate, self._apply = _graph(self._accumulate_graph), _graph(self._apply_graph)

    def _accumulate_graph(self, batches: Sequence[Tree], first: Tensor) -> Tensor:
        arguments = [(*own, first) for own in zip(self._weights, self._sums, batches, strict=True)]
        return tf.add_n(self._engine.on_each(self.gradient_program, arguments))

    def _all_reduced(self) -> list[Tree]:
        strategy = self._engine.strategy
        if len(self._sums) == 1:
            return self._sums
        own = strategy.experimental_distribute_values_from_function(
            lambda context: self._read_on(context.replica_id_in_sync_group)
        )
        summed = strategy.run(lambda sums: tf.distribute.get_replica_context().all_reduce("sum", sums), args=(own,))
        return list(strategy.experimental_local_results(summed))

    def _read_on(self, replica: int) -> Tree:
        with tf.device(self._engine.devices[replica]):
            return _read(self._sums[replica])

    def _apply_graph(self, factor: Tensor) -> Tensor:
        arguments = [(*own, factor) for own in zip(self._weights, self._state, self._all_reduced(), strict=True)]
        return self._engine.on_each(self.update_program, arguments)[0]

    def accumulate(self, batches: Sequence[Tree], first: bool) -> Tensor:
        return self._accumulate(batches, tf.constant(first))

    def apply(self, factor: float) -> Tensor:
        return self._apply(tf.constant(factor, tf.float32))


def start(devices: Devices) -> Engine:
    tf.get_logger().setLevel(logging.ERROR)
    physical = tf.config.list_physical_devices("GPU") if wants_gpus(devices) else []
    numbers = choose_gpus(devices, len(physical), "TensorFlow", "cuda")
    cpus = devices.cpu_replicas or 1
    configure(cpus, numbers)
    # Otherwise recent GPUs round float32 products to 10 bits.
    tf.config.experimental.enable_tensor_float_32_execution(False)
    chosen, visible = [physical[number] for number in numbers], tf.config.get_visible_devices("GPU")
    if len(tf.config.list_logical_devices("CPU")) < cpus or not set(chosen) <= set(visible):
        raise UserError(
            "TensorFlow has already started with other devices. Build the model before any other use of it."
        )
    if not chosen:
        has_bfloat16 = bool(cpu_features() & {"avx512_bf16", "amx_bf16"})
        return TensorFlowEngine([f"/CPU:{number}" for number in range(cpus)], False, has_bfloat16)
    capabilities = [tf.config.experimental.get_device_details(gpu).get("compute_capability", (0, 0)) for gpu in chosen]
    return TensorFlowEngine([f"/GPU:{visible.index(gpu)}" for gpu in chosen], True, min(capabilities) >= (8, 0))
