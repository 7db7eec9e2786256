"""What the trainer and the predictor ask of a backend."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
import psutil

from t5_finetune.errors import UserError
from t5_finetune.machine.cluster import Cluster
from t5_finetune.model.batch import Batch, Buffer, Tensor, Totals, Weights
from t5_finetune.model.parameters import Parameter
from t5_finetune.settings.training import Memory

Variables = Mapping[str, Any]  # Keras variables by name
Tensors = dict[str, Tensor]
Input = TypeVar("Input")  # a named tuple of arrays
Tree = Any  # arrays or tensors in named tuples and lists, where None may stand for one


class OutOfMemory(UserError):
    """Work does not fit on a device. `needed` is its working memory in bytes, where that is known."""

    def __init__(self, message: str = "A device ran out of memory.", needed: int | None = None) -> None:
        super().__init__(message)
        self.needed = needed


class Objective(Protocol):
    """As `model.objective` has it. An engine sums whatever fields the totals have."""

    @property
    def zero_totals(self) -> Totals: ...

    def __call__(self, weights: Weights, batch: Batch) -> tuple[Tensor, Totals]: ...


class UpdateRule(Protocol):
    """The optimizer, as `training.optimizers` has it."""

    @property
    def parameters(self) -> Mapping[str, Parameter]:
        """The trainable ones."""

    @property
    def state(self) -> Variables: ...

    def state_names(self, weight: str) -> list[str]: ...

    def squared_norm(self, gradients: Tensors) -> Tensor: ...

    def update(
        self, weights: Tensors, state: Tensors, gradients: Tensors, totals: Totals, squared_norm: Tensor, factor: Tensor
    ) -> tuple[Tensors, Tensors, Tensor]: ...


class Footprint(NamedTuple):
    """A parameter's shape, and the bytes that training keeps of it between updates."""

    shape: tuple[int, ...]
    weight: int
    gradient: int
    state: int


class Stepper(ABC):
    """Holds each replica's running sums of gradients. Calls return before the device has finished."""

    @abstractmethod
    def plan_sums(self, dtype: str, passes: int) -> None:
        """From now on, matrices' gradients are kept and all-reduced in `dtype`, and most updates have `passes`.

        Call it between updates.
        """

    @abstractmethod
    def check_memory(self, batches: Sequence[Batch]) -> None:
        """Compile a pass of each batch's shape, and raise OutOfMemory unless all fit on every replica.

        It harms nothing and waits for no other machine. Call it between updates.
        """

    def compile_ahead(self, batch: Batch) -> None:  # noqa: B027 (TensorFlow compiles only what it runs)
        """Compile a pass of this shape and the update side by side, if that can be done without running them."""

    @abstractmethod
    def accumulate(self, batches: Sequence[Batch], first: bool) -> None:
        """Add the gradients of one batch on each replica; `first` starts new sums."""

    @abstractmethod
    def apply(self, factor: float) -> Tensor:
        """Sum over replicas, update the variables, and return the update's metrics."""

    @abstractmethod
    def transfer(self) -> None:
        """Between updates, move what `apply` moves between devices, change no weight, and wait."""

    @abstractmethod
    def compiled_text(self, batch: Batch) -> str:
        """The optimized program of `accumulate`."""

    @abstractmethod
    def held_bytes(self) -> int:
        """The most that any replica holds between updates: weights, gradient sums and optimizer state."""

    def transfer_seconds(self) -> float:
        self.transfer()  # compiles
        start = time.perf_counter()
        self.transfer()
        return time.perf_counter() - start


class Held:
    """A tree that stays on each replica between programs. `value` is in the engine's own form."""

    def __init__(self, value: Any = None) -> None:
        self.value = value


class Program(Protocol):
    """A function(weights, inputs, state, *constants) that gives (outputs, next state), compiled for each shape.

    It takes inputs for each replica, runs them side by side, and gives each one's outputs as NumPy arrays. The next
    state takes the place of `state`, in the same memory if it can. If the work does not fit it raises OutOfMemory:
    then `state` is lost, and nothing else is harmed.
    """

    def __call__(self, inputs: Sequence[Tree], state: Held, *constants: Held) -> list[Tree]: ...


