"""The arithmetic of an update: mean, clipping, the optimizers and their schedules."""

import math
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from functools import cache, partial
from types import MappingProxyType
from typing import NamedTuple

import keras
import numpy as np
from keras import ops

from t5_finetune.engines.base import Tensors, Variables
from t5_finetune.errors import UserError
from t5_finetune.model.batch import Tensor, Totals
from t5_finetune.model.config import ModelConfig
from t5_finetune.model.parameters import Parameter, Role
from t5_finetune.settings.training import Recipe

Shapes = dict[str, tuple[int, ...]]
_UNDECAYED = ("norm", "position_bias")


def schedule_factor(recipe: Recipe, step: int, total: int | None) -> float:
    """The fraction of the peak rate for update number `step`, counted from 1, of `total`."""
    if total is None and (recipe.warmup_ratio or recipe.schedule in ("linear", "cosine")):
        needy = "--warmup-ratio" if recipe.warmup_ratio else f"The {recipe.schedule} schedule"
        raise UserError(f"{needy} needs the run's length: give --max-steps, or steps_per_epoch.")
    total = total or 0
    warmup = recipe.warmup_steps or math.ceil(recipe.warmup_ratio * total)
    if step <= warmup:
        return step / warmup
    if recipe.schedule == "constant":
        return 1.0
    if recipe.schedule == "rsqrt":
        return math.sqrt(max(warmup, 1) / step)
    done = min(1.0, (step - 1 - warmup) / max(1, total - warmup))
    return 1 - done if recipe.schedule == "linear" else (1 + math.cos(math.pi * done)) / 2


def holding(value: np.ndarray) -> Callable:
    """A Keras initializer. The value is copied to the device, so no kernel runs there."""
    return lambda shape, dtype: ops.convert_to_tensor(value)


class _Scalars(NamedTuple):
    """What the updates of all weights have in common."""

    gradient_scale: Tensor  # takes the mean over tokens, and clips
    step_terms: list[Tensor]
    rate: Tensor
    finite: Tensor


