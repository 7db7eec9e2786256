"""Makes a model on its devices. Importing this does not import Keras, so the backend is still open."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from t5_finetune.engines import start_engine
from t5_finetune.engines.base import Engine
from t5_finetune.settings.keywords import naming_keywords
from t5_finetune.settings.training import Building, Predicting
from t5_finetune.text.tokenizers.base import Tokenizer
from t5_finetune.weights.checkpoint import Checkpoint, Tensors
from t5_finetune.weights.load import load_checkpoint

if TYPE_CHECKING:
    from t5_finetune.training.keras_model import T5Model


def place(
    checkpoint: Checkpoint,
    engine: Engine,
    settings: Building | Predicting,
    optimizer_state: Tensors | None = None,
    is_used: np.ndarray | None = None,
) -> "T5Model":
    """The checkpoint on the engine's devices; compiled for training if the settings hold a recipe."""
    from t5_finetune.training.keras_model import T5Model

    return T5Model.on_devices(checkpoint, engine, settings, optimizer_state, is_used)


def _open(
    kind: type[Building | Predicting], model: str | Path, tokenizer: Tokenizer | str | Path | None, values: dict
) -> "T5Model":
    loaded = tokenizer if isinstance(tokenizer, Tokenizer) else None
    settings = kind.parse(values | ({"tokenizer": str(tokenizer)} if tokenizer and not loaded else {}))
    engine = start_engine(settings, kind is Building)
    checkpoint = load_checkpoint(model, settings, getattr(settings, "seed", 0), loaded, keep_adapter=kind is Building)
    return place(checkpoint, engine, settings)


@naming_keywords()
def build_model(model: str | Path, tokenizer: Tokenizer | str | Path | None = None, **settings: Any) -> "T5Model":
    """A model that is built and compiled inside the strategy's scope, ready for `fit`.

    `model` is a Hub name, a folder, or a size. `settings` are the flags for loading, devices, memory and the
    recipe, such as gpus="all", backend="jax" or learning_rate=2e-4.
    """
    return _open(Building, model, tokenizer, settings)


@naming_keywords()
def load_model(model: str | Path, tokenizer: Tokenizer | str | Path | None = None, **settings: Any) -> "T5Model":
    """A model for `generate` and `logits`. `settings` are the flags for loading and devices."""
    return _open(Predicting, model, tokenizer, settings)
