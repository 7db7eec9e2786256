"""A stack of layers that keeps only each layer's input, and recomputes the rest in the backward pass.

Both passes are real loops. Unrolled, as the frameworks' own remat leaves them, the compiler is free to recompute
early or to finish a layer's gradients late, and on the CPU it then saves nothing.
"""

from collections.abc import Callable, Sequence
from typing import Any

from keras import ops, tree

Tensor = Any
Tree = Any
# (function of a list of tensors, that list, the gradient of its result) to the gradients of the list
Pullback = Callable[[Callable[[list[Tensor]], Tensor], list[Tensor], Tensor], Sequence[Tensor]]


def _put(stacked: Tensor, index: Tensor, value: Tensor) -> Tensor:
    return ops.reshape(ops.slice_update(stacked, (index, *[0] * len(value.shape)), value[None]), stacked.shape)


def recomputed_stack(
    layer: Callable[[Tree, Tensor, Tree], Tensor], own: Sequence[Tree], hidden: Tensor, shared: Tree, pullback: Pullback
) -> Tensor:
    """Apply layer(own[i], hidden, shared) for each i in turn."""
    depth, structure = len(own), (own[0], hidden, shared)
    stacked = [ops.stack(parts) for parts in zip(*map(tree.flatten, own), strict=True)]
    given = [*stacked, hidden, *tree.flatten(shared)]
    at = len(stacked)  # the place of `hidden`
    floats = [place for place, leaf in enumerate(given) if "float" in str(leaf.dtype)]

    @ops.custom_gradient
    def stack(*given: Tensor) -> tuple[Tensor, Callable]:
        given = tuple(map(ops.stop_gradient, given))

        def arguments(index: Tensor, hidden: Tensor) -> list[Tensor]:
            return [*(ops.take(leaf, index, axis=0) for leaf in given[:at]), hidden, *given[at + 1 :]]

        def forward(index: Tensor, state: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
            return layer(*tree.pack_sequence_as(structure, arguments(index, state[0]))), _put(state[1], index, state[0])

        output, inputs = ops.fori_loop(0, depth, forward, (given[at], ops.zeros((depth, *hidden.shape))))

        def backward(count: Tensor, sums: dict[int, Tensor]) -> dict[int, Tensor]:
            index = depth - 1 - count
            leaves = arguments(index, ops.take(inputs, index, axis=0))

            def of_floats(values: list[Tensor]) -> Tensor:
                changed = dict(enumerate(leaves)) | dict(zip(floats, values, strict=True))
                return layer(*tree.pack_sequence_as(structure, list(changed.values())))

            found = pullback(of_floats, [leaves[place] for place in floats], sums[at])
            return {
                place: _put(sums[place], index, new) if place < at else new if place == at else sums[place] + new
                for place, new in zip(floats, found, strict=True)
            }

        def gradients(upstream: Tensor) -> tuple[Tensor, ...]:
            start = {place: ops.zeros_like(given[place]) for place in floats} | {at: upstream}
            return tuple(map(ops.fori_loop(0, depth, backward, start).get, range(len(given))))

        return output, gradients

    return stack(*given)
