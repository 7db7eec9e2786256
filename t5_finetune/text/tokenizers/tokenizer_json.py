"""A tokenizer.json, run by the tokenizers library: Unigram, BPE, bytes or BERT's WordPiece."""

import json
import re
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import count

import numpy as np
import tokenizers

from t5_finetune.text.tokenizers import pipelines
from t5_finetune.text.tokenizers.base import Options, Tokenizer, check_text
from t5_finetune.text.tokenizers.pegasus_words import join_tokens
from t5_finetune.text.tokenizers.pipelines import WORD_START, Pipeline
from t5_finetune.text.tokenizers.restore import UNKNOWN

T5_CLASS, BYTE_CLASS = "T5Tokenizer", "ByT5Tokenizer"
# T5's, mT5's and UER's; and BERT's spare slots, which serve if there is nothing else.
_SENTINEL_FORMS = (("<extra_id_{}>", 0), (WORD_START + "<extra_id_{}>", 0), ("extra{}", 0), ("[unused{}]", 1))
_SPACED_LETTERS = r"\p{Latin}\p{Cyrillic}\p{Greek}\p{Hangul}\p{Arabic}\p{Hebrew}\p{Devanagari}"
_CLEANED = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")
# A space and a combining mark after it are normalized together, so only spaces before ASCII are safe to cut at.
_WORD_BREAK = re.compile(" (?=[!-~])")
_CACHED_WORDS = 200_000
_LONGEST_CACHED = 32


def clean_up(text: str) -> str:
    """Transformers' clean_up_tokenization_spaces."""
    for spaced in _CLEANED:
        text = text.replace(spaced, spaced.strip())
    return text


def _with_exact_scores(pipeline: Pipeline) -> tokenizers.Tokenizer:
    """As T5Tokenizer builds it. The library's JSON parser is off in a score's last bit, which settles ties, such as
    "0" "00" against "00" "0", the other way."""
    empty = {"model": pipelines.bpe_model({}, []), "added_tokens": []}
    backend = tokenizers.Tokenizer.from_str(json.dumps(pipeline | empty))
    model = pipeline["model"]
    backend.model = tokenizers.models.Unigram(list(map(tuple, model["vocab"])), model["unk_id"], False)
    flags = [{name: token[name] for name in token if name != "id"} for token in pipeline["added_tokens"]]
    backend.add_tokens([tokenizers.AddedToken(**token) for token in flags])
    return backend