class Optimizer(keras.optimizers.Optimizer):
    """A Keras optimizer to callbacks, and a pure function of named tensors to the engines."""

    def __init__(
        self, recipe: Recipe, config: ModelConfig, parameters: Mapping[str, Parameter], trace_once: Callable
    ) -> None:
        """Of the `parameters`, it takes the trainable ones. `trace_once` lets weights of one role share a trace."""
        super().__init__(learning_rate=recipe.learning_rate, name=recipe.optimizer.replace("-", "_"))
        self.recipe, self.architecture, self._trace_once = recipe, config, trace_once
        # Keras would wrap a dict to look for variables in it.
        self.parameters = MappingProxyType({name: one for name, one in parameters.items() if one.trainable})
        self._slots: list[keras.Variable] = []

    def allocate(self, scope: Callable[[str], AbstractContextManager], saved: dict[str, np.ndarray]) -> None:
        """Make each weight's state inside scope(its name): the values that are taken out of `saved`, or zeros."""
        for name, parameter in self.parameters.items():
            with scope(name):
                for slot, shape in self.slot_shapes(parameter, self.architecture).items():
                    value = saved.pop(f"{name}.{slot}", None)
                    value = np.zeros(shape, np.float32) if value is None else value
                    self._slots.append(self.add_variable(shape, holding(value), name=f"{name}.{slot}"))
        self.built = True

    @property
    def state(self) -> Variables:
        slots = {variable.name: variable for variable in self._slots}
        return {"iterations": self.iterations, "learning_rate": self.learning_rate, **slots}

    def state_names(self, weight: str) -> list[str]:
        return [variable.name for variable in self._slots if variable.name.rpartition(".")[0] == weight]

    @staticmethod
    def squared_norm(gradients: Tensors) -> Tensor:
        return ops.sum(ops.stack([ops.sum(gradient * gradient) for gradient in gradients.values()]))

    @staticmethod
    def slot_shapes(parameter: Parameter, config: ModelConfig) -> Shapes:
        """The state that is kept for one weight."""
        raise NotImplementedError

    def step_terms(self, step: Tensor) -> list[Tensor]:
        """What `direction` needs to know of the update's number, such as Adam's bias corrections."""
        raise NotImplementedError

    def next_slots(self, gradient: Tensor, slots: Tensors, step_terms: list[Tensor]) -> Tensors:
        raise NotImplementedError

    def direction(self, weight: Tensor, gradient: Tensor, slots: Tensors, step_terms: list[Tensor]) -> Tensor:
        """What to subtract from the weight at a rate of 1. `slots` are the next ones."""
        raise NotImplementedError

    def _update_weight(
        self, role: Role, weight: Tensor, gradient: Tensor, slots: Tensors, scalars: _Scalars
    ) -> tuple[Tensor, Tensors]:
        gradient = gradient * scalars.gradient_scale
        new_slots = self.next_slots(gradient, slots, scalars.step_terms)
        # The direction reads the slots as they are stored. If it read the old ones, XLA would first copy them.
        new_slots = {slot: ops.where(scalars.finite, new_slots[slot], old) for slot, old in slots.items()}
        direction = self.direction(weight, gradient, new_slots, scalars.step_terms)
        if self.recipe.weight_decay and role not in _UNDECAYED:
            direction = direction + self.recipe.weight_decay * weight
        return ops.where(scalars.finite, weight - scalars.rate * direction, weight), new_slots

    def update(
        self, weights: Tensors, state: Tensors, gradients: Tensors, totals: Totals, squared_norm: Tensor, factor: Tensor
    ) -> tuple[Tensors, Tensors, Tensor]:
        """Apply gradients that are summed over all of an update's tokens, unless any of them is not finite.

        The weights may be some of the model's; `squared_norm` is that of all its gradients. The metrics are one
        vector, which reaches the host in one copy: see `Metrics.of`.
        """
        tokens = ops.maximum(totals.tokens, 1.0)
        norm = ops.sqrt(squared_norm) / tokens
        scale = 1 / tokens
        if self.recipe.clip_norm:
            scale = scale * ops.minimum(1.0, self.recipe.clip_norm / (norm + 1e-6))
        finite = ops.logical_and(ops.isfinite(norm + totals.loss), totals.tokens > 0)
        step_terms = self.step_terms(ops.cast(state["iterations"], "float32") + 1)
        scalars = _Scalars(scale, step_terms, state["learning_rate"] * factor, finite)
        new_weights, parameters = {}, self.parameters
        new_state = state | {"iterations": state["iterations"] + ops.cast(finite, state["iterations"].dtype)}
        updater = cache(lambda role: self._trace_once(partial(self._update_weight, role)))
        for name, weight in weights.items():
            slots = {slot: state[f"{name}.{slot}"] for slot in self.slot_shapes(parameters[name], self.architecture)}
            new_weights[name], slots = updater(parameters[name].role)(weight, gradients[name], slots, scalars)
            new_state |= {f"{name}.{slot}": value for slot, value in slots.items()}
        return new_weights, new_state, ops.stack([*totals, norm, scalars.rate])


