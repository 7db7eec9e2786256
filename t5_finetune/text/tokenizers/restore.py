"""Gives decoded text back what tokenizing took from it: capitals, spacing, width and unknown characters.

Texts are cut into units, which are compared in their plain form, the one that survives tokenizing. A unit of the
output takes the spelling of the place in the source that agrees with it over the longest stretch, if that stretch is
long enough; otherwise the spelling that the training targets usually gave it; otherwise it stays as it is.
"""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from typing import Literal, NamedTuple

from pydantic import BaseModel

from t5_finetune.text.scripts import WIDE

UNKNOWN = "\ufffc"  # stands for an unknown token in decoded text, until it is restored or dropped

RoundTrip = Callable[[str], str]  # what a character comes back from the tokenizer as
Difference = Literal["case", "chinese mark", "latin mark", "full width", "symbol"]

_UNIT = re.compile(rf"(\s*)(<[A-Za-z0-9_/]+>|\[unused\d+\]|\.\.\.|°[CFcf]|[A-Za-z]+|[0-9]+|{UNKNOWN}+|\S)")
_FULL_WIDTH = re.compile("[０-９Ａ-Ｚａ-ｚ]")
_CHINESE_MARKS = dict(zip(",!?:;()", "，！？：；（）", strict=True))
_SOURCE_CHARACTERS = 20_000  # more than any model reads
_MOST_SPELLINGS = 5000
_USUAL_SHARE = 0.75
_SIGHTS_OF_A_NAME = 10
_EVIDENCE_CHOICES = (None, 12, 8, 6, 4, 3, 2)
_COST_OF_SPOILING = 3  # as many mended spellings as it takes to make up for a spoiled one
_PAIRS_FOR_EVIDENCE = 1000


class Habits(BaseModel, frozen=True, extra="forbid", defer_build=True):
    """How a model's targets are spelled."""

    spellings: dict[str, str] = {}  # by context and plain form, such as "chinese ," for "，"
    evidence: dict[Difference, int] = {}  # the characters that must agree before the source's spelling is taken


UNTRAINED = Habits.model_construct(spellings={}, evidence={"case": 2, "chinese mark": 4, "symbol": 3})


class _Unit(NamedTuple):
    """A Latin word, a number, a run of unknown characters, or any other single character."""

    plain: str
    spelling: str
    space: str  # before it


class _Suggestion(NamedTuple):
    evidence: int
    spelling: str


def _units(text: str, round_trip: RoundTrip = str) -> list[_Unit]:
    forms = [character if character.isspace() else round_trip(character) for character in text]
    place_in_text = {offset: place for place, offset in enumerate(accumulate(map(len, forms), initial=0))}
    units = []
    for match in _UNIT.finditer("".join(forms).rstrip()):
        space, plain = match.groups()
        start, end = match.span(2)
        # A unit may be only part of a character, as "(" is of "⑴".
        is_whole = start in place_in_text and end in place_in_text
        spelling = text[place_in_text[start] : place_in_text[end]] if is_whole else plain
        units.append(_Unit(UNKNOWN if plain[0] == UNKNOWN else plain, spelling, space))
    return units


def _contexts(units: list[_Unit]) -> list[str]:
    """Each unit's surroundings, as far as they decide its spelling: the colon of 10:30 is not a Chinese colon."""
    plains = ["", *(unit.plain for unit in units), ""]
    language = "chinese" if WIDE.search("".join(plains)) else "latin"
    contexts = []
    for before, plain, after in zip(plains, plains[1:], plains[2:], strict=False):
        if plain.isalnum() or language == "latin":
            contexts.append(language)
        elif before.isdigit() and after.isdigit():
            contexts.append("number")
        else:
            contexts.append("chinese" if WIDE.search(before + after) else "mixed")
    return contexts


def _difference(plain: str, spelling: str, context: str) -> Difference:
    if len(plain) == 1 and not plain.isalnum():
        return "chinese mark" if context == "chinese" else "latin mark"
    if spelling.lower() == plain.lower():
        return "case"
    return "full width" if _FULL_WIDTH.search(spelling) else "symbol"


def _matches(output: list[_Unit], source: list[_Unit]) -> list[dict[int, int]]:
    """For each unit of the output: its places in the source, each with the characters of the common stretch there."""
    places = defaultdict(list)
    for place, unit in enumerate(source):
        places[unit.plain].append(place)
    matches: list[dict[int, int]] = []
    for unit in output:
        before = matches[-1] if matches else {}
        matches.append({place: before.get(place - 1, 0) + len(unit.plain) for place in places.get(unit.plain, ())})
    for index in reversed(range(len(matches) - 1)):
        after = matches[index + 1]
        matches[index] = {place: after.get(place + 1, length) for place, length in matches[index].items()}
    return matches


def _best(suggestions: list[_Suggestion]) -> _Suggestion:
    """That of the longest stretch; among equals, the commonest."""
    counts = Counter(suggestion.spelling for suggestion in suggestions)
    return max(suggestions, key=lambda suggestion: (suggestion.evidence, counts[suggestion.spelling]))


def _suggestion(match: dict[int, int], source: list[_Unit]) -> _Suggestion:
    return _best([_Suggestion(length, source[place].spelling) for place, length in match.items()])


def _spell_unknown(match: dict[int, int], source: list[_Unit], written: str) -> str:
    """An unknown character is taken from the source only with a neighbour to vouch for it, or to close a quote."""
    if match and (found := _suggestion(match, source)).evidence > 1:
        return found.spelling
    for opening, closing in ("“”", "‘’"):
        if written.count(opening) > written.count(closing):
            return closing
    return ""