def _byte_characters() -> list[str]:
    """The character that stands for each byte in a byte-level vocabulary."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    stand_ins = iter(character for character in alphabet if ord(character) > 255)
    return [chr(byte) if chr(byte) in alphabet else next(stand_ins) for byte in range(256)]


BYTE_CHARACTERS = _byte_characters()


class TokenizerJson(Tokenizer):
    file_name = "tokenizer.json"

    def __init__(self, data: bytes, options: Options | None = None, pipeline: Pipeline | None = None) -> None:
        """`pipeline` is `data` parsed, if the caller has that at hand."""
        super().__init__(data, options)
        pipeline = pipeline or self.pipeline()
        is_t5 = self.options.transformers_class == T5_CLASS
        self._backend = _with_exact_scores(pipeline) if is_t5 else tokenizers.Tokenizer.from_str(data.decode())
        self._backend.encode_special_tokens = self.options.split_special_tokens
        model, added = pipeline["model"], pipeline["added_tokens"]
        self.keeps_spacing = pipelines.model_type(pipeline) != "WordPiece"
        listed = model["vocab"].values() if isinstance(model["vocab"], dict) else [len(model["vocab"]) - 1]
        self.vocab_size = 1 + max([*listed, *(token["id"] for token in added)])
        *self.opening, self.end_id = self._backend.encode("").ids
        self.pad_id = self.options.pad_id
        self.start_id = self.pad_id if self.keeps_spacing or not self.opening else self.opening[0]
        unknown_id = model.get("unk_id", self._backend.token_to_id(model.get("unk_token") or "<unk>"))
        self.unknown_id = -1 if unknown_id is None else unknown_id
        self.sentinels = self._find_sentinels()
        self._specials = {token["id"]: token["content"] for token in added if token["special"]}
        self._added = {token["id"]: token["content"] for token in added}
        # T5Tokenizer encodes each word by itself, so a cache of words gives the same ids, several times as fast.
        self._by_word = is_t5 and not any(" " in token["content"] for token in added)
        self._cached_ids = lru_cache(_CACHED_WORDS)(self._library_ids)

    @classmethod
    def of(cls, pipeline: Pipeline, options: Options) -> "TokenizerJson":
        pipeline = pipeline | {"truncation": None, "padding": None}
        if pipeline["model"].get("dropout"):
            pipeline["model"] = pipeline["model"] | {"dropout": None}
        return cls(json.dumps(pipeline, ensure_ascii=False).encode(), options, pipeline)

    def pipeline(self) -> Pipeline:
        return json.loads(self.data)

    def token(self, number: int) -> str | None:
        return self._backend.id_to_token(number)

    def _find_sentinels(self) -> dict[str, int]:
        for form, first in _SENTINEL_FORMS:
            found = {}
            for name in map(form.format, count(first)):
                if (number := self._backend.token_to_id(name)) is None:
                    break
                found[name.removeprefix(WORD_START)] = number
            if len(found) > 1:
                return found
        return {}

    def unwritten(self, model_vocab_size: int, sentinels: bool = False) -> np.ndarray:
        """A model that comes from mT5 may have its sentinels twice: as pieces, and as added tokens."""
        mask = super().unwritten(model_vocab_size, sentinels)
        for name in self.sentinels:
            if (number := self._backend.token_to_id(WORD_START + name)) is not None:
                mask[number] = not sentinels
        return mask

    def special_tokens(self) -> list[str]:
        fixed = {self.pad_id, self.end_id, self.unknown_id, *self.opening}
        return [*self.sentinels, *(token for number, token in self._specials.items() if number not in fixed)]

    def _library_ids(self, text: str) -> list[int]:
        return self._backend.encode(text, add_special_tokens=False).ids

    def ids(self, text: str) -> list[int]:
        check_text(text)
        if not self._by_word:
            return self._library_ids(text)
        ids: list[int] = []
        for word in text.split(" ") if text.isascii() else _WORD_BREAK.split(text):
            ids += self._cached_ids(word) if len(word) <= _LONGEST_CACHED else self._library_ids(word)
        return ids

    def wrap(self, ids: list[int], max_length: int | None = None) -> list[int]:
        if self.options.transformers_class == BYTE_CLASS and ids[-1:] == [self.end_id]:
            ids = ids[:-1]  # ByT5Tokenizer adds no second end token to a text that ends with </s>
        return super().wrap(ids, max_length)

    def wrap_all(self, texts: Iterable[np.ndarray], max_length: int | None = None) -> list[np.ndarray]:
        if self.options.transformers_class == BYTE_CLASS:
            texts = (ids[:-1] if len(ids) and ids[-1] == self.end_id else ids for ids in texts)
        return super().wrap_all(texts, max_length)

    def hidden_ids(self) -> set[int]:
        shown = {*self.sentinels, *self.options.target_specials}
        return {self.unknown_id, *(number for number, token in self._specials.items() if token not in shown)}

    def _shown_tokens(self, ids: Sequence[int]) -> list[str]:
        hidden = self.hidden_ids() - {self.unknown_id}
        tokens = (
            UNKNOWN if number == self.unknown_id else self.token(number) for number in ids if number not in hidden
        )
        return [token for token in tokens if token]

    def _join(self, tokens: list[str]) -> str:
        if self.options.transformers_class == BYTE_CLASS:
            return _byte_text(tokens)
        decoder = self._backend.decoder
        text = decoder.decode(tokens) if decoder else " ".join(tokens)
        return clean_up(text) if self.options.clean_up else text

    def text(self, ids: Sequence[int]) -> str:
        tokens = self._shown_tokens(ids)
        return self._join(tokens) if self.keeps_spacing else join_tokens(tokens, _SPACED_LETTERS)

    def plain_text(self, ids: Sequence[int]) -> str:
        return self._join(self._shown_tokens([number for number in ids if number != self.unknown_id]))

    def _normalized(self, text: str) -> str:
        return self._backend.normalizer.normalize_str(text) if self._backend.normalizer else text

    def extended(self, characters: Sequence[str], tokens: Sequence[str], sentinels: bool) -> "TokenizerJson":
        pipeline, options = self.pipeline(), self.options
        whole = [token for token in (*characters, *tokens) if token not in self._added.values()]
        decoders = pipelines.steps_of(pipeline["decoder"])
        if WORD_START in json.dumps(decoders, ensure_ascii=False):
            # The text after an added token begins a new word, so "Núñez" would come back as "Núñ ez".
            visible = [character for character in characters if not character.isspace()]
            pieces = [piece for piece in "".join(map(self._normalized, visible)) if self.unknown_id in self.ids(piece)]
            words = [token for token in tokens if self._can_be_piece(token, pipeline)]
            pipelines.add_pieces(pipeline, pieces, words)
            whole = [token for token in whole if token not in visible and token not in words]
            if any(token[-1].isspace() for token in whole):
                ends = {token[-1] for token in (*whole, *self._added.values())}
                breaks = "".join(sorted(filter(str.isspace, ends)))
                byte_fallback = bool(pipeline["model"].get("byte_fallback"))
                pipeline["decoder"] = pipelines.piece_decoder(byte_fallback, breaks=breaks)
                options = options.model_copy(update={"transformers_class": ""})
        pipelines.add_tokens(pipeline, map(pipelines.added_token, whole))
        if sentinels and not self.keeps_spacing:
            unread = [name for name, number in self.sentinels.items() if self.ids(name) != [number]]
            pipelines.add_tokens(pipeline, map(pipelines.added_token, unread))
        return TokenizerJson.of(pipeline, options)

    def _can_be_piece(self, token: str, pipeline: Pipeline) -> bool:
        """Whether a Unigram model would see the token in one piece, and does not have it yet."""
        if pipelines.model_type(pipeline) != "Unigram" or self._backend.token_to_id(token) is not None:
            return False
        splitter = self._backend.pre_tokenizer
        is_split = splitter and len(splitter.pre_tokenize_str(token)) > 1
        return token.split() == [token] and self._normalized(token) == token and not is_split


def _byte_text(tokens: list[str]) -> str:
    """As ByT5Tokenizer decodes: bytes that make no character are dropped."""
    parts = (bytes([_BYTES[token]]) if token in _BYTES else token.encode() for token in tokens)
    return b"".join(parts).decode(errors="ignore")


_BYTES = {character: byte for byte, character in enumerate(BYTE_CHARACTERS)}
