"""Programs that run on all replicas and keep state there between calls.

XLA overwrites a buffer only if a variable holds it, and a launch that runs out of memory then frees that buffer behind
the variable's back. So state is in variables on the CPU, where copying is slow, and in plain tensors on a GPU.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from t5_finetune.engines.base import Held, OutOfMemory, Tree, Variables
from t5_finetune.engines.tensorflow_replicas import Replicas, on_the_host, reporting_memory
from t5_finetune.engines.tensorflow_sums import abandon
from t5_finetune.machine.tensorflow import graph, read, tf


def _leaves(tree: Tree) -> list[Any]:
    return [leaf for leaf in tf.nest.flatten(tree) if leaf is not None]


def _with_leaves(tree: Tree, leaves: Sequence[Any]) -> Tree:
    remaining = iter(leaves)
    return tf.nest.map_structure(lambda leaf: None if leaf is None else next(remaining), tree)


def _arrays(tree: Tree) -> Tree:
    """On the CPU they share the tensors' memory."""
    return _with_leaves(tree, [np.asarray(read(leaf)) for leaf in _leaves(tree)])


class _OnReplicas:
    """A tree for each replica, with what a call needs of it worked out once."""

    def __init__(self, trees: Sequence[Tree]) -> None:
        self.trees, leaves = list(trees), _leaves(trees)
        self.in_variables = any(isinstance(leaf, tf.Variable) for leaf in leaves)
        self.arguments = [leaf.handle for leaf in leaves] if self.in_variables else leaves
        self.shapes = tuple(tuple(leaf.shape) for leaf in _leaves(trees[0]))


def hold(replicas: Replicas, trees: Sequence[Tree]) -> Held:
    placed = []
    for device, tree in zip(replicas.devices, trees, strict=True):
        arrays = {id(array): array for array in _leaves(tree)}  # one may stand in several places
        with reporting_memory(), tf.device(device):
            tensors = {key: tf.identity(on_the_host(array)) for key, array in arrays.items()}
            leaves = [tensors[id(array)] for array in _leaves(tree)]
            placed.append(_with_leaves(tree, leaves if replicas.on_gpu else list(map(tf.Variable, leaves))))
    return Held(_OnReplicas(placed))


def fetch(held: Held) -> list[Tree]:
    return _arrays(held.value.trees)


class ReplicatedProgram:
    def __init__(self, replicas: Replicas, function: Callable[..., tuple[Tree, Tree]], weights: Variables) -> None:
        self._replicas, self._weights = replicas, replicas.copies(weights)
        self._traced: dict[tuple, Any] = {}  # by the shapes of their arguments
        self._compiled_for: set[tuple] = set()

        def on_a_replica(variables: Tree, inputs: Tree, state: Tree, *constants: Tree) -> tuple[Tree, Tree]:
            outputs, next_state = function(read(variables), inputs, read(state), *read(constants))
            if not any(isinstance(leaf, tf.Variable) for leaf in _leaves(state)):
                return outputs, next_state
            for variable, value in zip(_leaves(state), _leaves(next_state), strict=True):
                variable.assign(value, read_value=False)
            return outputs, None

        self._compiled = graph(on_a_replica, jit_compile=True)

    def _trace(self, parts: Sequence[_OnReplicas], compiling: bool) -> Any:
        trees = [part.trees for part in parts]
        # The trace outlives these tensors, and must not keep them.
        layout = tf.nest.map_structure(lambda leaf: None if leaf is None else 0, trees)
        replicas, compiled, weights = self._replicas, self._compiled, self._weights

        def on_all(leaves: list[Any]) -> list[tuple[Tree, Tree]]:
            arguments = list(zip(weights, *_with_leaves(layout, leaves), strict=True))
            return replicas.call_on_each(compiled, arguments, compiling)

        return graph(on_all).get_concrete_function(_leaves(trees))

    def __call__(self, inputs: Sequence[Tree], state: Held, *constants: Held) -> list[Tree]:
        before = state.value or _OnReplicas([None] * len(inputs))
        parts = [_OnReplicas(on_the_host(list(inputs))), before, *(held.value for held in constants)]
        key = tuple(part.shapes for part in parts)
        try:
            with reporting_memory():
                if key not in self._compiled_for and self._replicas.has_several_gpus:
                    traced = self._trace(parts, compiling=True)  # in which the other GPUs wait for the first
                    self._compiled_for.add(key)
                elif (traced := self._traced.get(key)) is None:
                    traced = self._traced[key] = self._trace(parts, compiling=False)
                # The public call checks each of hundreds of arguments, which takes as long as a step of decoding.
                arguments = [argument for part in parts for argument in part.arguments]
                outputs, after = zip(*traced._call_flat(arguments, traced.captured_inputs), strict=True)
                if not before.in_variables:
                    state.value = _OnReplicas(after)
                return _arrays(list(outputs))
        except OutOfMemory:
            if before.in_variables:
                abandon(before)
            raise
