"""Writing systems: which run without spaces, and where their sentences end."""

import regex

UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}"
_UNSPACED = regex.compile(f"[{UNSPACED}]+")
_SPACED_WORD = regex.compile(rf"[\p{{L}}--[{UNSPACED}]]+", regex.V1)
WIDE = regex.compile(rf"[{UNSPACED}\u3000-\u303f\uff00-\uffef]")
# A full stop ends a sentence only before a space, after no initial or title, and before no lower-case letter.
_SENTENCE_END = regex.compile(
    r"""(?<=[\p{Sentence_Terminal}--[.!?．]][”’」』）"')]*)(?![\p{Sentence_Terminal}”’」』）"')])\s*"""
    r"""|(?<=[.!?][”’"')\]]*)(?<!\b(?:\p{Lu}|Mr|Mrs|Ms|Dr|Prof|St|vs|Fig|No|al|e\.g|i\.e)\.)\s+(?![\s\p{Ll}])"""
    r"""|\n\s*\n""",
    regex.V1,
)


def is_unspaced(text: str) -> bool:
    """Whether the text is mainly Chinese, or in another script that has no spaces between words."""
    return sum(map(len, _UNSPACED.findall(text))) > len(_SPACED_WORD.findall(text))


def sentences(text: str) -> list[str]:
    return [sentence for part in _SENTENCE_END.split(text) if (sentence := part.strip())]


def join_sentences(parts: list[str]) -> str:
    if len(parts) == 1:
        return parts[0]
    return ("" if is_unspaced(" ".join(parts[:3])) else " ").join(parts)
