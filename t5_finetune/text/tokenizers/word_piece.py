"""T5-PEGASUS's tokenizer: lower case, jieba words, then WordPiece for the words that the vocabulary lacks."""

import re
import unicodedata
from collections.abc import Sequence
from functools import cached_property, lru_cache
from itertools import repeat

import numpy as np
import regex
import rjieba
from tokenizers.models import WordPiece as Splitter

from t5_finetune.errors import UserError
from t5_finetune.text.tokenizers.base import UNKNOWN, Tokenizer
from t5_finetune.text.tokenizers.word_table import WordTable

# BERT's ranges, which leave out the newest ideographs.
_IDEOGRAPHS = "\u4e00-\u9fff\u3400-\u4dbf\U00020000-\U0002a6df\U0002a700-\U0002ceaf\uf900-\ufaff\U0002f800-\U0002fa1f"
_ALONE = rf"{_IDEOGRAPHS}\p{{P}}!-/:-@\[-`{{-~"
_PARTS = regex.compile(rf"[{_ALONE}]|[^\s{_ALONE}]+")
_DROPPED = regex.compile(r"[\p{Cc}\p{Cf}\ufffd]")
_MARKS = regex.compile(r"\p{Mn}")
_UNUSUAL = re.compile("[^\0-\x7f\u4e00-\u9fd5\uff01-\uff5e\u3000-\u3011\u2010-\u2027]")
_SPECIAL = re.compile(r"\[(PAD|UNK|CLS|SEP|MASK|unused\d+)\]")
_ALL_IDEOGRAPHS = re.compile(f"[{_IDEOGRAPHS}]+")
_CACHED_WORDS = 200_000


def normalize(text: str) -> str:
    text = text.lower()
    return _MARKS.sub("", unicodedata.normalize("NFD", text)) if _UNUSUAL.search(text) else text


def _words(text: str) -> list[str]:
    return rjieba.cut(normalize(text), False)


class WordPiece(Tokenizer):
    file_name = "vocab.txt"
    keeps_spacing = False

    def __init__(self, data: bytes) -> None:
        super().__init__(data)
        rows = data.decode("utf-8-sig").replace("\r\n", "\n").rstrip("\n").split("\n")
        self.tokens = [(row.split() or [""])[0] for row in rows]
        self.vocab = {token: number for number, token in enumerate(self.tokens)}
        if missing := [token for token in ("[PAD]", "[UNK]", "[CLS]", "[SEP]") if token not in self.vocab]:
            raise UserError(f"This is not a WordPiece vocabulary: it lacks {', '.join(missing)}.")
        if self.vocab["[PAD]"]:
            raise UserError("[PAD] must be the first token of a WordPiece vocabulary.")
        self.vocab_size = len(self.tokens)
        self.start_id, self.end_id, self.unknown_id = (self.vocab[token] for token in ("[CLS]", "[SEP]", "[UNK]"))
        self.opening = [self.start_id]
        self.special_ids = {number for number, token in enumerate(self.tokens) if _SPECIAL.fullmatch(token)}
        self.sentinel_ids = sorted(number for number in self.special_ids if "unused" in self.tokens[number])
        self.unwritten_ids = sorted(self.special_ids - {self.end_id, self.unknown_id})
        self._splitter = Splitter(self.vocab, unk_token="[UNK]", max_input_chars_per_word=200)
        self._spell = lru_cache(_CACHED_WORDS)(self._spelling)

    def _spelling(self, word: str) -> tuple[int, ...]:
        if word in self.vocab:
            return (self.vocab[word],)
        if _ALL_IDEOGRAPHS.fullmatch(word):
            return tuple(map(self.vocab.get, word, repeat(self.unknown_id)))
        parts = [word] if word.isascii() and word.isalnum() else _PARTS.findall(_DROPPED.sub("", word))
        return tuple([piece.id for part in parts for piece in self._splitter.tokenize(part)])

    def ids(self, text: str) -> list[int]:
        ids: list[int] = []
        listed = self.vocab.get
        for word in _words(text):
            if (own := listed(word)) is None:
                ids += self._spell(word)
            else:
                ids.append(own)
        return ids

    @cached_property
    def _table(self) -> WordTable:
        ideographs = "".join(_ALL_IDEOGRAPHS.findall("".join(map(chr, range(2**16)))))
        alone = dict(zip(ideographs, map(self.vocab.get, ideographs, repeat(self.unknown_id)), strict=True))
        return WordTable(self.vocab, alone, self._spell)

    def ids_of_all(self, texts: Sequence[str]) -> list[np.ndarray]:
        return self._table.ids(_words(text.replace("\0", " ")) for text in texts)

    def text(self, ids: Sequence[int]) -> str:
        """Spaces are not recorded, so they go where Latin-script text usually has them."""
        text = ""
        for number in ids:
            if number == self.unknown_id:
                text += UNKNOWN
            elif number < self.vocab_size and number not in self.special_ids:
                token = self.tokens[number]
                if token.startswith("##") and len(token) > 2:
                    text += token[2:]
                else:
                    text += " " * _space_between(text[-2:], token) + token
        return text

    def fold(self, character: str) -> str:
        ids = self.ids(character)
        return UNKNOWN if self.unknown_id in ids else self.text(ids).replace(" ", "")


def _space_between(before: str, token: str) -> bool:
    """Between Latin words, and after their commas and stops. jieba cuts other alphabets into single letters."""
    if not (token[:1].isascii() and token[:1].isalnum()):
        return False
    return bool(re.search(r"[a-z0-9]$", before) or (token[0].isalpha() and re.search(r"[a-z][,;:.!?]$", before)))
