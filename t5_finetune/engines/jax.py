"""The JAX engine: one program over a mesh of replicas. The compiler places the all-reduce."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from t5_finetune.engines.base import Engine, Stepper, Tensor, Totals, Tree, Update, Variables
from t5_finetune.engines.hardware import choose_gpus, compile_cache, wants_gpus
from t5_finetune.errors import UserError
from t5_finetune.settings import Devices

_SPLIT = P("replica")


def _values(variables: Variables) -> Tree:
    return {name: variable.value for name, variable in variables.items()}


class JaxEngine(Engine):
    name = "JAX"

    def __init__(self, devices: list[Any], on_gpu: bool, has_bfloat16: bool) -> None:
        self.devices = [f"{device.platform}:{device.id}" for device in devices]
        self.on_gpu, self.has_bfloat16 = on_gpu, has_bfloat16
        self.mesh = Mesh(np.array(devices), ("replica",))
        self.whole, self.split = NamedSharding(self.mesh, P()), NamedSharding(self.mesh, _SPLIT)

    @contextmanager
    def scope(self) -> Iterator[None]:
        with jax.default_device(self.mesh.devices[0]):
            yield

    def trace_once(self, function: Callable) -> Callable:
        return jax.jit(function)

    def remat(self, function: Callable) -> Callable:
        return jax.checkpoint(function)

    def placed(self, variables: Variables) -> Tree:
        """The variables' values on every replica. A user or a callback may have assigned them anywhere."""
        for variable in variables.values():
            if variable.value.sharding != self.whole:
                variable.assign(jax.device_put(variable.value, self.whole))
        return _values(variables)

    def stacked(self, batches: Sequence[Tree]) -> Tree:
        return jax.device_put(jax.tree.map(lambda *leaves: np.stack(leaves), *batches), self.split)

    def on_each(self, function: Callable) -> Callable:
        """function(shared, own) on every replica. `own` and the result have a leading axis of replicas."""

        def local(shared: Tree, own: Tree) -> Tree:
            return jax.tree.map(lambda x: x[None], function(shared, jax.tree.map(lambda x: x[0], own)))

        # Without check_vma, gradients stay on their replica instead of being summed in every pass.
        return jax.shard_map(local, mesh=self.mesh, in_specs=(P(), _SPLIT), out_specs=_SPLIT, check_vma=False)

    def replicate(
        self, function: Callable[[Tree, Tree], Tensor], weights: Variables
    ) -> Callable[[Sequence[Tree]], list]:
        program = jax.jit(self.on_each(function))
        return lambda batches: list(np.asarray(program(self.placed(weights), self.stacked(batches))))

    def stepper(self, totals: Totals, update: Update, weights: Variables, state: Variables) -> Stepper:
        return _Stepper(self, totals, update, weights, state)

    def is_out_of_memory(self, error: Exception) -> bool:
        return "RESOURCE_EXHAUSTED" in str(error)


class _Stepper(Stepper):
    def __init__(self, engine: JaxEngine, totals: Totals, update: Update, weights: Variables, state: Variables) -> None:
        self._engine, self._weights, self._state = engine, weights, state
        self._sums: Tree = None

        def add_gradients(shared: Tree, own: Tree) -> Tree:
            (values, first), (sums, batch) = shared, own
            gradients, new = jax.grad(lambda values: ((new := totals(values, batch))[0], new), has_aux=True)(values)
            return jax.tree.map(lambda old, x: jnp.where(first, x, old + x), sums, (gradients, new))

        def apply_update(values: Tree, slots: Tree, sums: Tree, factor: Tensor) -> Tree:
            gradients, summed = jax.tree.map(lambda x: x.sum(axis=0), sums)
            return update(values, slots, gradients, summed, factor)

        each = engine.on_each(add_gradients)
        self.gradient_program = jax.jit(lambda shared, sums, batch: each(shared, (sums, batch)), donate_argnums=1)
        self.update_program = jax.jit(apply_update, donate_argnums=(0, 1), out_shardings=engine.whole)

    def accumulate(self, batches: Sequence[Tree], first: bool) -> Tensor:
        engine = self._engine
        # A pass that fails takes the donated sums with it.
        sums, self._sums = self._sums, None
        if sums is None:

            def zeros(*shape: int) -> Tensor:
                return jnp.zeros((len(engine.devices), *shape), device=engine.split)

            sums = {name: zeros(*weight.shape) for name, weight in self._weights.items()}, zeros(3)
        self._sums = self.gradient_program((engine.placed(self._weights), first), sums, engine.stacked(batches))
        return self._sums[1]

    def apply(self, factor: float) -> Tensor:
        placed = self._engine.placed
        *new, metrics = self.update_program(placed(self._weights), placed(self._state), self._sums, np.float32(factor))
        for variables, values in zip((self._weights, self._state), new, strict=True):
            for name, value in values.items():
                variables[name].assign(value)
        return metrics


def start(devices: Devices) -> Engine:
    cpus = devices.cpu_replicas or 1
    if jax.config.jax_compilation_cache_dir is None:
        jax.config.update("jax_compilation_cache_dir", str(compile_cache("jax", jax.__version__)))
    # Otherwise recent GPUs round float32 products to 10 bits.
    os.environ.setdefault("NVIDIA_TF32_OVERRIDE", "0")
    with suppress(RuntimeError):  # JAX has already started
        if cpus > 1:
            jax.config.update("jax_num_cpu_devices", cpus)
    usable = [device for device in jax.local_devices() if device.platform != "cpu"] if wants_gpus(devices) else []
    chosen = [usable[number] for number in choose_gpus(devices, len(usable), "JAX", "jax-cuda")]
    if chosen:
        return JaxEngine(chosen, True, all(float(getattr(gpu, "compute_capability", 8)) >= 8 for gpu in chosen))
    if len(jax.devices("cpu")) < cpus:
        raise UserError("JAX has already started with fewer CPU devices. Build the model before any other use of it.")
    # JAX's CPU products are slower in bfloat16 than in float32, even where the processor has the instructions.
    return JaxEngine(jax.devices("cpu")[:cpus], False, False)
