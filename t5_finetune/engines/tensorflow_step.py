"""The training step on TensorFlow.

Keras's own step turns XLA off under a strategy and clips before the all-reduce. Here the gradients and the update
are XLA programs that take one replica's variables as arguments, and the all-reduce runs between them.
"""

from abc import abstractmethod
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from t5_finetune.engines.base import Rule, Stepper, Tensor, Totals, Tree, Variables
from t5_finetune.machine.tensorflow import graph, read, tf


def _assign(variables: Tree, values: Tree) -> None:
    tf.nest.map_structure(lambda variable, value: variable.assign(value, read_value=False), variables, values)


def _after(tensors: Tree) -> Tensor:
    """A tensor that exists only when these do. Each gives one element, so that the graph keeps them all."""
    corners = []
    for tensor in tf.nest.flatten(tensors):
        with tf.device(tensor.device):
            corners.append(tf.reshape(tensor, (-1,))[0])
    return tf.add_n(corners)


class _Stepper(Stepper):
    def __init__(self, engine: Any, totals: Totals, rule: Rule, weights: Variables) -> None:
        self._engine, self._rule, self._weights = engine, rule, engine.copies(weights)
        self._sums = []
        for device in engine.devices:
            with tf.device(device):
                gradients = {name: tf.Variable(tf.zeros(weight.shape)) for name, weight in weights.items()}
                self._sums.append((gradients, tf.Variable(tf.zeros(3))))

        def add_gradients(variables: Tree, sums: Tree, batch: Tree, first: Tensor) -> Tensor:
            values = read(variables)
            own = totals(values, batch)
            new = dict(zip(values, read(tf.gradients(own[0], list(values.values()))), strict=True)), own
            _assign(sums, tf.nest.map_structure(lambda old, x: tf.where(first, x, old + x), read(sums), new))
            return own

        self.gradient_program = graph(add_gradients, jit_compile=True)
        self._accumulate, self._apply = graph(self._accumulate_graph), graph(self._apply_graph)
        self._transfer = graph(lambda: _after(self._moved()))

    @abstractmethod
    def _apply_graph(self, factor: Tensor) -> Tensor: ...

    @abstractmethod
    def _moved(self) -> Tree: ...

    def _accumulate_graph(self, batches: Sequence[Tree], first: Tensor) -> Tensor:
        arguments = [(*own, first) for own in zip(self._weights, self._sums, batches, strict=True)]
        return tf.add_n(self._engine.on_each(self.gradient_program, arguments))

    def _all_reduced(self) -> list[Tree]:
        strategy = self._engine.reducing_strategy
        if strategy.num_replicas_in_sync == 1:
            return self._sums

        def summed() -> Tree:
            context = tf.distribute.get_replica_context()
            replica = tf.get_static_value(context.replica_id_in_sync_group) % len(self._sums)
            return context.all_reduce("sum", tf.nest.map_structure(tf.identity, self._sums[replica]))

        return list(strategy.experimental_local_results(strategy.run(summed)))

    def accumulate(self, batches: Sequence[Tree], first: bool) -> Tensor:
        return self._accumulate(batches, tf.constant(first))

    def apply(self, factor: float) -> Tensor:
        return self._apply(tf.constant(factor, tf.float32))

    def transfer(self) -> None:
        self._transfer().numpy()

    def gradient_arguments(self, batch: Tree) -> tuple:
        return self._weights[0], self._sums[0], read(batch), tf.constant(True)

    def compiled_text(self, batches: Sequence[Tree]) -> str:
        with tf.device(self._engine.devices[0]):
            return self.gradient_program.experimental_get_compiler_ir(*self.gradient_arguments(batches[0]))(
                "optimized_hlo"
            )

    def held_bytes(self) -> int:
        state = [self._engine.strategy.experimental_local_results(v.value) for v in self._rule.state.values()]
        held: Counter[str] = Counter()
        for variable in tf.nest.flatten([self._weights, self._sums, state]):
            held[variable.device] += variable.shape.num_elements() * variable.dtype.size
        return max(held[totals.device] for _, totals in self._sums)


