"""A stack of layers that keeps only each layer's input, and recomputes the rest in the backward pass.

Both passes are real loops. Unrolled, as the frameworks' own remat leaves them, the compiler is free to recompute
early or to finish a layer's gradients late, and on the CPU it then saves nothing.
"""

from collections.abc import Callable, Sequence

from keras import ops

from t5_finetune.model.batch import Tensor

FlatFunction = Callable[[list[Tensor]], Tensor]
# (function, its arguments, the gradient of its result) to the gradients of the arguments
Pullback = Callable[[FlatFunction, list[Tensor], Tensor], Sequence[Tensor]]


def put_row(stacked: Tensor, index: Tensor, value: Tensor) -> Tensor:
    """`stacked`, with `value` in the place of stacked[index]."""
    start = (index, *[0] * len(value.shape))
    return ops.reshape(ops.slice_update(stacked, start, value[None]), stacked.shape)


def recomputed_stack(
    layer: FlatFunction, per_layer: Sequence[list[Tensor]], hidden: Tensor, shared: list[Tensor], pullback: Pullback
) -> Tensor:
    """Set hidden = layer([*per_layer[i], hidden, *shared]) for each i in turn."""
    depth = len(per_layer)
    stacked = [ops.stack(tensors) for tensors in zip(*per_layer, strict=True)]
    hidden_place = len(stacked)
    float_places = [place for place, tensor in enumerate([*stacked, hidden, *shared]) if "float" in str(tensor.dtype)]

    @ops.custom_gradient
    def stack(*given: Tensor) -> tuple[Tensor, Callable]:
        given = tuple(map(ops.stop_gradient, given))

        def arguments_of(index: Tensor, layer_input: Tensor) -> list[Tensor]:
            weights = [ops.take(tensor, index, axis=0) for tensor in given[:hidden_place]]
            return [*weights, layer_input, *given[hidden_place + 1 :]]

        def forward(index: Tensor, state: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
            layer_input, kept = state
            return layer(arguments_of(index, layer_input)), put_row(kept, index, layer_input)

        output, inputs = ops.fori_loop(0, depth, forward, (given[hidden_place], ops.zeros((depth, *hidden.shape))))

        def backward(count: Tensor, gradients: dict[int, Tensor]) -> dict[int, Tensor]:
            index = depth - 1 - count
            arguments = arguments_of(index, ops.take(inputs, index, axis=0))

            def of_floats(floats: list[Tensor]) -> Tensor:
                replaced = dict(zip(float_places, floats, strict=True))
                return layer([replaced.get(place, tensor) for place, tensor in enumerate(arguments)])

            found = pullback(of_floats, [arguments[place] for place in float_places], gradients[hidden_place])
            updated = {}
            for place, gradient in zip(float_places, found, strict=True):
                if place < hidden_place:
                    updated[place] = put_row(gradients[place], index, gradient)
                elif place == hidden_place:
                    updated[place] = gradient
                else:
                    updated[place] = gradients[place] + gradient
            return updated

        def all_gradients(upstream: Tensor) -> tuple[Tensor | None, ...]:
            start = {place: ops.zeros_like(given[place]) for place in float_places} | {hidden_place: upstream}
            gradients = ops.fori_loop(0, depth, backward, start)
            return tuple(gradients.get(place) for place in range(len(given)))

        return output, all_gradients

    return stack(*stacked, hidden, *shared)
