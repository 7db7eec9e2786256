"""The arithmetic of an update: mean, clipping, the optimizers and their schedules."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache, partial
from typing import Any

import keras
from keras import ops

from t5_finetune.errors import UserError
from t5_finetune.model.config import ModelConfig
from t5_finetune.model.parameters import parameters_of
from t5_finetune.settings.training import Recipe

Tensor = Any
Tensors = dict[str, Tensor]
_UNDECAYED = ("norm", "position_bias")


def role(name: str) -> str:
    return name.rpartition(".")[2]


def schedule_factor(recipe: Recipe, step: int, total: int | None) -> float:
    """The share of the peak rate for update number `step`, counted from 1, of `total`."""
    warmup = recipe.warmup_steps
    if step <= warmup:
        return step / warmup
    if recipe.schedule == "constant":
        return 1.0
    if recipe.schedule == "rsqrt":
        return math.sqrt(max(warmup, 1) / step)
    if total is None:
        raise UserError(f"The {recipe.schedule} schedule needs the run's length: give --max-steps, or steps_per_epoch.")
    done = min(1.0, (step - 1 - warmup) / max(1, total - warmup))
    return 1 - done if recipe.schedule == "linear" else (1 + math.cos(math.pi * done)) / 2


class Optimizer(keras.optimizers.Optimizer):
    """A Keras optimizer to callbacks, and a pure function of named tensors to the engines."""

    def __init__(self, recipe: Recipe, config: ModelConfig, wrap: Callable = lambda function: function) -> None:
        """`wrap` makes weights of one role share a trace."""
        super().__init__(learning_rate=recipe.learning_rate, name=recipe.optimizer.replace("-", "_"))
        self.recipe, self.architecture, self._wrap = recipe, config, wrap
        self._slots: list[Any] = []

    def allocate(self, scope: Callable[[str], AbstractContextManager]) -> None:
        """Make each weight's state inside scope(its name)."""
        for name, (whole, _, _) in parameters_of(self.architecture).items():
            with scope(name):
                self._slots += [
                    self.add_variable(s, name=f"{name}.{slot}") for slot, s in self.slots(name, whole).items()
                ]
        self.built = True

    @property
    def state(self) -> Tensors:
        slots = {variable.name: variable for variable in self._slots}
        return {"iterations": self.iterations, "learning_rate": self.learning_rate, **slots}

    def state_names(self, weight: str) -> list[str]:
        return [variable.name for variable in self._slots if variable.name.rpartition(".")[0] == weight]

    @staticmethod
    def squared_norm(gradients: Tensors) -> Tensor:
        return ops.sum(ops.stack([ops.sum(gradient * gradient) for gradient in gradients.values()]))

    def slots(self, name: str, shape: tuple[int, ...]) -> dict[str, tuple[int, ...]]:
        raise NotImplementedError

    def shares(self, step: Tensor) -> list[Tensor]:
        """What `direction` needs to know of the update's number."""
        raise NotImplementedError

    def direction(
        self, name: str, weight: Tensor, gradient: Tensor, slots: Tensors, shares: list[Tensor]
    ) -> tuple[Tensor, Tensors]:
        """What to subtract from the weight at a rate of 1, and the new slots."""
        raise NotImplementedError

    def _updated(
        self, name: str, weight: Tensor, gradient: Tensor, slots: Tensors, *shared: Tensor
    ) -> tuple[Tensor, Tensors]:
        scale, shares, rate, finite = shared
        direction, new = self.direction(name, weight, gradient * scale, slots, shares)
        if self.recipe.weight_decay and role(name) not in _UNDECAYED:
            direction = direction + self.recipe.weight_decay * weight
        kept = {slot: ops.where(finite, new[slot], old) for slot, old in slots.items()}
        return ops.where(finite, weight - rate * direction, weight), kept

    def update(
        self, weights: Tensors, state: Tensors, gradients: Tensors, totals: Tensor, squared_norm: Tensor, factor: Tensor
    ) -> tuple[Tensors, Tensors, Tensor]:
        """Apply gradients that are summed over all of an update's tokens, unless any of them is not finite.

        The weights may be some of the model's; `squared_norm` is that of all its gradients.
        The metrics are [summed loss, tokens, correct, gradient norm, learning rate].
        """
        tokens = ops.maximum(totals[1], 1.0)
        norm = ops.sqrt(squared_norm) / tokens
        scale = 1 / tokens
        if self.recipe.clip_norm:
            scale = scale * ops.minimum(1.0, self.recipe.clip_norm / (norm + 1e-6))
        finite = ops.logical_and(ops.isfinite(norm + totals[0]), totals[1] > 0)
        rate = state["learning_rate"] * factor
        shares = self.shares(ops.cast(state["iterations"], "float32") + 1)
        new_weights = {}
        new_state = state | {"iterations": state["iterations"] + ops.cast(finite, state["iterations"].dtype)}
        updated = cache(lambda role: self._wrap(partial(self._updated, role)))
        for name, weight in weights.items():
            slots = {slot: state[f"{name}.{slot}"] for slot in self.slots(name, tuple(weight.shape))}
            new_weights[name], slots = updated(role(name))(weight, gradients[name], slots, scale, shares, rate, finite)
            new_state |= {f"{name}.{slot}": value for slot, value in slots.items()}
        return new_weights, new_state, ops.concatenate([totals, ops.stack([norm, rate])])


