"""Traces a layer and its gradient once for a whole stack, and leaves XLA the program that tracing each would give.

TensorFlow's own gradient of a nested function passes axes and shapes from the forward to the backward half. XLA needs
those as constants, so it takes all the inputs for constants, and compiles again in every step.
"""

from collections.abc import Callable, Sequence
from typing import Any

from t5_finetune.engines.base import Tensor
from t5_finetune.machine.tensorflow import read, tf


def pullback(function: Callable, arguments: list[Tensor], upstream: Tensor) -> Sequence[Tensor]:
    own = [tf.identity(argument) for argument in arguments]  # of the loop's graph, where they may be captured
    return read(tf.gradients(function(own), own, upstream, stop_gradients=own))


def _depending_on(tensors: Sequence[Tensor]) -> set[Any]:
    found = {tensor.op for tensor in tensors}
    for operation in tensors[0].graph.get_operations():  # each comes after its inputs
        if any(tensor.op in found for tensor in operation.inputs):
            found.add(operation)
    return found


def _floats(leaves: Sequence[Tensor]) -> list[Tensor]:
    return [leaf for leaf in leaves if leaf.dtype.is_floating]


def _halves(function: Callable, arguments: tuple) -> tuple[Any, Any]:
    """From the leaves of `arguments` to the result and the values kept; and from its gradient and those to theirs."""

    def both(*leaves: Tensor) -> tuple[Tensor, Tensor, list[Tensor]]:
        result = function(*tf.nest.pack_sequence_as(arguments, leaves))
        upstream = tf.identity(result)  # a stand-in, where the graph is cut
        return result, upstream, read(tf.gradients(result, _floats(leaves), upstream))

    whole = tf.compat.v1.wrap_function(both, [*map(tf.TensorSpec.from_tensor, tf.nest.flatten(arguments))])
    result, upstream, *gradients = whole.outputs
    later = _depending_on([upstream])
    earlier = _depending_on(whole.inputs) - later
    used = (t for op in whole.graph.get_operations() if op in later and op != upstream.op for t in op.inputs)
    kept = list({tensor.name: tensor for tensor in used if tensor.op in earlier}.values())
    return whole.prune(whole.inputs, [result, *kept]), whole.prune([upstream, *kept], gradients)


def traced_once(function: Callable) -> Callable:
    """`function` takes nests of tensors and returns one tensor. All calls must have the first one's shapes."""
    halves: list[Any] = []

    def call(*arguments: Any) -> Tensor:
        forward, backward = halves[:] = halves or _halves(function, arguments)

        @tf.custom_gradient
        def of_leaves(*leaves: Tensor) -> tuple[Tensor, Callable]:
            result, *kept = forward(*leaves)

            def gradients(upstream: Tensor) -> list[Tensor | None]:
                found = iter(backward(upstream, *kept))
                return [next(found) if leaf.dtype.is_floating else None for leaf in leaves]

            return result, gradients

        return of_leaves(*tf.nest.flatten(arguments))

    return call
