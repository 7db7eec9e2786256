"""The part of an unfinished output that more tokens will not change, and so can be sent."""

from collections.abc import Sequence

from rapidfuzz.distance import Prefix

from t5_finetune.text.scripts import WIDE
from t5_finetune.text.tokenizers.base import Tokenizer


def _without_spaces(text: str) -> str:
    return "".join(text.split())


def _without_last_word(text: str) -> str:
    """In Chinese, without the last character."""
    end = len(text.rstrip()) - 1
    while end > 0 and not (text[end - 1].isspace() or WIDE.match(text[end - 1])):
        end -= 1
    return text[: max(end, 0)]


class Settling:
    """Restoration spells a stretch of the output by its longest match in the source, so it waits for that to end."""

    def __init__(self, tokenizer: Tokenizer, source: str | None) -> None:
        """`source` is None if nothing is to be restored."""
        self._tokenizer, self._source = tokenizer, source
        self._source_is_wide = bool(source and WIDE.search(source))
        restores = self._source_is_wide or not tokenizer.keeps_spacing or tokenizer.options.habits is not None
        self._matchable = "".join(map(tokenizer.round_trip, _without_spaces(source))) if source and restores else ""

    def settled(self, ids: Sequence[int]) -> str:
        tokenizer = self._tokenizer
        text = tokenizer.text(ids)
        if self._source_is_wide and not WIDE.search(text):
            return ""  # a first Chinese character would change how all before it is spelled
        words = _without_spaces(_without_last_word(text))
        closed = len(words)
        while closed and words[closed - 1 :] in self._matchable:
            closed -= 1
        tokens = len(ids)
        # A mark's width depends on what follows it, so one more character waits.
        while tokens and len(_without_spaces(tokenizer.text(ids[:tokens]))) >= closed:
            tokens -= 1
        earlier, latest = (tokenizer.decode(part, self._source) for part in (ids[:tokens], ids))
        return latest[: Prefix.similarity(earlier, latest)].rstrip()


def before_stop(text: str, stops: Sequence[str]) -> str:
    return text[: min((text.index(stop) for stop in stops if stop in text), default=len(text))]


def before_possible_stop(text: str, stops: Sequence[str]) -> str:
    """Also without an end that more text could make into one of `stops`."""
    begun = (at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in stops))
    return min(before_stop(text, stops), text[: next(begun, len(text))], key=len)
