"""The training step on TensorFlow.

Keras's own step turns XLA off under a strategy and clips before the all-reduce. Here the gradients and the update
are XLA programs that take one replica's variables as arguments, and the all-reduce runs between them. All three
write into the buffers that the variables already have, so memory that was free before an update is free after it.
"""

from abc import abstractmethod
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from t5_finetune.engines.base import Objective, OutOfMemory, Stepper, Tensors, UpdateRule, Variables
from t5_finetune.engines.tensorflow_layers import dense_gradients
from t5_finetune.engines.tensorflow_replicas import Replicas, on_the_host, reporting_memory
from t5_finetune.engines.tensorflow_sums import BUCKET_VALUES, Sums, abandon, in_groups
from t5_finetune.machine.tensorflow import graph, read, tf
from t5_finetune.model.batch import Batch, Tensor

_COUNTERS = ("iterations", "learning_rate")  # the optimizer's state that belongs to no weight


def _assign(variables: Any, values: Any) -> None:
    tf.nest.map_structure(lambda variable, value: variable.assign(value, read_value=False), variables, values)


class TensorFlowStepper(Stepper):
    def __init__(
        self, replicas: Replicas, objective: Objective, rule: UpdateRule, weights: Variables, sums_dtype: str
    ) -> None:
        self._replicas, self._objective, self._rule = replicas, objective, rule
        self._weights = replicas.copies(weights)
        self._trained = replicas.copies({name: weights[name] for name in rule.parameters})
        self._sums = Sums(replicas, rule.parameters, objective.zero_totals, sums_dtype)
        self._failed = False
        self._make_graphs()

    def _make_graphs(self) -> None:
        """Those that depend on the sums."""
        self.gradient_program = graph(self._add_gradients, jit_compile=True)
        self._accumulate, self._all_reduce = graph(self._accumulate_on), graph(self._sums.all_reduce)

    def plan_sums(self, dtype: str, passes: int) -> None:
        if dtype != self._sums.dtype:
            self._sums.release()
            with reporting_memory():
                self._sums = Sums(self._replicas, self._rule.parameters, self._objective.zero_totals, dtype)
            self._make_graphs()

    def _add_gradients(self, variables: Variables, sums: list[Any], batch: Batch, first: Tensor) -> Tensor:
        values = read(variables)
        loss, totals = self._objective(values, batch)
        trained = {name: values[name] for name in self._rule.parameters}
        gradients = dict(zip(trained, dense_gradients(loss, list(trained.values())), strict=True))
        pairs = zip(self._sums.values_of(sums), self._sums.join(gradients, totals), strict=True)
        _assign(sums, [tf.where(first, new, old + new) for old, new in pairs])
        return loss

    def _accumulate_on(self, replicas: Sequence[int], batches: Sequence[Batch], first: Tensor) -> None:
        """Returns nothing: TensorFlow would copy a result to the first GPU, and the host would wait for that."""
        arguments = [(*each, first) for each in zip(self._weights, self._sums.buckets, batches, strict=True)]
        for replica in replicas:
            self._replicas.call_on(replica, self.gradient_program, arguments)

    def check_memory(self, batches: Sequence[Batch]) -> None:
        """TensorFlow gives a program's memory only by compiling it twice, so each pass is launched where it may fail.

        The fullest GPU goes first, and the others find its programs in the compile cache.
        """
        count = len(self._weights)
        order = np.argsort(self._replicas.free_bytes()).tolist() if self._replicas.on_gpu else range(count)
        for replica in order:
            for batch in batches:
                with reporting_memory(), self._sums.borrowed(replica, self._weights[replica]):
                    self._accumulate([replica], *on_the_host(([batch] * count, True)))

    @contextmanager
    def _overwriting(self) -> Iterator[None]:
        """Around launches that are given the variables' buffers. Those are lost if one fails."""
        lost = "A GPU ran out of memory in the middle of an update, and the model on it is lost."
        if self._failed:
            raise OutOfMemory(f"{lost} Start again in a new process.")
        try:
            with reporting_memory():
                yield
        except OutOfMemory as error:
            self._failed = True
            abandon(self)
            raise OutOfMemory(f"{lost} Go on from the last checkpoint with a higher --accumulate.") from error

    def accumulate(self, batches: Sequence[Batch], first: bool) -> None:
        with self._overwriting():
            self._accumulate(list(range(len(batches))), *on_the_host((list(batches), first)))

    @abstractmethod
    def _update(self, factor: Tensor) -> Tensor: ...

    def apply(self, factor: float) -> Tensor:
        with self._overwriting():
            return self._update(on_the_host(np.float32(factor)))

    def transfer(self) -> None:
        self._all_reduce()  # the host waits for NCCL

    def gradient_arguments(self, batch: Batch) -> tuple:
        return self._weights[0], self._sums.buckets[0], *on_the_host((batch, True))

    def compiled_text(self, batch: Batch) -> str:
        with tf.device(self._replicas.devices[0]):
            return self.gradient_program.experimental_get_compiler_ir(*self.gradient_arguments(batch))("optimized_hlo")

    def held_bytes(self) -> int:
        state = [self._replicas.strategy.experimental_local_results(v.value) for v in self._rule.state.values()]
        held: Counter[str] = Counter()
        for variable in tf.nest.flatten([self._weights, state]):
            held[variable.device] += variable.shape.num_elements() * variable.dtype.size
        return max(held[buckets[0].device] for buckets in self._sums.buckets) + self._sums.bytes_on_a_replica

    def _updated(self, values: Tensors, state: Variables, buckets: Sequence[Tensor], factor: Tensor) -> tuple:
        """Inside an XLA program: update `state`, and return the new `values` and the metrics."""
        gradients, totals = self._sums.split(buckets)
        norm = self._rule.squared_norm(gradients)
        new_values, new_state, metrics = self._rule.update(values, read(state), gradients, totals, norm, factor)
        _assign(state, new_state)
        return new_values, metrics


