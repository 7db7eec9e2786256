"""Changes a model's vocabulary: in the tokenizer, the embedding and the output matrix at once."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace

import regex

from t5_finetune.errors import UserError
from t5_finetune.text.tokenizers.base import Tokenizer
from t5_finetune.text.tokenizers.sentence_piece import SENTINELS, WORD_START, SentencePiece
from t5_finetune.text.tokenizers.word_piece import WordPiece
from t5_finetune.weights.checkpoint import Checkpoint

_SPECIAL_SLOTS = 106  # [PAD] to <T>, in BERT's Chinese vocabulary and T5-PEGASUS's
_SCRIPTS = (
    "Han Hiragana Katakana Hangul Bopomofo Cyrillic Greek Arabic Hebrew Armenian Georgian Ethiopic Thai Lao Khmer "
    "Myanmar Tibetan Mongolian Devanagari Bengali Gujarati Gurmukhi Kannada Malayalam Oriya Sinhala Tamil Telugu"
)


def _with_rows(checkpoint: Checkpoint, tokenizer: Tokenizer | None, rows: Sequence[Sequence[int]]) -> Checkpoint:
    """Each new token's row is the mean of the old rows listed for it."""
    tensors = dict(checkpoint.tensors)
    for name in tensors.keys() & {"embedding", "output"}:
        old = tensors[name]
        tensors[name] = old[[own[0] for own in rows]]
        for number, own in enumerate(rows):
            if len(own) > 1:
                tensors[name][number] = old[list(own)].mean(axis=0)
    config = checkpoint.config.changed(vocab_size=len(rows))
    if tokenizer:
        config = config.changed(start_id=tokenizer.start_id, end_id=tokenizer.end_id)
    return replace(checkpoint, config=config, tensors=tensors, tokenizer=tokenizer)


def _sentence_piece(checkpoint: Checkpoint) -> SentencePiece:
    tokenizer = checkpoint.need_tokenizer()
    if not isinstance(tokenizer, SentencePiece):
        raise UserError("This needs a model with a SentencePiece vocabulary, such as mT5.")
    return tokenizer


def transfer(checkpoint: Checkpoint, new: Tokenizer) -> Checkpoint:
    """Move to a word vocabulary, as T5-PEGASUS was made from mT5."""
    old = _sentence_piece(checkpoint)
    if not isinstance(new, WordPiece):
        raise UserError("--vocab must be a WordPiece vocab.txt.")
    rows = []
    for number, token in enumerate(new.tokens):
        stem = token[2:] if token.startswith("##") and len(token) > 2 else token
        spellings = (WORD_START + stem, stem) if stem == token else (stem, WORD_START + stem)
        known = [own for piece in spellings if (own := old.processor.piece_to_id(piece)) != old.unknown_id]
        if number in new.special_ids or (number < _SPECIAL_SLOTS and token in ("<S>", "<T>")):
            known = [old.unknown_id]
        rows.append(known[:1] or old.ids(stem) or [old.unknown_id])
    return _with_rows(checkpoint, new, rows)


def needed_ids(checkpoint: Checkpoint, texts: Iterable[str], min_count: int = 1) -> list[int]:
    """The tokens that the texts use, the special ones, and the single characters of the texts' scripts."""
    tokenizer = _sentence_piece(checkpoint)
    counts: Counter[int] = Counter()
    characters: set[str] = set()
    for text in texts:
        counts.update(tokenizer.ids(text))
        characters.update(text)
    seen = "".join(characters)
    scripts = [script for script in _SCRIPTS.split() if regex.search(rf"\p{{{script}}}", seen)]
    wanted = regex.compile(
        "[" + "".join(rf"\p{{{script}}}" for script in ["Latin", "Common", "Inherited", *scripts]) + "]"
    )
    keep = {number for number, count in counts.items() if count >= min_count}
    for number, piece in enumerate(tokenizer.proto().pieces):
        if piece.type != piece.NORMAL or piece.piece in characters or wanted.fullmatch(piece.piece):
            keep.add(number)
    return sorted(keep | {number for number in tokenizer.sentinel_ids if number < checkpoint.config.vocab_size})


def prune(checkpoint: Checkpoint, keep: Sequence[int], ready: Tokenizer | None = None) -> Checkpoint:
    """Keep these ids, in this order. `ready` is a tokenizer that was already cut to them."""
    size = checkpoint.config.vocab_size
    if not all(type(number) is int and 0 <= number < size for number in keep) or len(set(keep)) < len(keep):
        raise UserError(f"A keep-list must be a JSON list of different token ids, from 0 to {size - 1}.")
    if ready or checkpoint.tokenizer is None:
        if ready and not ready.vocab_size <= len(keep) <= ready.vocab_size + SENTINELS:  # a list may end with sentinels
            raise UserError(f"The keep-list has {len(keep):,} ids, and its tokenizer has {ready.vocab_size:,} tokens.")
        return _with_rows(checkpoint, ready, [[number] for number in keep])
    old = _sentence_piece(checkpoint)
    proto = old.proto()
    if list(keep[:3]) != [0, 1, 2]:
        raise UserError("A keep-list must begin with 0, 1, 2: padding, the end token and the unknown token.")
    # SentencePiece needs all of its byte pieces or none.
    is_byte = [number for number, piece in enumerate(proto.pieces) if piece.type == piece.BYTE]
    ids = list(dict.fromkeys([*(number for number in keep if number < old.vocab_size), *is_byte]))
    pieces = [proto.pieces[number] for number in ids]
    proto.ClearField("pieces")
    proto.pieces.extend(pieces)
    new = SentencePiece(proto.SerializeToString())
    if old.sentinel_ids[-1] >= old.vocab_size and set(old.sentinel_ids) <= set(keep):
        new, ids = new.with_sentinels(), ids + old.sentinel_ids[::-1]
    # Rows past the tokenizer's pieces stand for no text, and stay past them.
    return _with_rows(checkpoint, new, [[number] for number in dict.fromkeys([*ids, *keep])])
