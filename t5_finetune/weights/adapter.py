"""Gives a model an adapter to train, and merges one into the weights."""

from dataclasses import replace

import numpy as np

from t5_finetune.console import say
from t5_finetune.model.config import Adapter
from t5_finetune.model.parameters import ADAPTER_ROLES, parameters_of
from t5_finetune.model.tuning import frozen_by_flags, kernels_to_adapt
from t5_finetune.settings.training import Recipe
from t5_finetune.weights.checkpoint import Checkpoint


def with_new_rows_merged(checkpoint: Checkpoint) -> Checkpoint:
    adapter = checkpoint.config.adapter
    if adapter is None or not adapter.new_rows_in:
        return checkpoint
    tensors = dict(checkpoint.tensors)
    for name in adapter.new_rows_in:
        tensors[name] = tensors[name].copy()
        tensors[name][slice(*adapter.new_ids)] += tensors.pop(f"{name}.new_rows")
    rest = adapter.model_copy(update={"new_rows_in": (), "new_ids": (0, 0)}) if adapter.rank else None
    return replace(checkpoint, config=checkpoint.config.changed(adapter=rest), tensors=tensors)


def merged(checkpoint: Checkpoint) -> Checkpoint:
    """The same function with no adapter. It empties `checkpoint`, so that a large model is never held twice."""
    if checkpoint.config.adapter is None:
        return checkpoint
    original, checkpoint = checkpoint.tensors, with_new_rows_merged(checkpoint)
    adapter, tensors = checkpoint.config.adapter, dict(checkpoint.tensors)
    original.clear()
    checkpoint.tensors.clear()
    for name in adapter.kernels if adapter else ():
        change = tensors.pop(f"{name}.lora_a") @ tensors.pop(f"{name}.lora_b")
        tensors[name] = tensors[name] + np.float32(adapter.scale if adapter else 1) * change
    return replace(checkpoint, config=checkpoint.config.changed(adapter=None), tensors=tensors, transformers_name=None)


def _goes_on(adapter: Adapter | None, recipe: Recipe, checkpoint: Checkpoint) -> bool:
    """Whether the recipe asks for nothing but the LoRA that the model has."""
    return (
        adapter is not None
        and recipe.lora_rank in (None, adapter.rank)
        and recipe.lora_alpha in (None, adapter.alpha)
        and (not recipe.lora_on or set(kernels_to_adapt(recipe, checkpoint.config)) == set(adapter.kernels))
    )


def _first_values(checkpoint: Checkpoint, seed: int) -> dict[str, np.ndarray]:
    """PEFT's: A is uniform by its fan-in, and the rest is zero, so the model starts as it was."""
    random, tensors = np.random.default_rng([seed, 1]), dict(checkpoint.tensors)
    for name, (shape, role, _) in parameters_of(checkpoint.config).items():
        if name not in tensors and role in ADAPTER_ROLES:
            bound = shape[0] ** -0.5 if role == "lora_a" else 0.0
            tensors[name] = random.uniform(-bound, bound, shape).astype(np.float32)
    return tensors


def ready_to_train(checkpoint: Checkpoint, recipe: Recipe) -> Checkpoint:
    """With the adapter that the recipe trains, if any: the model's own LoRA, a new one, or only new tokens' rows."""
    checkpoint = with_new_rows_merged(checkpoint)
    adapter = checkpoint.config.adapter
    if _goes_on(adapter, recipe, checkpoint):
        say("The model's LoRA adapter is trained further. To merge it and train all weights, give --lora-rank 0.")
    else:
        rank = recipe.lora_rank if recipe.lora_rank is not None or adapter is None else adapter.rank
        if adapter:
            say("The model's LoRA adapter is merged into its weights first.")
        checkpoint, adapter = merged(checkpoint), None
        if rank:
            kernels, alpha = kernels_to_adapt(recipe, checkpoint.config), recipe.lora_alpha or 2 * rank
            adapter = Adapter(rank=rank, alpha=alpha, kernels=kernels, base=checkpoint.transformers_name)
        else:
            recipe.refuse_idle_lora_settings()
    matrices = {"embedding", "output"} & set(parameters_of(checkpoint.config))
    frozen = matrices if adapter else matrices & frozen_by_flags(recipe, checkpoint.config)
    if checkpoint.new_ids and frozen:
        rows = {"new_ids": (min(checkpoint.new_ids), max(checkpoint.new_ids) + 1), "new_rows_in": tuple(sorted(frozen))}
        adapter = (adapter or Adapter()).model_copy(update=rows | {"base": None})
    if adapter is None:
        return checkpoint
    checkpoint = replace(checkpoint, config=checkpoint.config.changed(adapter=adapter))
    return replace(checkpoint, tensors=_first_values(checkpoint, recipe.seed))
