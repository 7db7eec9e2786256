"""The tokens that a run adds to a model's vocabulary."""

from t5_finetune.settings.base import Settings, option


class NewTokens(Settings):
    """New tokens"""

    add_token: list[str] = option([], "a text to make one token of, such as '<sep>'")
    add_characters: bool = option(True, "add the characters that the targets need and the vocabulary lacks")