class Engine(ABC):
    name: str
    devices: list[str]  # this machine's
    on_gpu: bool
    has_bfloat16: bool
    cluster: Cluster | None
    sums_in_bfloat16: bool = True  # whether gradients can be kept, and all-reduced, in it
    predicts_beside_updates: bool = False  # whether another thread may run a `Program` while updates are made
    memory_limit: int | None = None  # the user's, in bytes

    @abstractmethod
    def scope(self) -> AbstractContextManager:
        """Variables made inside have a copy on each device."""

    @abstractmethod
    def state_scopes(self, sizes: Mapping[str, int], memory: Memory) -> Callable[[str], AbstractContextManager]:
        """For each of the weights, which have these sizes, where its optimizer state is made."""

    @abstractmethod
    def trace_once(self, function: Callable) -> Callable:
        """Make repeated calls inside one program share a trace, which shortens start-up."""

    @abstractmethod
    def trace_layer_once(self, layer: Callable[[list[Tensor]], Tensor]) -> Callable[[list[Tensor]], Tensor]:
        """`trace_once` for a function that is differentiated. All its calls have the same shapes."""

    @abstractmethod
    def barrier(self, tensor: Tensor) -> Tensor:
        """The same values. XLA fuses nothing that made them into a kernel that reads them."""

    @abstractmethod
    def pullback(self, function: Callable, arguments: list[Tensor], upstream: Tensor) -> Sequence[Tensor]:
        """The gradients of function(arguments) for its arguments, given that of its result."""

    @abstractmethod
    def custom_call(
        self, target: str, settings: str, operands: Sequence[Tensor], results: Sequence[Buffer]
    ) -> Sequence[Tensor]:
        """Inside a program, one of XLA's custom calls. The operands lie in memory in the order of their axes."""

    @abstractmethod
    def hold(self, trees: Sequence[Tree]) -> Held:
        """Put each replica's arrays on its device."""

    @abstractmethod
    def fetch(self, held: Held) -> list[Tree]:
        """The inverse of `hold`."""

    @abstractmethod
    def program(self, function: Callable[..., tuple[Tree, Tree]], weights: Variables) -> Program: ...

    def replicate(
        self, function: Callable[[Weights, Input], Tensor], weights: Variables
    ) -> Callable[[Sequence[Input]], list[np.ndarray]]:
        """A `Program` of function(weights, batch), which has no state."""
        program = self.program(lambda values, batch, state: (function(values, batch), None), weights)
        return lambda batches: program(batches, Held())

    @abstractmethod
    def rewriter(self, function: Callable[..., Tensor]) -> Callable[..., None]:
        """A function of (variable, *arrays) that sets the variable to function(variable, *arrays), in place."""

    @abstractmethod
    def stepper(
        self, objective: Objective, rule: UpdateRule, weights: Variables, memory: Memory, sums_dtype: str
    ) -> Stepper: ...

    @abstractmethod
    def will_hold(self, footprints: Mapping[str, Footprint], memory: Memory) -> list[int]:
        """For each replica, the bytes that training would keep there between updates."""

    @abstractmethod
    def reserve_memory(self) -> None:
        """Take the GPUs' free memory in one block, so that nothing can come between a plan and its use."""

    @abstractmethod
    def _gpu_free_bytes(self) -> list[int]: ...

    def free_bytes(self) -> list[int]:
        """For each replica, what it may still allocate. Replicas on the CPU divide the machine's memory."""
        if self.on_gpu:
            return self._gpu_free_bytes()
        free = psutil.virtual_memory().available
        if self.memory_limit:
            free = min(free, max(0, self.memory_limit - psutil.Process().memory_info().rss))
        return [free // len(self.devices)] * len(self.devices)

    @abstractmethod
    def peak_bytes(self) -> int | None:
        """The most memory that any of the GPUs has had in use; None on the CPU."""

    @abstractmethod
    def reporting_memory(self) -> AbstractContextManager:
        """Turns the framework's own error for lack of memory into OutOfMemory."""