class MirroredStepper(TensorFlowStepper):
    """Every replica has the whole optimizer state, and makes the same update."""

    def __init__(
        self, replicas: Replicas, objective: Objective, rule: UpdateRule, weights: Variables, sums_dtype: str
    ) -> None:
        super().__init__(replicas, objective, rule, weights, sums_dtype)
        self._state = replicas.copies(rule.state)

    def _make_graphs(self) -> None:
        super()._make_graphs()
        self.update_program, self._update_all = graph(self._apply_update, jit_compile=True), graph(self._update_graph)
        self._compiling = self._replicas.has_several_gpus

    def _apply_update(self, variables: Variables, state: Variables, sums: list[Any], factor: Tensor) -> Tensor:
        new_values, metrics = self._updated(read(variables), state, self._sums.values_of(sums), factor)
        _assign(variables, new_values)
        return metrics

    def _update_graph(self, factor: Tensor, compiling: bool) -> Tensor:
        self._sums.all_reduce()
        arguments = [(*each, factor) for each in zip(self._trained, self._state, self._sums.buckets, strict=True)]
        return self._replicas.call_on_each(self.update_program, arguments, compiling)[0]

    def _update(self, factor: Tensor) -> Tensor:
        compiling, self._compiling = self._compiling, False
        return self._update_all(factor, compiling)

    def update_arguments(self) -> tuple:
        return self._trained[0], self._state[0], self._sums.buckets[0], tf.constant(1.0)


