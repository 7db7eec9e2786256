"""Our tokenizers as the files that Transformers and bert4keras read.

Each writer returns a function that encodes a text as that library will, so that an export can be checked.
"""

import base64
import json
import re
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import rjieba
import tokenizers

from t5_finetune.text.tokenizers import pegasus_words, pipelines
from t5_finetune.text.tokenizers.base import OPTIONS_FILE, Tokenizer
from t5_finetune.text.tokenizers.sentence_piece import SentencePiece, read_proto
from t5_finetune.text.tokenizers.tokenizer_json import BYTE_CLASS, T5_CLASS, TokenizerJson
from t5_finetune.text.tokenizers.transformers_folder import bert_pipeline
from t5_finetune.text.tokenizers.word_piece import WordPiece
from t5_finetune.weights.vocabulary import BYTE_PIECE

Encode = Callable[[str], list[int]]
_Written = tuple[dict[str, Any], Encode]  # with the contents of tokenizer_config.json

_AS_IT_IS = "PreTrainedTokenizerFast"  # the name that Transformers 4 knows too
_JIEBA_SYMBOLS = "+#&"  # which its dictionary has within words, such as C++ and AT&T
_PEGASUS_CODE = "tokenization_t5_pegasus"


def _encoder(backend: tokenizers.Tokenizer) -> Encode:
    return lambda text: backend.encode(text).ids


def _save(pipeline: pipelines.Pipeline, folder: Path) -> tokenizers.Tokenizer:
    text = json.dumps(pipeline, ensure_ascii=False)
    (folder / "tokenizer.json").write_text(text, encoding="utf-8")
    return tokenizers.Tokenizer.from_str(text)


def _roles(tokenizer: Tokenizer, token_of: Callable[[int], str | None]) -> dict[str, Any]:
    ids = {"pad_token": tokenizer.pad_id, "eos_token": tokenizer.end_id, "unk_token": tokenizer.unknown_id}
    return {role: token_of(number) for role, number in ids.items() if number >= 0}


def _sentence_piece(tokenizer: SentencePiece, folder: Path) -> _Written:
    """SentencePiece never finds its control and byte pieces in a text. A cut before their last character sees to it."""
    pipeline = tokenizer.pipeline()
    unread = [piece.piece for piece in tokenizer.proto().pieces if piece.type not in (piece.NORMAL, piece.USER_DEFINED)]
    cuts = {re.sub("[0-9A-F]", "[0-9A-F]", f"(?<={re.escape(piece[:-1])}){re.escape(piece[-1])}") for piece in unread}
    pipeline["pre_tokenizer"]["pretokenizers"].append(pipelines.split("|".join(sorted(cuts)), "MergedWithNext"))
    backend = _save(pipeline, folder)
    backend.encode_special_tokens = True
    config = {"tokenizer_class": _AS_IT_IS, "split_special_tokens": True}
    return config | _roles(tokenizer, backend.id_to_token), _encoder(backend)


def _tokenizer_json(tokenizer: TokenizerJson, folder: Path) -> _Written:
    options = tokenizer.options
    config = _roles(tokenizer, tokenizer.token) | {
        "tokenizer_class": options.transformers_class or _AS_IT_IS,
        "clean_up_tokenization_spaces": options.clean_up,
        "split_special_tokens": options.split_special_tokens,
    }
    if options.transformers_class == T5_CLASS and tokenizer.unknown_id != 2:  # which T5Tokenizer takes for granted
        backend = tokenizers.Tokenizer.from_str(tokenizer.data.decode())
        return config | {"tokenizer_class": _AS_IT_IS}, _encoder(backend)
    if options.transformers_class:
        config["extra_ids"] = 0  # the sentinels are among the added tokens
    if options.transformers_class == BYTE_CLASS:
        config["added_tokens_decoder"] = {token.pop("id"): token for token in tokenizer.pipeline()["added_tokens"]}
    if tokenizer.opening:
        config["bos_token"] = tokenizer.token(tokenizer.opening[0])
    return config, tokenizer.encode


class _RoFormerWords:
    """How RoFormerTokenizer cuts a text before WordPiece: into jieba's words, and unlisted ones at ideographs."""

    def __init__(self, vocab: dict[str, int]) -> None:
        self._vocab = vocab
        self._parts = re.compile(rf"[{pegasus_words.IDEOGRAPHS}]|[^\s{pegasus_words.IDEOGRAPHS}]+")

    def _cut(self, number: int, text: tokenizers.NormalizedString) -> list[tokenizers.NormalizedString]:
        words: list[str] = []
        for word in rjieba.cut(str(text), False):
            words += [word] if word in self._vocab else self._parts.findall(word)
        return list(map(tokenizers.NormalizedString, words))

    def pre_tokenize(self, text: tokenizers.PreTokenizedString) -> None:
        text.split(self._cut)


