"""How a stored model is read."""

from typing import Literal

from t5_finetune.settings.base import Settings, option


class Loading(Settings):
    """Loading a model"""

    tokenizer: str | None = option(None, "a folder, a Hub name or a tokenizer's file (default: the model's)")
    function: Literal["google", "bert4keras"] | None = option(
        None, "which library's T5 the weights were trained as (default: found from the checkpoint)"
    )
    cross_position_bias: bool | None = option(
        None, "add the decoder's position bias in cross-attention, as bert4keras does (default: the checkpoint's)"
    )
    scale_output: bool | None = option(
        None, "divide the decoder's output by the square root of its width (default: the checkpoint's)"
    )