class ShardedStepper(TensorFlowStepper):
    """Each weight has its optimizer state on one replica, which updates it.

    That replica writes the new weight over its gradient sum, and the others write zeros, so a second all-reduce hands
    it to all of them.
    """

    def __init__(
        self, replicas: Replicas, objective: Objective, rule: UpdateRule, weights: Variables, homes: Mapping[str, str]
    ) -> None:
        super().__init__(replicas, objective, rule, weights, "float32")
        self._names = [[name for name in homes if homes[name] == device] for device in replicas.devices]
        state = rule.state
        self._state = replicas.copies({name: state[name] for name in _COUNTERS})
        for replica_state, names in zip(self._state, self._names, strict=True):
            replica_state |= {slot: state[slot].value for name in names for slot in rule.state_names(name)}
        self._take_program = graph(self._take_weights, jit_compile=True)
        self._update_parts, self._share = graph(self._update_parts_graph), graph(self._share_graph)

    def _update_part(self, variables: Variables, state: Variables, sums: list[Any], factor: Tensor) -> Tensor:
        new_values, metrics = self._updated(read(variables), state, self._sums.values_of(sums), factor)
        zeros = {name: tf.zeros(parameter.shape) for name, parameter in self._rule.parameters.items()}
        _assign(sums, self._sums.join(zeros | new_values, read(self._objective.zero_totals)))
        return metrics

    def _take_weights(self, variables: Variables, sums: list[Any]) -> None:
        _assign(variables, self._sums.split(self._sums.values_of(sums))[0])

    def _update_parts_graph(self, factor: Tensor) -> Tensor:
        self._sums.all_reduce()
        program, metrics = graph(self._update_part, jit_compile=True), []
        for replica, device in enumerate(self._replicas.devices):
            variables = {name: self._trained[replica][name] for name in self._names[replica]}
            with tf.device(device):
                metrics.append(program(variables, self._state[replica], self._sums.buckets[replica], factor))
        return metrics[0]

    def _share_graph(self) -> None:
        self._sums.all_reduce()
        self._replicas.call_on_each(self._take_program, list(zip(self._trained, self._sums.buckets, strict=True)))

    def _update(self, factor: Tensor) -> Tensor:
        # Two calls, so that a failure on one replica ends the update before the others wait for it.
        metrics = self._update_parts(factor)
        self._share()
        return metrics

    def transfer(self) -> None:
        self._all_reduce()
        self._all_reduce()


class OffloadedStepper(TensorFlowStepper):
    """The host has the optimizer state and makes the update. New weights go back a bucket's worth at a time."""

    def __init__(
        self, replicas: Replicas, objective: Objective, rule: UpdateRule, weights: Variables, sums_dtype: str
    ) -> None:
        super().__init__(replicas, objective, rule, weights, sums_dtype)
        state = rule.state
        self._counters = replicas.copies({name: state[name] for name in _COUNTERS})
        with tf.device(replicas.host):
            self._state = {name: tf.Variable(state[name].numpy()) for name in _COUNTERS}
        self._state |= {slot: state[slot].value for name in rule.parameters for slot in rule.state_names(name)}
        names = list(rule.parameters)
        sizes = [parameter.size for parameter in rule.parameters.values()]
        self._groups = [[names[place] for place in group] for group in in_groups(sizes, BUCKET_VALUES)]
        self._overwrite = graph(_assign, jit_compile=True)

    def _make_graphs(self) -> None:
        super()._make_graphs()
        self._update_program, self._to_host = graph(self._updated, jit_compile=True), graph(self._to_host_graph)

    def _to_host_graph(self) -> tuple[Tensors, Tensors, list[Tensor]]:
        self._sums.all_reduce()
        with tf.device(self._replicas.devices[0]):
            values = read(self._trained[0]), read(self._counters[0]), self._sums.values_of(self._sums.buckets[0])
        with tf.device(self._replicas.host):
            return tf.nest.map_structure(tf.identity, values)

    def _to_replicas(self, values: Tensors) -> None:
        for device, variables, counters in zip(self._replicas.devices, self._trained, self._counters, strict=True):
            with tf.device(device):
                for names in self._groups:
                    self._overwrite([variables[name] for name in names], [values[name] for name in names])
                if "iterations" in values:
                    self._overwrite([counters["iterations"]], [values["iterations"]])

    def _update(self, factor: Tensor) -> Tensor:
        with tf.device(self._replicas.host):  # or the results would come back on the first GPU
            values, counters, buckets = self._to_host()
            _assign({name: self._state[name] for name in _COUNTERS}, counters)  # a callback may have set them
            new_values, metrics = self._update_program(values, self._state, buckets, factor)
            iterations = self._state["iterations"].read_value()
        self._to_replicas(new_values | {"iterations": iterations})
        return metrics

    def transfer(self) -> None:
        with tf.device(self._replicas.host):
            values = self._to_host()[0]
        self._to_replicas(values)