def _is_always_alone(symbol: str, vocab: dict[str, int]) -> bool:
    """Whether it is a token, and part of no longer one that jieba can give."""
    longer = (token for token in vocab if symbol in token and token != symbol)
    return symbol in vocab and not any(rjieba.cut(token, False) == [token] for token in longer)


def _word_piece(tokenizer: WordPiece, folder: Path) -> _Written:
    """RoFormer's is the nearest of Transformers' tokenizers. Ours comes along, for those who trust a folder's code."""
    pipeline = bert_pipeline(tokenizer.vocab, {"tokenize_chinese_chars": False})
    names = ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]")
    specials = [pipelines.added_token(name, special=True) for name in names if name in tokenizer.vocab]
    # RoFormer's tokenizer would make one unknown token of an unlisted word with such a symbol.
    symbols = [symbol for symbol in _JIEBA_SYMBOLS if _is_always_alone(symbol, tokenizer.vocab)]
    added = sorted(tokenizer.options.added, key=tokenizer.options.added.__getitem__)
    pipelines.add_tokens(pipeline, [*specials, *map(pipelines.added_token, [*symbols, *added])])
    pipelines.set_wrapping(pipeline, ["[CLS]"], "[SEP]")
    backend = _save(pipeline, folder)
    backend.encode_special_tokens = True
    backend.pre_tokenizer = tokenizers.pre_tokenizers.PreTokenizer.custom(_RoFormerWords(tokenizer.vocab))
    code = Path(pegasus_words.__file__)
    for source in (code, code.with_name(f"{_PEGASUS_CODE}.py")):
        shutil.copyfile(source, folder / source.name)
    config = {
        "tokenizer_class": "RoFormerTokenizer",
        "auto_map": {"AutoTokenizer": [f"{_PEGASUS_CODE}.T5PegasusTokenizer", None]},
        "split_special_tokens": True,
        "whole_tokens": tokenizer.options.added,
        "bos_token": "[CLS]",  # CTranslate2 needs these two
        "eos_token": "[SEP]",
        "mask_token": "[MASK]" if "[MASK]" in tokenizer.vocab else None,
    }
    return config, _encoder(backend)


def write_for_transformers(tokenizer: Tokenizer, max_length: int, folder: Path) -> Encode:
    (folder / OPTIONS_FILE).write_text("{}")
    tokenizer.save(folder)
    if isinstance(tokenizer, SentencePiece):
        config, encode = _sentence_piece(tokenizer, folder)
    elif isinstance(tokenizer, WordPiece):
        config, encode = _word_piece(tokenizer, folder)
    else:
        assert isinstance(tokenizer, TokenizerJson)
        config, encode = _tokenizer_json(tokenizer, folder)
    config |= {"model_max_length": max_length, "model_input_names": ["input_ids", "attention_mask"]}
    (folder / "tokenizer_config.json").write_text(json.dumps(config, indent=2))
    return encode


def _as_sentence_piece(tokenizer: TokenizerJson, pipeline: pipelines.Pipeline) -> SentencePiece:
    proto, model = read_proto(b""), pipeline["model"]
    added = {token["id"]: token["content"] for token in pipeline["added_tokens"]}
    following = [(token, 0.0) for number, token in added.items() if number >= len(model["vocab"])]
    proto.trainer_spec.byte_fallback = bool(model.get("byte_fallback"))
    for number, (token, score) in enumerate([*model["vocab"], *following]):
        piece = proto.pieces.add(piece=token, score=score)
        if number == tokenizer.unknown_id:
            piece.type = piece.UNKNOWN
        elif number in (tokenizer.pad_id, tokenizer.end_id):
            piece.type = piece.CONTROL
        elif number in added:
            piece.type = piece.USER_DEFINED
        elif proto.trainer_spec.byte_fallback and BYTE_PIECE.fullmatch(token):
            piece.type = piece.BYTE
    for step in pipelines.steps_of(pipeline["normalizer"]):
        if step["type"] == "Precompiled":
            proto.normalizer_spec.precompiled_charsmap = base64.b64decode(step["precompiled_charsmap"])
    return SentencePiece(proto.SerializeToString())


def write_for_bert4keras(tokenizer: Tokenizer, folder: Path) -> Encode:
    """bert4keras reads a SentencePiece model or a vocab.txt. Any other tokenizer is written as it is."""
    written = tokenizer
    if isinstance(tokenizer, WordPiece) and tokenizer.options.added:
        # A line of the file cannot hold a space or a line break.
        names = [token if token.split() == [token] else f"[added{n}]" for n, token in enumerate(tokenizer.tokens)]
        written = WordPiece("\n".join(names).encode())
    elif isinstance(tokenizer, TokenizerJson) and pipelines.model_type(pipeline := tokenizer.pipeline()) == "Unigram":
        written = _as_sentence_piece(tokenizer, pipeline)
    written.save(folder)
    return written.encode
