"""T5-PEGASUS's way from text to ids and back: lower case, jieba words, then WordPiece for the unlisted words.

Exports hold a copy of this file, so it imports nothing of t5-finetune.
"""

import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import lru_cache
from itertools import chain, repeat

import regex
import rjieba
from tokenizers.models import WordPiece

# BERT's ranges, which leave out the newest ideographs.
IDEOGRAPHS = "\u4e00-\u9fff\u3400-\u4dbf\U00020000-\U0002a6df\U0002a700-\U0002ceaf\uf900-\ufaff\U0002f800-\U0002fa1f"
_ALONE = rf"{IDEOGRAPHS}\p{{P}}!-/:-@\[-`{{-~"
_PARTS = regex.compile(rf"[{_ALONE}]|[^\s{_ALONE}]+")
_DROPPED = regex.compile(r"[\p{Cc}\p{Cf}\ufffd]")
_MARKS = regex.compile(r"\p{Mn}")
_UNUSUAL = re.compile("[^\0-\x7f\u4e00-\u9fd5\uff01-\uff5e\u3000-\u3011\u2010-\u2027]")
_SPECIAL = re.compile(r"\[(PAD|UNK|CLS|SEP|MASK|unused\d+)\]")
_ALL_IDEOGRAPHS = re.compile(f"[{IDEOGRAPHS}]+")
_CACHED_WORDS = 200_000


def read_tokens(data: bytes) -> list[str]:
    """Of a vocab.txt, as bert4keras reads it."""
    rows = data.decode("utf-8-sig").replace("\r\n", "\n").rstrip("\n").split("\n")
    return [(row.split() or [""])[0] for row in rows]


def _normalize(text: str) -> str:
    text = text.lower()
    return _MARKS.sub("", unicodedata.normalize("NFD", text)) if _UNUSUAL.search(text) else text


@lru_cache
def _word_boundary(letters: str) -> regex.Pattern[str]:
    """Matches where a NUL stands between two words, or between a comma or stop and the next word."""
    return regex.compile(rf"[{letters}0-9]\0[{letters}0-9]|[{letters}][,;:.!?]\0[{letters}]")


def join_tokens(tokens: Iterable[str], letters: str = "A-Za-z") -> str:
    """WordPiece does not record spaces, so they go where text in an alphabet of these `letters` usually has them."""
    text = ""
    for token in tokens:
        if token.startswith("##") and len(token) > 2:
            text += token[2:]
        elif _word_boundary(letters).search(f"{text[-2:]}\0{token[:1]}"):
            text += " " + token
        else:
            text += token
    return text


def _any_of(tokens: Collection[str]) -> re.Pattern[str]:
    """Finds the longest. There may be thousands of single characters, which one class finds much faster."""
    choices = [re.escape(token) for token in sorted(tokens, key=len, reverse=True) if len(token) > 1]
    if characters := "".join(token for token in tokens if len(token) == 1):
        choices.append(f"[{re.escape(characters)}]")
    return re.compile(f"({'|'.join(choices)})")


class _WordIds(dict[str, tuple[int, ...]]):
    """Each word's ids, kept as it is first met. A text's words are then looked up with no loop in Python."""

    def __init__(self, vocab: Mapping[str, int], spell: Callable[[str], tuple[int, ...]]) -> None:
        self._vocab, self._spell = vocab, spell

    def __missing__(self, word: str) -> tuple[int, ...]:
        if len(self) >= _CACHED_WORDS:
            self.clear()
        ids = self[word] = (self._vocab[word],) if word in self._vocab else self._spell(word)
        return ids


class PegasusWords:
    def __init__(self, tokens: list[str], added: Mapping[str, int]) -> None:
        """`added` are tokens that are found whole, before any other step. Those that `tokens` lacks follow them."""
        self.vocab = {token: number for number, token in enumerate(tokens)}
        self.tokens = tokens + sorted((token for token in added if added[token] >= len(tokens)), key=added.__getitem__)
        self.special_ids = {number for number, token in enumerate(tokens) if _SPECIAL.fullmatch(token)}
        self._hidden_ids = self.special_ids - set(added.values())
        self.added, self._unknown_id = added, self.vocab["[UNK]"]
        self._added_pattern = _any_of(added)
        self._word_piece = WordPiece(self.vocab, unk_token="[UNK]", max_input_chars_per_word=200)
        self._ids_of_word = _WordIds(self.vocab, self._spelling)

    def _spelling(self, word: str) -> tuple[int, ...]:
        if _ALL_IDEOGRAPHS.fullmatch(word):
            return tuple(map(self.vocab.get, word, repeat(self._unknown_id)))
        parts = [word] if word.isascii() and word.isalnum() else _PARTS.findall(_DROPPED.sub("", word))
        return tuple([piece.id for part in parts for piece in self._word_piece.tokenize(part)])

    def _word_ids(self, text: str) -> list[int]:
        return list(chain.from_iterable(map(self._ids_of_word.__getitem__, rjieba.cut(_normalize(text), False))))

    def ids(self, text: str) -> list[int]:
        if not self.added:
            return self._word_ids(text)
        ids: list[int] = []
        for part in self._added_pattern.split(text):
            ids += [self.added[part]] if part in self.added else self._word_ids(part)
        return ids

    def text(self, ids: Iterable[int], unknown: str = "") -> str:
        """jieba cuts other alphabets than Latin into single letters, so their words get no spaces."""
        return join_tokens(
            unknown if number == self._unknown_id else self.tokens[number]
            for number in ids
            if number == self._unknown_id or (number < len(self.tokens) and number not in self._hidden_ids)
        )