class AdamW(Optimizer):
    """With PyTorch's constants and its place for epsilon, so that a Transformers recipe carries over."""

    @staticmethod
    def slot_shapes(parameter: Parameter, config: ModelConfig) -> Shapes:
        return {"mean": parameter.shape, "square": parameter.shape}

    def step_terms(self, step: Tensor) -> list[Tensor]:
        # expm1 keeps the digits that 1 - 0.999**step loses in float32.
        return [-ops.expm1(step * math.log(beta)) for beta in (0.9, 0.999)]

    def mean_squares(self, gradient: Tensor, blocks: tuple[int, ...]) -> Tensor:
        """In the second moment's shape, `blocks`."""
        return gradient * gradient

    def over_elements(self, square: Tensor, shape: tuple[int, ...]) -> Tensor:
        """The second moment in a shape that broadcasts to the weight's."""
        return square

    def next_slots(self, gradient: Tensor, slots: Tensors, step_terms: list[Tensor]) -> Tensors:
        square = 0.999 * slots["square"] + 0.001 * self.mean_squares(gradient, tuple(slots["square"].shape))
        return {"mean": 0.9 * slots["mean"] + 0.1 * gradient, "square": square}

    def direction(self, weight: Tensor, gradient: Tensor, slots: Tensors, step_terms: list[Tensor]) -> Tensor:
        mean_correction, square_correction = step_terms
        root = ops.sqrt(slots["square"] * (1 / square_correction)) + 1e-8
        return slots["mean"] * (1 / mean_correction) / self.over_elements(root, weight.shape)


class AdamMini(AdamW):
    """Adam with one second moment for each block of a weight, chosen by the weight's role."""

    @staticmethod
    def slot_shapes(parameter: Parameter, config: ModelConfig) -> Shapes:
        shape = parameter.shape
        blocks = {
            "embedding": (shape[0], 1),  # one for each token
            "output": (shape[0], 1),
            "new_rows": (shape[0], 1),
            "query": (1, config.heads),  # for each head
            "key": (1, config.heads),
            "norm": (1,),
            "position_bias": shape,
        }
        return {"mean": shape, "square": blocks.get(parameter.role, (1, shape[-1]))}  # else for each output neuron

    def mean_squares(self, gradient: Tensor, blocks: tuple[int, ...]) -> Tensor:
        squares = gradient * gradient
        if whole_axes := [axis for axis, size in enumerate(blocks) if size == 1]:
            squares = ops.mean(squares, axis=whole_axes, keepdims=True)
        return ops.mean(ops.reshape(squares, (*blocks, -1)), axis=-1)

    def over_elements(self, square: Tensor, shape: tuple[int, ...]) -> Tensor:
        if square.shape[-1] in (1, shape[-1]):
            return square
        return ops.repeat(square, shape[-1] // square.shape[-1], axis=-1)


class Adafactor(Optimizer):
    """As T5 has it: no momentum, decay 1 - step**-0.8, updates clipped at RMS 1 and scaled by the weight's RMS."""

    @staticmethod
    def slot_shapes(parameter: Parameter, config: ModelConfig) -> Shapes:
        shape = parameter.shape
        return {"rows": (shape[0], 1), "columns": (1, shape[1])} if len(shape) == 2 else {"square": shape}

    def step_terms(self, step: Tensor) -> list[Tensor]:
        return [ops.power(step, -0.8)]

    def next_slots(self, gradient: Tensor, slots: Tensors, step_terms: list[Tensor]) -> Tensors:
        (mixing_rate,) = step_terms
        squares = gradient * gradient + 1e-30
        means = {"square": squares}
        if "rows" in slots:
            means = {
                "rows": ops.mean(squares, axis=1, keepdims=True),
                "columns": ops.mean(squares, axis=0, keepdims=True),
            }
        return {slot: (1 - mixing_rate) * old + mixing_rate * means[slot] for slot, old in slots.items()}

    def direction(self, weight: Tensor, gradient: Tensor, slots: Tensors, step_terms: list[Tensor]) -> Tensor:
        if "rows" in slots:
            direction = gradient * ops.rsqrt(slots["rows"] / ops.mean(slots["rows"])) * ops.rsqrt(slots["columns"])
        else:
            direction = gradient * ops.rsqrt(slots["square"])
        return direction * (ops.maximum(1e-3, _rms(weight)) / ops.maximum(1.0, _rms(direction)))


def _rms(values: Tensor) -> Tensor:
    return ops.sqrt(ops.mean(values * values))


OPTIMIZERS: dict[str, type[Optimizer]] = {"adamw": AdamW, "adam-mini": AdamMini, "adafactor": Adafactor}
