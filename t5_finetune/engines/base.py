"""What the trainer and the predictor ask of a backend."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

Tensor = Any
Tree = Any  # nested dicts of tensors
Variables = Mapping[str, Any]  # Keras variables by name
Totals = Callable[[Tree, Tree], Tensor]  # (weights, batch) to [summed loss, tokens, correct]
# (weights, optimizer state, summed gradients, totals, schedule factor) to (weights, optimizer state, metrics)
Update = Callable[[Tree, Tree, Tree, Tensor, Tensor], tuple[Tree, Tree, Tensor]]


class Stepper(ABC):
    """Holds each replica's running sums of gradients. Calls return before the device has finished."""

    @abstractmethod
    def accumulate(self, batches: Sequence[Tree], first: bool) -> Tensor:
        """Add the gradients of one batch on each replica; `first` starts new sums. Returns a tensor to wait on."""

    @abstractmethod
    def apply(self, factor: float) -> Tensor:
        """Sum over replicas, update the variables, and return the update's metrics."""


class Engine(ABC):
    name: str
    devices: list[str]
    on_gpu: bool
    has_bfloat16: bool

    @abstractmethod
    def scope(self) -> AbstractContextManager:
        """Variables made inside have a copy on each device."""

    @abstractmethod
    def trace_once(self, function: Callable) -> Callable:
        """Make repeated calls inside one program share a trace, which shortens start-up."""

    @abstractmethod
    def remat(self, function: Callable) -> Callable:
        """Make the backward pass recompute `function` instead of storing its activations."""

    @abstractmethod
    def replicate(
        self, function: Callable[[Tree, Tree], Tensor], weights: Variables
    ) -> Callable[[Sequence[Tree]], list]:
        """Compile function(weights, batch). The result takes a batch for each replica and runs them side by side."""

    @abstractmethod
    def stepper(self, totals: Totals, update: Update, weights: Variables, state: Variables) -> Stepper: ...

    @abstractmethod
    def is_out_of_memory(self, error: Exception) -> bool: ...
