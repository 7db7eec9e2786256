"""Typed, validated settings. Each field is a flag, a config key and a Python keyword."""

from t5_finetune.settings.decoding import Decoding
from t5_finetune.settings.loading import Loading
from t5_finetune.settings.training import Building, Predicting, Recipe

__all__ = ["Building", "Decoding", "Loading", "Predicting", "Recipe"]
