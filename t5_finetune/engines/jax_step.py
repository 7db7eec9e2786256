"""The training step on JAX. Variables belong to one machine's mesh; only the gradient sums ever leave it."""

from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from t5_finetune.engines.base import Objective, Stepper, Tensors, UpdateRule, Variables
from t5_finetune.engines.jax_replicas import (
    AXIS,
    Replicas,
    lowered,
    reporting_memory,
    shapes_of,
    without_replica_axis,
    working_bytes,
)
from t5_finetune.machine.cluster import Cluster
from t5_finetune.model.batch import Batch, Tensor, Totals
from t5_finetune.settings.training import Memory

Sums = tuple[Tensors, Totals]
# Each all-reduce joins its gradients in a buffer of at most this size.
_FEW_ALL_REDUCES = {"xla_gpu_all_reduce_combine_threshold_bytes": 2**30}
# XLA's own estimate of an all-reduce's time is for NVLink. Without it, it puts a few products beside each one, so
# small buckets spread over the whole backward pass.
_OVERLAPPED = {
    "xla_gpu_all_reduce_combine_threshold_bytes": 2**23,
    "xla_gpu_enable_latency_hiding_scheduler": True,
    "xla_gpu_enable_analytical_sol_latency_estimator": False,
}


def _over_replicas(sums: Sums, keepdims: bool = False) -> Sums:
    return jax.tree.map(lambda leaf: leaf.sum(axis=0, dtype=leaf.dtype, keepdims=keepdims), sums)


def sharded_axis(shape: Sequence[int], replicas: int, memory: Memory) -> int | None:
    """The axis along which an array of this shape is divided among the replicas, if any."""
    if not memory.shard or replicas == 1 or len(shape) < 2:
        return None
    return next((axis for axis, size in enumerate(shape) if size % replicas == 0), None)


