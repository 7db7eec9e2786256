"""The training step on JAX. Variables belong to one machine's mesh; only the gradient sums ever leave it."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, SingleDeviceSharding
from jax.sharding import PartitionSpec as P

from t5_finetune.engines.base import Rule, Stepper, Tensor, Totals, Tree, Variables
from t5_finetune.settings.training import Memory

AXIS = "replica"
_FEW_ALL_REDUCES = {"xla_gpu_all_reduce_combine_threshold_bytes": 2**30}


def first_of_each(tree: Tree) -> Tree:
    return jax.tree.map(lambda leaf: leaf[0], tree)


def _summed(tree: Tree) -> Tree:
    return jax.tree.map(lambda leaf: leaf.sum(axis=0), tree)


class JaxStepper(Stepper):
    """A gradient sum is [replicas, ...], a part on each; or, if its weight is sharded, [1, ...] and sharded alike."""

    def __init__(self, engine: Any, totals: Totals, rule: Rule, weights: Variables, memory: Memory) -> None:
        self._engine, self._weights, self._state, self._memory = engine, weights, rule.state, memory
        self._sums: Tree = None
        self._host = SingleDeviceSharding(engine.host)
        axes = {name: self._axis(weight.shape) for name, weight in weights.items()}
        self._sum_specs = (
            {name: P(AXIS) if a is None else P(*[None] * (a + 1), AXIS) for name, a in axes.items()},
            P(AXIS),
        )

        def add_gradients(values: Tree, first: Tensor, sums: Tree, batch: Tree) -> Tree:
            def loss(values: Tree) -> tuple[Tensor, Tensor]:
                # The gradient of gathering a weight is its reduce-scatter.
                whole = {
                    name: value if axes[name] is None else jax.lax.all_gather(value, AXIS, axis=axes[name], tiled=True)
                    for name, value in values.items()
                }
                own = totals(whole, first_of_each(batch))
                return own[0], own

            return jax.tree.map(lambda old, x: jnp.where(first, x, old + x), sums, jax.grad(loss, has_aux=True)(values))

        def apply_update(values: Tree, state: Tree, sums: Tree, factor: Tensor) -> Tree:
            gradients, summed = _summed(sums)
            return rule.update(values, state, gradients, summed, rule.squared_norm(gradients), factor)

        layouts = [{name: self._layout(v) for name, v in own.items()} for own in (weights, self._state)]
        specs = {name: layout.spec for name, layout in layouts[0].items()}, P(), self._sum_specs, P(AXIS)
        # Without check_vma, gradients stay on their replica instead of being summed in every pass.
        each = jax.shard_map(
            add_gradients, mesh=engine.mesh, in_specs=specs, out_specs=self._sum_specs, check_vma=False
        )
        self.gradient_program = jax.jit(each, donate_argnums=2)
        outputs = self._host if memory.offload else (*layouts, engine.whole)
        self.update_program = jax.jit(
            apply_update, donate_argnums=(0, 1), out_shardings=outputs, compiler_options=_FEW_ALL_REDUCES
        )
        self._everyone = self._cluster_mesh() if engine.cluster else None
        self._reduce = jax.jit(
            lambda sums: jax.tree.map(lambda leaf: leaf[None], _summed(sums)),
            out_shardings=NamedSharding(self._everyone or engine.mesh, P()),
            compiler_options=_FEW_ALL_REDUCES,
        )

    def _cluster_mesh(self) -> Mesh:
        """The first device of every worker."""
        first = self._engine.mesh.devices[0]
        by_id = {device.id: device for device in jax.devices(first.platform)}
        return Mesh(np.array([by_id[int(own)] for own in self._engine.cluster.gather(b"%d" % first.id)]), (AXIS,))

    def _axis(self, shape: Sequence[int]) -> int | None:
        """The axis along which an array of this shape is sharded, if any."""
        replicas = len(self._engine.devices)
        sharded = self._memory.shard and replicas > 1 and len(shape) > 1
        return next((axis for axis, size in enumerate(shape) if sharded and size % replicas == 0), None)

    def _layout(self, array: Any) -> NamedSharding:
        axis = self._axis(array.shape)
        return self._engine.whole if axis is None else NamedSharding(self._engine.mesh, P(*[None] * axis, AXIS))

    def _described_sums(self) -> Tree:
        def described(spec: P, shape: tuple[int, ...]) -> jax.ShapeDtypeStruct:
            parts = len(self._engine.devices) if spec == P(AXIS) else 1
            return jax.ShapeDtypeStruct((parts, *shape), "float32", sharding=NamedSharding(self._engine.mesh, spec))

        shapes = {name: weight.shape for name, weight in self._weights.items()}, (3,)
        return jax.tree.map(described, self._sum_specs, shapes, is_leaf=lambda node: isinstance(node, P))

    def described_arguments(self, batch: Tree) -> tuple:
        """Weights, state, sums and batches as shapes and layouts, with which programs compile and use no memory."""
        engine = self._engine
        variables = (
            {name: jax.ShapeDtypeStruct(v.shape, v.dtype, sharding=self._layout(v)) for name, v in own.items()}
            for own in (self._weights, self._state)
        )
        batches = jax.tree.map(
            lambda leaf: jax.ShapeDtypeStruct((len(engine.devices), *leaf.shape), leaf.dtype, sharding=engine.split),
            batch,
        )
        return *variables, self._described_sums(), batches

    def accumulate(self, batches: Sequence[Tree], first: bool) -> Tensor:
        sums = self._sums or jax.tree.map(lambda own: jnp.zeros(own.shape, device=own.sharding), self._described_sums())
        arguments = self._engine.placed(self._weights, self._layout), first, sums, self._engine.stacked(batches)
        self._sums = None  # a pass that fails takes the donated sums with it
        self._sums = self.gradient_program(*arguments)
        return self._sums[1]

    def _across_machines(self) -> Tree:
        assert self._everyone is not None
        engine, split = self._engine, NamedSharding(self._everyone, P(AXIS))

        def as_part(leaf: Tensor) -> Tensor:
            shape = (engine.cluster.size, *leaf.shape[1:])
            return jax.make_array_from_single_device_arrays(
                shape, split, [jax.device_put(leaf, engine.mesh.devices[0])]
            )

        local = jax.tree.map(lambda leaf: leaf.sum(axis=0, keepdims=True), self._sums)
        summed = self._reduce(jax.tree.map(as_part, local))
        return jax.tree.map(lambda leaf: jax.device_put(leaf.addressable_data(0), engine.whole), summed)

    def update_arguments(self, factor: float = 1.0) -> tuple:
        placed = self._engine.placed
        values, sums = placed(self._weights, self._layout), self._across_machines() if self._everyone else self._sums
        if not self._memory.offload:
            return values, placed(self._state, self._layout), sums, np.float32(factor)
        values, sums = jax.device_put(
            (values, sums if self._everyone else self._reduce(sums)), self._host, may_alias=False
        )
        return values, placed(self._state, lambda _: self._host), sums, np.float32(factor)

    def apply(self, factor: float) -> Tensor:
        *new, metrics = self.update_program(*self.update_arguments(factor))
        for variables, values in zip((self._weights, self._state), new, strict=True):
            for name, value in values.items():
                variables[name].assign(value)
        return metrics

    def transfer(self) -> None:
        values, _, sums, _ = self.update_arguments()
        if self._memory.offload:
            values = jax.device_put(values, jax.tree.map(self._layout, values))
        elif not self._everyone:
            sums = self._reduce(sums)
        jax.block_until_ready((values, sums))

    def compiled_text(self, batches: Sequence[Tree]) -> str:
        values, _, sums, stacked = self.described_arguments(batches[0])
        return self.gradient_program.lower(values, True, sums, stacked).compile().as_text()

    def held_bytes(self) -> int:
        held: Counter[Any] = Counter()
        state = {} if self._memory.offload else self._engine.placed(self._state, self._layout)
        for array in jax.tree.leaves([self._engine.placed(self._weights, self._layout), state, self._sums]):
            for shard in array.addressable_shards:
                held[shard.device] += shard.data.nbytes
        return max(held.values())
