"""Gradients on TensorFlow, and a layer that is traced once, with its gradient, for a whole stack.

TensorFlow's own gradient of a nested function passes axes and shapes from the forward to the backward half. XLA needs
those as constants, so it takes all the inputs for constants, and compiles again in every step. Here the two halves are
cut out of one graph, which leaves XLA the program that tracing each layer would give.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from t5_finetune.machine.tensorflow import tf
from t5_finetune.model.batch import Tensor

FlatFunction = Callable[[list[Tensor]], Tensor]


def dense_gradients(result: Tensor, arguments: list[Tensor], upstream: Tensor | None = None) -> list[Tensor]:
    """An embedding's gradient comes as rows. TensorFlow's own conversion of them warns when the table is large."""
    gradients = tf.gradients(result, arguments, upstream, stop_gradients=arguments)
    return [
        tf.math.unsorted_segment_sum(gradient.values, gradient.indices, argument.shape[0])
        if isinstance(gradient, tf.IndexedSlices)
        else gradient
        for gradient, argument in zip(gradients, arguments, strict=True)
    ]


def pullback(function: FlatFunction, arguments: list[Tensor], upstream: Tensor) -> Sequence[Tensor]:
    copies = [tf.identity(argument) for argument in arguments]  # in the loop's graph, where they may be captured
    found = dense_gradients(function(copies), copies, upstream)
    return [tf.zeros_like(copy) if gradient is None else gradient for gradient, copy in zip(found, copies, strict=True)]


def _depending_on(tensors: Sequence[Tensor]) -> set[Any]:
    found = {tensor.op for tensor in tensors}
    for operation in tensors[0].graph.get_operations():  # each comes after its inputs
        if any(tensor.op in found for tensor in operation.inputs):
            found.add(operation)
    return found


class _Halves(NamedTuple):
    forward: Callable  # the arguments to the result, and the values that the backward half needs
    backward: Callable  # the result's gradient and those values to the arguments' gradients
    places: list[int]  # of the arguments that have a gradient


def _cut_in_halves(function: FlatFunction, arguments: list[Tensor]) -> _Halves:
    places: list[int] = []

    def both_halves(*tensors: Tensor) -> tuple[Tensor, Tensor, list[Tensor]]:
        result = function(list(tensors))
        upstream = tf.identity(result)  # a stand-in, where the graph is cut
        floats = [place for place, tensor in enumerate(tensors) if tensor.dtype.is_floating]
        found = dense_gradients(result, [tensors[place] for place in floats], upstream)
        places.extend(place for place, gradient in zip(floats, found, strict=True) if gradient is not None)
        return result, upstream, [gradient for gradient in found if gradient is not None]

    whole = tf.compat.v1.wrap_function(both_halves, [tf.TensorSpec.from_tensor(tensor) for tensor in arguments])
    result, upstream, *gradients = whole.outputs
    backward = _depending_on([upstream])
    forward = _depending_on(whole.inputs) - backward
    backward.remove(upstream.op)
    kept: dict[str, Tensor] = {}
    for operation in whole.graph.get_operations():
        for place, tensor in enumerate(operation.inputs if operation in backward else ()):
            if tensor.op not in forward:
                continue
            if len(tensor.op.outputs) == 1:
                kept[tensor.name] = tensor
                continue
            # `prune` cannot cut at some of an operation's outputs and not at the others.
            if tensor.name not in kept:
                with whole.graph.as_default():
                    kept[tensor.name] = tf.identity(tensor)
            operation._update_input(place, kept[tensor.name])
    return _Halves(
        whole.prune(whole.inputs, [result, *kept.values()]), whole.prune([upstream, *kept.values()], gradients), places
    )


class TracedLayer:
    """All calls must have the first one's shapes."""

    def __init__(self, function: FlatFunction) -> None:
        self._function = function
        self._halves: _Halves | None = None

    def __call__(self, arguments: list[Tensor]) -> Tensor:
        if self._halves is None:
            self._halves = _cut_in_halves(self._function, arguments)
        halves = self._halves

        @tf.custom_gradient
        def layer(*tensors: Tensor) -> tuple[Tensor, Callable]:
            result, *kept = halves.forward(*tensors)

            def gradients(upstream: Tensor) -> list[Tensor | None]:
                found = dict(zip(halves.places, halves.backward(upstream, *kept), strict=True))
                return [found.get(place) for place in range(len(tensors))]

            return result, gradients

        return layer(*arguments)
