"""How outputs are searched for."""

import math
from collections.abc import Mapping
from typing import Any

from t5_finetune.errors import UserError
from t5_finetune.settings.base import Settings, flag, option

_LENGTH_STEP = 64


class Decoding(Settings):
    """Decoding"""

    beams: int = option(1, "the beam width; 1 is greedy", ge=1, le=256)
    max_length: int = option(
        64, "the most tokens to generate, the end token included; 0 goes by the sources", ge=0, le=32768
    )
    min_length: int = option(0, "tokens to generate before the end token is allowed", ge=0)
    length_penalty: float = option(1.0, "a beam's log-probability is divided by its length to this power")
    no_repeat_ngram: int = option(0, "never repeat a run of this many tokens; 0 for no limit", ge=0)
    repetition_penalty: float = option(1.0, "over 1 makes a token less likely once the output has it", gt=0)
    sample: bool = option(False, "draw tokens at random instead of searching")
    temperature: float = option(1.0, "divides the logits when sampling", gt=0)
    top_k: int = option(50, "sample among this many likeliest tokens; 0 for all", ge=0)
    top_p: float = option(1.0, "sample among the likeliest tokens that hold this much probability", gt=0, le=1)
    outputs: int = option(1, "outputs for each input: the best beams, or samples", ge=1, le=256)
    restore: bool = option(True, "take capitals, spacing, width and unknown characters from the source")

    def changed(self, changes: Mapping[str, Any]) -> "Decoding":
        """These settings with `changes`. Combinations are checked here, where flags meet a model's saved values."""
        new = Decoding.parse(self.model_dump() | dict(changes))
        if new.sample and new.beams > 1:
            raise UserError(f"--sample needs --beams 1, and the beam width is {new.beams}")
        if not new.sample and new.outputs > new.beams:
            raise UserError(f"--outputs {new.outputs} needs --sample, or at least as many --beams")
        if not new.sample and (idle := sorted({"temperature", "top_k", "top_p"} & set(changes))):
            raise UserError(f"{flag(idle[0])} has no effect without --sample")
        if 0 < new.max_length < new.min_length:
            raise UserError(f"--min-length {new.min_length} is over --max-length {new.max_length}")
        return new

    def for_sources(self, longest: int) -> "Decoding":
        """These settings with a limit: if they have none, one that leaves room to translate `longest` tokens."""
        if self.max_length:
            return self
        room = max(self.min_length, min(2 * longest, longest + 128), 1)
        return self.model_copy(update={"max_length": _LENGTH_STEP * math.ceil(room / _LENGTH_STEP)})


# Nothing is known of how long the outputs of another library's model are.
FOREIGN_DECODING = Decoding.model_construct(max_length=0)