def _spell(plain: str, context: str, match: dict[int, int], source: list[_Unit], habits: Habits) -> str:
    if match:
        found = _suggestion(match, source)
        needed = habits.evidence.get(_difference(plain, found.spelling, context))
        if needed and found.evidence >= needed:
            return found.spelling
    return habits.spellings.get(f"{context} {plain}", plain)


def restore(text: str, source_text: str, round_trip: RoundTrip, habits: Habits, keeps_spacing: bool) -> str | None:
    """None if there is nothing to restore."""
    output, source = _units(text), _units(source_text[:_SOURCE_CHARACTERS], round_trip)
    matches = _matches(output, source)
    written, changed = "", False
    for index, (unit, context, match) in enumerate(zip(output, _contexts(output), matches, strict=True)):
        if unit.plain == UNKNOWN:
            spelling = _spell_unknown(match, source, written)
        else:
            spelling = _spell(unit.plain, context, match, source, habits)
        changed |= spelling not in (unit.spelling, "")
        space = unit.space
        # A Chinese source's stray spaces are no model for its title: only those within Latin text are copied.
        if index and space in ("", " ") and not (keeps_spacing or WIDE.search(written[-1:] + spelling[:1])):
            places = [place for place in match if place - 1 in matches[index - 1]]
            if places:
                space = _best([_Suggestion(match[place], source[place].space) for place in places]).spelling
                space = " " if space else ""
        if space != " " or not written.endswith(" "):
            written += space
        written += spelling
    if not keeps_spacing:
        return unicodedata.normalize("NFC", written.strip(" "))  # such tokenizers take Hangul syllables apart
    return _pair_brackets(written.strip(" ")) if changed else None


def _pair_brackets(text: str) -> str:
    """The halves of a pair may have been given different widths. The opening one decides."""
    text = re.sub(r"（([^()（）]*)\)", r"（\1）", text)
    return re.sub(r"\(([^()（）]*)）", r"(\1)", text)


def _is_usual(plain: str, spelling: str, count: int, total: int) -> bool:
    """One sight settles an acronym. A capitalized word is often written small as well, so it takes many."""
    if spelling == plain.capitalize():
        return count == total >= _SIGHTS_OF_A_NAME
    return count >= _USUAL_SHARE * total and (count > 1 or spelling.lower() == plain or not plain.isalnum())


def _usual_spellings(targets: Sequence[list[_Unit]]) -> dict[str, str]:
    seen: dict[str, Counter[str]] = defaultdict(Counter)
    for units in targets:
        for unit, context in zip(units, _contexts(units), strict=True):
            if unit.plain != UNKNOWN and not (unit.plain.isalnum() and len(unit.plain) == 1):
                seen[f"{context} {unit.plain}"][unit.spelling] += 1
    spellings: dict[str, str] = {}
    for key, counts in sorted(seen.items(), key=lambda item: -item[1].total()):
        spelling, count = counts.most_common(1)[0]
        plain = key.partition(" ")[2]
        if spelling != plain and _is_usual(plain, spelling, count, counts.total()) and len(spellings) < _MOST_SPELLINGS:
            spellings[key] = spelling
    # A mark that the targets happen to lack gets the width of the others.
    marks = Counter[str]()
    for narrow in _CHINESE_MARKS:
        marks += seen.get(f"chinese {narrow}", Counter())
    if marks and sum(marks[wide] for wide in _CHINESE_MARKS.values()) >= _USUAL_SHARE * marks.total():
        for narrow, wide in _CHINESE_MARKS.items():
            if f"chinese {narrow}" not in seen:
                spellings[f"chinese {narrow}"] = wide
    return spellings


def _outcomes(
    source: list[_Unit], target: list[_Unit], spellings: dict[str, str]
) -> Iterator[tuple[Difference, int, int]]:
    """Wherever the source suggests another spelling: the difference, the evidence, and what taking it would gain."""
    for unit, context, match in zip(target, _contexts(target), _matches(target, source), strict=True):
        if match and unit.plain != UNKNOWN:
            found, usual = _suggestion(match, source), spellings.get(f"{context} {unit.plain}", unit.plain)
            if found.spelling != usual and unit.spelling in (found.spelling, usual):
                gain = 1 if unit.spelling == found.spelling else -_COST_OF_SPOILING
                yield _difference(unit.plain, found.spelling, context), found.evidence, gain


def learn_habits(pairs: Sequence[tuple[str, str]], round_trip: RoundTrip) -> Habits:
    characters = set().union(*(target for _, target in pairs))
    if all(character.isspace() or round_trip(character) in (character, UNKNOWN) for character in characters):
        return Habits()  # tokenizing leaves these targets' spelling as it is
    targets = [_units(target, round_trip) for _, target in pairs]
    # The source is judged on pairs that taught no spelling, as new pairs will be.
    step = max(2, len(pairs) // _PAIRS_FOR_EVIDENCE)
    spellings = _usual_spellings([units for number, units in enumerate(targets) if number % step])
    gains: dict[Difference, Counter[int]] = defaultdict(Counter)
    for (source, _), target in zip(pairs[::step], targets[::step], strict=True):
        for difference, length, gain in _outcomes(_units(source[:_SOURCE_CHARACTERS], round_trip), target, spellings):
            gains[difference][length] += gain
    evidence = {}
    for difference in sorted(gains.keys() | UNTRAINED.evidence.keys()):
        totals = {
            needed: sum(gain for length, gain in gains[difference].items() if needed and length >= needed)
            for needed in (UNTRAINED.evidence.get(difference), *_EVIDENCE_CHOICES)
        }
        if best := max(totals, key=totals.__getitem__):
            evidence[difference] = best
    return Habits(spellings=_usual_spellings(targets), evidence=evidence)
