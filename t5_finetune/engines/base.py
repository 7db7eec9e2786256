"""What the trainer and the predictor ask of a backend."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

from t5_finetune.machine.cluster import Cluster
from t5_finetune.settings.training import Memory

Tensor = Any
Tree = Any  # nested dicts of tensors
Variables = Mapping[str, Any]  # Keras variables by name
Totals = Callable[[Tree, Tree], Tensor]  # (weights, batch) to [summed loss, tokens, correct]


class Rule(Protocol):
    """The optimizer, as `training.optimizers` has it."""

    state: Variables

    def state_names(self, weight: str) -> list[str]: ...

    def squared_norm(self, gradients: Tree) -> Tensor: ...

    def update(
        self, weights: Tree, state: Tree, gradients: Tree, totals: Tensor, squared_norm: Tensor, factor: Tensor
    ) -> tuple[Tree, Tree, Tensor]: ...


class Stepper(ABC):
    """Holds each replica's running sums of gradients. Calls return before the device has finished."""

    @abstractmethod
    def accumulate(self, batches: Sequence[Tree], first: bool) -> Tensor:
        """Add the gradients of one batch on each replica; `first` starts new sums. Returns a tensor to wait on."""

    @abstractmethod
    def apply(self, factor: float) -> Tensor:
        """Sum over replicas, update the variables, and return the update's metrics."""

    @abstractmethod
    def transfer(self) -> None:
        """Move between devices what `apply` moves, change nothing, and wait."""

    @abstractmethod
    def compiled_text(self, batches: Sequence[Tree]) -> str:
        """The optimized program of `accumulate`."""

    @abstractmethod
    def held_bytes(self) -> int:
        """The most that any replica holds between updates: weights, gradient sums and optimizer state."""

    def transfer_seconds(self) -> float:
        self.transfer()  # compiles
        start = time.perf_counter()
        self.transfer()
        return time.perf_counter() - start


class Engine(ABC):
    name: str
    devices: list[str]  # this machine's
    on_gpu: bool
    has_bfloat16: bool
    cluster: Cluster | None

    @abstractmethod
    def scope(self) -> AbstractContextManager:
        """Variables made inside have a copy on each device."""

    @abstractmethod
    def state_scope(self, weight: str, sizes: Mapping[str, int], memory: Memory) -> AbstractContextManager:
        """Where the optimizer's state for one of the weights, which have these `sizes`, is made."""

    @abstractmethod
    def trace_once(self, function: Callable, layer: bool = False) -> Callable:
        """Make repeated calls inside one program share a trace, which shortens start-up.

        Only a `layer` can be differentiated. It returns one tensor, and all its calls have the same shapes.
        """

    @abstractmethod
    def pullback(self, function: Callable, arguments: list[Tensor], upstream: Tensor) -> Sequence[Tensor]:
        """The gradients of function(arguments) for its arguments, given that of its result."""

    @abstractmethod
    def replicate(
        self, function: Callable[[Tree, Tree], Tensor], weights: Variables
    ) -> Callable[[Sequence[Tree]], list]:
        """Compile function(weights, batch). The result takes a batch for each replica and runs them side by side."""

    @abstractmethod
    def stepper(self, totals: Totals, rule: Rule, weights: Variables, memory: Memory) -> Stepper: ...

    @abstractmethod
    def is_out_of_memory(self, error: Exception) -> bool: ...

    @abstractmethod
    def peak_bytes(self) -> int | None:
        """The most memory that any of the GPUs has had in use; None on the CPU."""