class JaxStepper(Stepper):
    """A gradient sum is [replicas, ...], a part on each, and the update all-reduces it.

    If updates have one pass, that all-reduces each gradient as soon as it is made, and a sum is [1, ...] on all
    replicas. If a weight is sharded, its sum is [1, ...] and sharded alike.
    """

    def __init__(
        self,
        replicas: Replicas,
        cluster: Cluster | None,
        objective: Objective,
        rule: UpdateRule,
        weights: Variables,
        memory: Memory,
        sums_dtype: str,
    ) -> None:
        self._replicas, self._objective, self._rule, self._memory = replicas, objective, rule, memory
        self._weights, self._state = weights, rule.state
        self._trained = {name: weights[name] for name in rule.parameters}
        self._sums: Sums | None = None
        self._sums_dtype = sums_dtype
        self._reduces_in_pass = False
        self._host = NamedSharding(Mesh(np.array([replicas.host]), (AXIS,)), P())
        self._passes: dict[tuple, Any] = {}  # compiled, by their batch's shapes
        self._compiled_update: Any = None

        layouts = [{name: self._layout(v) for name, v in group.items()} for group in (self._trained, self._state)]
        self._update_program = jax.jit(
            self._apply_update,
            donate_argnums=(0, 1),
            out_shardings=self._host if memory.offload else (*layouts, replicas.whole),
            compiler_options=_FEW_ALL_REDUCES,
        )
        self._machines = self._mesh_of_machines(cluster) if cluster else None
        self._reduce = jax.jit(
            lambda sums: _over_replicas(sums, keepdims=True),
            out_shardings=NamedSharding(self._machines or replicas.mesh, P()),
            compiler_options=_FEW_ALL_REDUCES,
        )
        summed = partial(jax.lax.psum, axis_name=AXIS)
        self._reduce_again = jax.jit(
            jax.shard_map(summed, mesh=replicas.mesh, in_specs=P(), out_specs=P(), check_vma=False)
        )

    def plan_sums(self, dtype: str, passes: int) -> None:
        in_pass = passes == 1 and len(self._replicas.devices) > 1
        if (dtype, in_pass) != (self._sums_dtype, self._reduces_in_pass):
            self._sums_dtype, self._reduces_in_pass = dtype, in_pass
            self._sums, self._passes, self._compiled_update = None, {}, None

    def _gradient_program(self) -> Any:
        weight_specs = {name: self._layout(weight).spec for name, weight in self._weights.items()}
        sum_specs = jax.tree.map(lambda leaf: leaf.sharding.spec, self._described_sums())
        # Without check_vma, gradients stay on their replica unless they are summed by name.
        on_each = jax.shard_map(
            self._add_gradients,
            mesh=self._replicas.mesh,
            in_specs=(weight_specs, P(), sum_specs, P(AXIS)),
            out_specs=sum_specs,
            check_vma=False,
        )
        return jax.jit(on_each, donate_argnums=2, compiler_options=_OVERLAPPED if self._reduces_in_pass else None)

    def _add_gradients(self, values: Tensors, first: Tensor, sums: Sums, batch: Batch) -> Sums:
        def loss_of(trained: Tensors) -> tuple[Tensor, Totals]:
            whole = values | trained
            for name, weight in self._weights.items():
                # The gradient of gathering a weight is its reduce-scatter.
                if (axis := self._axis(weight.shape)) is not None:
                    whole[name] = jax.lax.all_gather(whole[name], AXIS, axis=axis, tiled=True)
            return self._objective(whole, without_replica_axis(batch))

        added = jax.grad(loss_of, has_aux=True)({name: values[name] for name in self._trained})
        if self._reduces_in_pass:
            added = self._all_reduced(*added)
        return jax.tree.map(lambda old, new: jnp.where(first, new, old + new).astype(old.dtype), sums, added)

    def _all_reduced(self, gradients: Tensors, totals: Totals) -> Sums:
        whole = {
            name: gradients[name].astype(parameter.gradient_dtype(self._sums_dtype))
            for name, parameter in self._rule.parameters.items()
            if self._axis(parameter.shape) is None
        }
        whole, totals = jax.lax.psum((whole, totals), AXIS)
        return gradients | whole, totals

    def _apply_update(self, values: Tensors, state: Tensors, sums: Sums, factor: Tensor) -> tuple:
        gradients, totals = jax.tree.map(lambda leaf: leaf.astype("float32"), _over_replicas(sums))
        return self._rule.update(values, state, gradients, totals, self._rule.squared_norm(gradients), factor)

    def _mesh_of_machines(self, cluster: Cluster) -> Mesh:
        """The first device of every worker."""
        first = self._replicas.devices[0]
        by_id = {device.id: device for device in jax.devices(first.platform)}
        return Mesh(np.array([by_id[int(number)] for number in cluster.gather(b"%d" % first.id)]), (AXIS,))

    def _axis(self, shape: Sequence[int]) -> int | None:
        return sharded_axis(shape, len(self._replicas.devices), self._memory)

    def _layout(self, array: Any) -> NamedSharding:
        axis = self._axis(array.shape)
        return self._replicas.whole if axis is None else NamedSharding(self._replicas.mesh, P(*[None] * axis, AXIS))

    def _described(self, variables: Variables) -> Tensors:
        """Shapes and layouts, with which a program compiles and uses no memory."""
        return {name: jax.ShapeDtypeStruct(v.shape, v.dtype, sharding=self._layout(v)) for name, v in variables.items()}

    def _described_sums(self) -> Sums:
        def described(shape: tuple[int, ...], dtype: str = "float32") -> jax.ShapeDtypeStruct:
            replicas, axis = self._replicas, self._axis(shape)
            if axis is None and self._reduces_in_pass:
                return jax.ShapeDtypeStruct((1, *shape), dtype, sharding=replicas.whole)
            if axis is None:
                return jax.ShapeDtypeStruct((len(replicas.devices), *shape), dtype, sharding=replicas.split)
            sharding = NamedSharding(replicas.mesh, P(*[None] * (axis + 1), AXIS))
            return jax.ShapeDtypeStruct((1, *shape), dtype, sharding=sharding)

        gradients = {
            name: described(parameter.shape, parameter.gradient_dtype(self._sums_dtype))
            for name, parameter in self._rule.parameters.items()
        }
        return gradients, jax.tree.map(lambda zero: described(()), self._objective.zero_totals)

    def compiled_pass(self, batch: Batch) -> Any:
        if (key := shapes_of(batch)) not in self._passes:
            count, split = len(self._replicas.devices), self._replicas.split
            batches = jax.tree.map(lambda x: jax.ShapeDtypeStruct((count, *x.shape), x.dtype, sharding=split), batch)
            arguments = self._described(self._weights), np.True_, self._described_sums(), batches
            self._passes[key] = lowered(self._gradient_program(), *arguments).compile()
        return self._passes[key]

    def compiled_update(self) -> Any:
        """Of an update on the replicas of one machine."""
        if self._compiled_update is None:
            arguments = self._described(self._trained), self._described(self._state), self._described_sums()
            self._compiled_update = self._update_program.lower(*arguments, np.float32(1)).compile()
        return self._compiled_update

    def _allocated_sums(self) -> Sums:
        if self._sums is None:
            self._sums = jax.tree.map(
                lambda leaf: jax.device_put(np.zeros(leaf.shape, leaf.dtype), leaf.sharding), self._described_sums()
            )
        return self._sums

    def _held_arrays(self) -> list[Tensor]:
        """Puts them on the replicas, if they are not there yet."""
        placed = self._replicas.placed
        state = {} if self._memory.offload else placed(self._state, self._layout)
        return jax.tree.leaves([placed(self._weights, self._layout), state, self._allocated_sums()])

    def _update_bytes(self) -> int:
        gradient_bytes = 4 * sum(parameter.size for parameter in self._rule.parameters.values())
        if self._machines:  # this machine's sum, its part of the exchange, the result, and that on every replica
            return 4 * gradient_bytes
        if self._memory.offload:
            return gradient_bytes if len(self._replicas.devices) > 1 else 0
        return working_bytes(self.compiled_update())

    def compile_ahead(self, batch: Batch) -> None:
        with reporting_memory(), ThreadPoolExecutor(1) as thread:
            update = thread.submit(self._update_bytes)
            self.compiled_pass(batch)
            update.result()

    def check_memory(self, batches: Sequence[Batch]) -> None:
        with reporting_memory():
            jax.block_until_ready(self._held_arrays())
            for batch in batches:
                self._replicas.require(working_bytes(self.compiled_pass(batch)))
            self._replicas.require(self._update_bytes())

    def accumulate(self, batches: Sequence[Batch], first: bool) -> None:
        with reporting_memory():
            values, sums = self._replicas.placed(self._weights, self._layout), self._allocated_sums()
            self._sums = None  # a pass that fails takes the donated sums with it
            self._sums = self.compiled_pass(batches[0])(values, np.bool_(first), sums, self._replicas.stacked(batches))

    def _across_machines(self, machines: Mesh) -> Sums:
        def as_part(leaf: Tensor) -> Tensor:
            shape, part = (machines.size, *leaf.shape[1:]), jax.device_put(leaf, self._replicas.devices[0])
            return jax.make_array_from_single_device_arrays(shape, NamedSharding(machines, P(AXIS)), [part])

        summed = self._reduce(jax.tree.map(as_part, _over_replicas(self._allocated_sums(), keepdims=True)))
        return jax.tree.map(lambda leaf: jax.device_put(leaf.addressable_data(0), self._replicas.whole), summed)

    def _update_arguments(self) -> tuple[Tensors, Tensors, Sums]:
        placed = self._replicas.placed
        values = placed(self._trained, self._layout)
        sums = self._across_machines(self._machines) if self._machines else self._allocated_sums()
        if not self._memory.offload:
            return values, placed(self._state, self._layout), sums
        if len(self._replicas.devices) > 1 and not self._machines:
            sums = self._reduce(sums)
        values, sums = jax.device_put((values, sums), self._host, may_alias=False)
        return values, placed(self._state, lambda array: self._host), sums

    def apply(self, factor: float) -> Tensor:
        with reporting_memory():
            program = self._update_program if self._machines or self._memory.offload else self.compiled_update()
            new_values, new_state, metrics = program(*self._update_arguments(), np.float32(factor))
        for variables, values in ((self._trained, new_values), (self._state, new_state)):
            for name, value in values.items():
                variables[name].assign(value)
        return metrics

    def transfer(self) -> None:
        """One array at a time, since there may be no room for a second copy of them all."""
        values, _, sums = self._update_arguments()
        if self._memory.offload:
            for value in values.values():
                jax.device_put(value, self._layout(value)).block_until_ready()
        elif self._machines:
            jax.block_until_ready(sums)
        else:
            reduce = self._reduce_again if self._reduces_in_pass else self._reduce
            for gradient in sums[0].values():
                if gradient.sharding == self._replicas.whole or not self._reduces_in_pass:
                    reduce(gradient).block_until_ready()

    def compiled_text(self, batch: Batch) -> str:
        return self.compiled_pass(batch).as_text()

    def held_bytes(self) -> int:
        held: Counter[Any] = Counter()
        for array in self._held_arrays():
            for shard in array.addressable_shards:
                held[shard.device] += shard.data.nbytes
        return max(held.values())
