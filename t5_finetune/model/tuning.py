"""Which parameters a recipe trains, and which kernels get LoRA. Imports no Keras."""

from collections.abc import Mapping, Sequence

from t5_finetune.errors import UserError
from t5_finetune.model.config import ModelConfig
from t5_finetune.model.parameters import ADAPTER_ROLES, KERNEL_ROLES, Parameter, parameters_of
from t5_finetune.settings.training import FROZEN_PART, Recipe

_GROUPS = {"attention": ("query", "key", "value", "out"), "ffn": ("gate", "up", "down")}


def _names_in(part: str, config: ModelConfig) -> set[str]:
    """Of a part such as "embedding", "encoder" or "decoder:0-5"."""
    if part == "output" and config.tied:
        raise UserError("--freeze output: this model's output matrix is its embedding. Freeze that, or neither.")
    found = FROZEN_PART.fullmatch(part)
    assert found, "the recipe has checked its form"
    if found["first"] is None:
        return {name for name in parameters_of(config) if name.partition(".")[0] == part}
    stack, first, last = found["stack"], int(found["first"]), int(found["last"] or found["first"])
    if not first <= last < config.layers(stack):
        raise UserError(f"--freeze {part}: the {stack}'s layers are 0 to {config.layers(stack) - 1}.")
    prefixes = [f"{stack}.{layer}." for layer in range(first, last + 1)]
    if first == 0:  # as in Transformers, the position bias belongs to the first layer
        prefixes.append(f"{stack}.position_bias")
    return {name for name in parameters_of(config) if name.startswith(tuple(prefixes))}


def frozen_by_flags(recipe: Recipe, config: ModelConfig) -> set[str]:
    """The rows of new tokens are not among them: they would stay untrained."""
    names = {name for part in recipe.freeze for name in _names_in(part, config)}
    return {name for name in names if not name.endswith(".new_rows")}


def kernels_to_adapt(recipe: Recipe, config: ModelConfig) -> tuple[str, ...]:
    choices: Sequence[str] = recipe.lora_on or KERNEL_ROLES
    roles = {role for choice in choices for role in _GROUPS.get(choice, (choice,))}
    frozen = frozen_by_flags(recipe, config)
    parameters = parameters_of(config).items()
    kernels = tuple(name for name, parameter in parameters if parameter.role in roles and name not in frozen)
    if not kernels:
        raise UserError("--lora-on and --freeze leave no projection for LoRA.")
    return kernels


def with_frozen(parameters: Mapping[str, Parameter], frozen: set[str]) -> dict[str, Parameter]:
    if frozen >= set(parameters):
        raise UserError("Every weight is frozen, so there is nothing to train.")
    return {name: parameter._replace(trainable=name not in frozen) for name, parameter in parameters.items()}


def parameters_to_train(recipe: Recipe, config: ModelConfig) -> dict[str, Parameter]:
    """All parameters, of which the frozen ones are marked. LoRA freezes all but the adapter."""
    parameters, frozen = parameters_of(config), frozen_by_flags(recipe, config)
    if config.adapter and config.adapter.rank:
        frozen |= {name for name, parameter in parameters.items() if parameter.role not in ADAPTER_ROLES}
    return with_frozen(parameters, frozen)
