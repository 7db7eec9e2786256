"""Writing systems: which run without spaces, and where their sentences end."""

import regex

UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}"
_UNSPACED = regex.compile(f"[{UNSPACED}]+")
_SPACED_WORD = regex.compile(rf"[\p{{L}}--[{UNSPACED}]]+", regex.V1)
WIDE = regex.compile(rf"[{UNSPACED}\u3000-\u303f\uff00-\uffef]")
_WORD = regex.compile(rf"[{UNSPACED}]{{1,2}}|[\p{{L}}--[{UNSPACED}]]+", regex.V1)


def _sentence_end(abbreviations: str, not_before: str) -> regex.Pattern:
    """A full stop ends a sentence only before a space, and after no initial or title."""
    return regex.compile(
        r"""(?<=[\p{Sentence_Terminal}--[.!?．]][”’」』）"')]*)(?![\p{Sentence_Terminal}”’」』）"')])\s*"""
        rf"""|(?<=[.!?][”’"')\]]*)(?<!\b(?:{abbreviations}|vs|al|e\.g|i\.e)\.)\s+(?![\s{not_before}])"""
        r"""|\n\s*\n""",
        regex.V1,
    )


_SENTENCE_END = _sentence_end(r"\p{Lu}|Mr|Mrs|Ms|Dr|Prof|St|Fig|No", not_before=r"\p{Ll}")
_LOWER_CASE_SENTENCE_END = _sentence_end(r"(?<!['’])\p{Ll}|mr|mrs|ms|dr|prof|st|fig", not_before="")


def has_unspaced(text: str) -> bool:
    return _UNSPACED.search(text) is not None


def is_unspaced(text: str) -> bool:
    """Whether the text is mainly Chinese, or in another script that has no spaces between words."""
    return sum(map(len, _UNSPACED.findall(text))) > len(_SPACED_WORD.findall(text))


def word_count(text: str) -> int:
    """Roughly: where a script has no spaces, two characters count as a word."""
    return len(_WORD.findall(text))


def sentences(text: str) -> list[str]:
    """In a text that has capitals, a sentence does not begin with a lower-case letter."""
    end = _LOWER_CASE_SENTENCE_END if text.islower() else _SENTENCE_END
    return [sentence for part in end.split(text) if (sentence := part.strip())]


def join_sentences(parts: list[str]) -> str:
    if len(parts) == 1:
        return parts[0]
    return ("" if is_unspaced(" ".join(parts[:3])) else " ").join(parts)
