"""One search, from the time that it is asked for until it has ended."""

from dataclasses import dataclass, field

import numpy as np
import xxhash

from t5_finetune.decoding.search import Rules
from t5_finetune.settings.data import Input
from t5_finetune.settings.decoding import Decoding
from t5_finetune.text.tokenizers.base import Tokenizer


@dataclass(eq=False)
class Request:
    """It takes one row of a batch: a text with all its beams, or one sample of a text."""

    source: np.ndarray
    rules: Rules
    cancelled: bool = False  # may be set from another thread
    # The rest is the scheduler's to write.
    encoded: np.ndarray | None = None  # [source, hidden]
    position: int = 0  # the tokens that it has generated
    outputs: list[list[int]] = field(default_factory=list)  # up to the end token, best first; of beams only at the end
    untuned: bool = False
    ended: bool = False

    @property
    def max_length(self) -> int:
        return int(self.rules.max_length)


def source_of(text: str, tokenizer: Tokenizer, settings: Input) -> tuple[list[int], bool]:
    """The encoder's ids, and whether the text had to be cut."""
    whole = tokenizer.ids(settings.prefix + text)
    source = tokenizer.wrap(whole, settings.max_source_length)
    return source, len(source) < len(tokenizer.wrap(whole))


def requests_for(source: list[int], tokenizer: Tokenizer, decoding: Decoding, seed: int, number: int) -> list[Request]:
    """A sample depends on the seed and on the text's `number` in the input, not on its batch."""
    ids, decoding = np.array(source, np.int32), decoding.for_sources(len(source))
    sentinels = tokenizer.uses_sentinels(source)
    samples = range(decoding.outputs if decoding.sample else 1)
    seeds = [xxhash.xxh32_intdigest(b"%d %d" % (number, sample), seed) for sample in samples]
    return [Request(ids, Rules.of(decoding, own_seed, sentinels)) for own_seed in seeds]


def outputs_of(requests: list[Request], decoding: Decoding) -> list[list[int]]:
    """Of the requests for one text."""
    return [ids for request in requests for ids in request.outputs][: decoding.outputs]


def text_of(ids: list[int], text: str, tokenizer: Tokenizer, decoding: Decoding) -> str:
    """The output for `text`. An empty text has an empty one."""
    return tokenizer.decode(ids, text if decoding.restore else None) if text.strip() else ""