class MirroredStepper(_Stepper):
    """Every replica has the whole optimizer state, and makes the same update."""

    def __init__(self, engine: Any, totals: Totals, rule: Rule, weights: Variables) -> None:
        super().__init__(engine, totals, rule, weights)
        self._state = engine.copies(rule.state)

        def apply_update(variables: Tree, state: Tree, sums: Tree, factor: Tensor) -> Tensor:
            gradients, summed = read(sums)
            *new, metrics = rule.update(
                read(variables), read(state), gradients, summed, rule.squared_norm(gradients), factor
            )
            _assign([variables, state], new)
            return metrics

        self.update_program = graph(apply_update, jit_compile=True)

    def update_arguments(self) -> tuple:
        return self._weights[0], self._state[0], self._sums[0], tf.constant(1.0)

    def _moved(self) -> Tree:
        return read(self._all_reduced())

    def _apply_graph(self, factor: Tensor) -> Tensor:
        arguments = [(*own, factor) for own in zip(self._weights, self._state, self._all_reduced(), strict=True)]
        return self._engine.on_each(self.update_program, arguments)[0]


class DividedStepper(_Stepper):
    """Each weight is updated at its home, a replica or the host, and copied from there to every replica."""

    def __init__(self, engine: Any, totals: Totals, rule: Rule, weights: Variables, homes: Mapping[str, str]) -> None:
        super().__init__(engine, totals, rule, weights)
        self._names = {home: [name for name in homes if homes[name] == home] for home in dict.fromkeys(homes.values())}
        self._counters = engine.copies({name: rule.state[name] for name in ("iterations", "learning_rate")})

        def apply_update(values: Tree, slots: Tree, counters: Tree, *others: Tree) -> tuple[Tree, Tensor, Tensor]:
            new, state, metrics = rule.update(values, read(slots) | counters, *others)
            _assign(slots, {name: state[name] for name in slots})
            return new, state["iterations"], metrics

        self._update = graph(apply_update, jit_compile=True)
        self._squared_norm = graph(rule.squared_norm, jit_compile=True)

    def _read_on(self, replica: int, variables: Tree) -> Tree:
        with tf.device(self._engine.devices[replica]):
            return read(variables)

    def _gathered(self) -> tuple[dict[str, tuple[Tree, Tree]], Tensor]:
        """For each home, its weights and their summed gradients; and the summed totals."""
        devices = self._engine.devices
        parts = (
            self._all_reduced()[:1] if self._engine.cluster else [self._read_on(*own) for own in enumerate(self._sums)]
        )
        gathered = {}
        for home, names in self._names.items():
            nearest = devices.index(home) if home in devices else 0
            values = self._read_on(nearest, {name: self._weights[nearest][name] for name in names})
            with tf.device(home):
                gradients = {name: tf.add_n([part[name] for part, _ in parts]) for name in names}
                gathered[home] = tf.nest.map_structure(tf.identity, values), gradients
        return gathered, tf.add_n([totals for _, totals in parts])

    def _moved(self) -> Tree:
        moved = list(self._gathered()[0].values())
        for device in self._engine.devices:
            with tf.device(device):
                moved.append(tf.nest.map_structure(tf.identity, [values for values, _ in moved[: len(self._names)]]))
        return moved

    def _apply_graph(self, factor: Tensor) -> Tensor:
        gathered, totals = self._gathered()
        state, counters, squares = self._rule.state, self._read_on(0, self._counters[0]), []
        new: Tree = {}
        for home, (_, gradients) in gathered.items():
            with tf.device(home):
                squares.append(self._squared_norm(gradients))
        for home, (values, gradients) in gathered.items():
            slots = {slot: state[slot].value for name in values for slot in self._rule.state_names(name)}
            with tf.device(home):
                own, iterations, metrics = self._update(
                    values, slots, counters, gradients, totals, tf.add_n(squares), factor
                )
            new |= own
        for device, weights, own_counters in zip(self._engine.devices, self._weights, self._counters, strict=True):
            with tf.device(device):
                _assign([weights, own_counters["iterations"]], [new, iterations])
        return metrics