class AdamW(Optimizer):
    """With PyTorch's constants and its place for epsilon, so that a Transformers recipe carries over."""

    def slots(self, name: str, shape: tuple[int, ...]) -> dict[str, tuple[int, ...]]:
        return {"mean": shape, "square": shape}

    def shares(self, step: Tensor) -> list[Tensor]:
        # expm1 keeps the digits that 1 - 0.999**step loses in float32.
        return [-ops.expm1(step * math.log(beta)) for beta in (0.9, 0.999)]

    def squared(self, name: str, gradient: Tensor) -> Tensor:
        return gradient * gradient

    def spread(self, square: Tensor, shape: tuple[int, ...]) -> Tensor:
        """The second moment in a shape that broadcasts to the weight's."""
        return square

    def direction(
        self, name: str, weight: Tensor, gradient: Tensor, slots: Tensors, shares: list[Tensor]
    ) -> tuple[Tensor, Tensors]:
        mean = 0.9 * slots["mean"] + 0.1 * gradient
        square = 0.999 * slots["square"] + 0.001 * self.squared(name, gradient)
        mean_share, square_share = shares
        direction = mean * (1 / mean_share) / self.spread(ops.sqrt(square * (1 / square_share)) + 1e-8, weight.shape)
        return direction, {"mean": mean, "square": square}


class AdamMini(AdamW):
    """Adam with one second moment for each block of a weight, chosen by the weight's role."""

    def slots(self, name: str, shape: tuple[int, ...]) -> dict[str, tuple[int, ...]]:
        blocks = {"embedding": (shape[0], 1), "output": (shape[0], 1), "norm": (1,), "position_bias": shape}
        blocks |= dict.fromkeys(("query", "key"), (1, self.architecture.heads))
        return {"mean": shape, "square": blocks.get(role(name), (1, shape[-1]))}

    def squared(self, name: str, gradient: Tensor) -> Tensor:
        blocks = self.slots(name, tuple(gradient.shape))["square"]
        squares = (
            ops.mean(gradient * gradient, axis=[a for a, size in enumerate(blocks) if size == 1], keepdims=True)
            if 1 in blocks
            else gradient * gradient
        )
        return ops.mean(ops.reshape(squares, (*blocks, -1)), axis=-1)

    def spread(self, square: Tensor, shape: tuple[int, ...]) -> Tensor:
        return (
            square if square.shape[-1] in (1, shape[-1]) else ops.repeat(square, shape[-1] // square.shape[-1], axis=-1)
        )


class Adafactor(Optimizer):
    """As T5 has it: no momentum, decay 1 - step**-0.8, updates clipped at RMS 1 and scaled by the weight's RMS."""

    def slots(self, name: str, shape: tuple[int, ...]) -> dict[str, tuple[int, ...]]:
        return {"rows": (shape[0], 1), "columns": (1, shape[1])} if len(shape) == 2 else {"square": shape}

    def shares(self, step: Tensor) -> list[Tensor]:
        return [ops.power(step, -0.8)]

    def direction(
        self, name: str, weight: Tensor, gradient: Tensor, slots: Tensors, shares: list[Tensor]
    ) -> tuple[Tensor, Tensors]:
        (share,), squares = shares, gradient * gradient + 1e-30
        means = {"square": squares}
        if "rows" in slots:
            means = {
                "rows": ops.mean(squares, axis=1, keepdims=True),
                "columns": ops.mean(squares, axis=0, keepdims=True),
            }
        new = {slot: (1 - share) * old + share * means[slot] for slot, old in slots.items()}
        if "rows" in slots:
            direction = gradient * ops.rsqrt(new["rows"] / ops.mean(new["rows"])) * ops.rsqrt(new["columns"])
        else:
            direction = gradient * ops.rsqrt(new["square"])
        return direction * (ops.maximum(1e-3, _rms(weight)) / ops.maximum(1.0, _rms(direction))), new


def _rms(values: Tensor) -> Tensor:
    return ops.sqrt(ops.mean(values * values))


OPTIMIZERS = {"adamw": AdamW, "adam-mini": AdamMini, "adafactor": Adafactor}
