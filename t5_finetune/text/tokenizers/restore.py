"""Gives decoded text back what the tokenizer took from it, by finding its parts in the source.

Both texts are folded to what survives tokenizing, without spaces. Each character of the output then takes its
spelling from the place in the source that agrees with it over the longest stretch around it.
"""

import re
from collections import Counter
from functools import lru_cache
from typing import NamedTuple

from t5_finetune.text.scripts import WIDE
from t5_finetune.text.tokenizers.base import UNKNOWN, Tokenizer

_SOURCE_CHARACTERS = 20_000  # more than any model reads


class _Unit(NamedTuple):
    """A Latin word, a number, a run of unknown characters, or any other single character."""

    folded: str
    spelling: str
    space: str  # before it


@lru_cache(maxsize=2**16)
def _fold(tokenizer: Tokenizer, character: str) -> str:
    return "" if character.isspace() else tokenizer.fold(character)


def _units(text: str, tokenizer: Tokenizer | None) -> list[_Unit]:
    """Output is already folded, and comes with no tokenizer."""
    units: list[_Unit] = []
    space = ""
    for character in text:
        if character.isspace():
            space = " "
            continue
        folded = _fold(tokenizer, character) if tokenizer else character
        last = units[-1] if units and not space else None
        if last and (not folded or _continues(last.folded, folded)):
            units[-1] = _Unit(last.folded + folded * (folded != UNKNOWN), last.spelling + character, last.space)
        elif folded:
            units.append(_Unit(folded, character, space))
            space = ""
    return units


def _continues(unit: str, folded: str) -> bool:
    if folded == UNKNOWN:
        return unit == UNKNOWN
    return folded.isascii() and unit.isascii() and ((unit + folded).isalpha() or (unit + folded).isdigit())


def _matches(output: list[_Unit], source: list[_Unit]) -> list[dict[int, int]]:
    """For each unit of the output: its places in the source, with the length of the common stretch through each."""
    places: dict[str, list[int]] = {}
    for place, unit in enumerate(source):
        places.setdefault(unit.folded, []).append(place)
    runs: list[dict[int, int]] = []
    for unit in output:
        before = runs[-1] if runs else {}
        runs.append({place: before.get(place - 1, 0) + 1 for place in places.get(unit.folded, ())})
    for index in reversed(range(len(runs) - 1)):
        runs[index] = {place: runs[index + 1].get(place + 1, length) for place, length in runs[index].items()}
    return runs


def _best(candidates: list[tuple[int, str]]) -> str:
    """The spelling of the longest stretch; among equals, the commonest."""
    counts = Counter(spelling for _, spelling in candidates)
    return max(candidates, key=lambda candidate: (candidate[0], counts[candidate[1]]))[1]


def _unknown(run: dict[int, int], source: list[_Unit], written: str) -> str:
    """An unknown character is taken from the source only with a neighbour to vouch for it, or to close a quote."""
    if vouched := [(length, source[place].spelling) for place, length in run.items() if length > 1]:
        return _best(vouched)
    for opening, closing in ("“”", "‘’"):
        if written.count(opening) > written.count(closing):
            return closing
    return ""


def restore(text: str, source_text: str, tokenizer: Tokenizer) -> str:
    if tokenizer.keeps_spacing and not WIDE.search(source_text):
        return text.replace(UNKNOWN, "")  # as Transformers gives it
    output, source = _units(text, None), _units(source_text[:_SOURCE_CHARACTERS], tokenizer)
    runs = _matches(output, source)
    written = ""
    for index, (unit, run) in enumerate(zip(output, runs, strict=True)):
        spelling, space = unit.spelling, unit.space
        if unit.folded == UNKNOWN:
            spelling = _unknown(run, source, written)
        elif run:
            spelling = _best([(length, source[place].spelling) for place, length in run.items()])
        joined = [
            (length, source[place].space) for place, length in run.items() if index and place - 1 in runs[index - 1]
        ]
        # A Chinese source's stray spaces are no model for its title: only those within Latin text are kept.
        if joined and not (tokenizer.keeps_spacing or WIDE.match(written[-1:]) or WIDE.match(spelling)):
            space = _best(joined)
        written += space * (not written.endswith(" ")) + spelling
    return _pair_brackets(written.strip())


def _pair_brackets(text: str) -> str:
    """Two places in the source may give the halves of a pair different widths."""
    return re.sub(r"\(([^()（）]*)）", r"(\1)", re.sub(r"（([^()（）]*)\)", r"（\1）", text))
