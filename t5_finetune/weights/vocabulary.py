"""Changes a model's vocabulary: in the tokenizer, the embedding and the output matrix at once."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, islice

import numpy as np
import regex

from t5_finetune.errors import UserError
from t5_finetune.text.tokenizers import pipelines
from t5_finetune.text.tokenizers.base import Tokenizer
from t5_finetune.text.tokenizers.pipelines import WORD_START, Pipeline
from t5_finetune.text.tokenizers.sentence_piece import SENTINELS, SentencePiece
from t5_finetune.text.tokenizers.tokenizer_json import BYTE_CLASS, TokenizerJson
from t5_finetune.text.tokenizers.word_piece import WordPiece
from t5_finetune.weights.checkpoint import Checkpoint
from t5_finetune.workers import batched, default_workers, parallel_map

_CHUNK_TEXTS, _PARALLEL_CHUNKS = 500, 40  # fewer texts than that are counted before workers could start
_MATRICES = {"embedding", "output"}
_SPECIAL_SLOTS = 106  # [PAD] to <T>, in BERT's Chinese vocabulary and T5-PEGASUS's
_SCRIPTS = (
    "Han Hiragana Katakana Hangul Bopomofo Cyrillic Greek Arabic Hebrew Armenian Georgian Ethiopic Thai Lao Khmer "
    "Myanmar Tibetan Mongolian Devanagari Bengali Gujarati Gurmukhi Kannada Malayalam Oriya Sinhala Tamil Telugu"
)
BYTE_PIECE = re.compile("<0x[0-9A-F]{2}>")


def _with_rows(checkpoint: Checkpoint, tokenizer: Tokenizer | None, sources: Sequence[Sequence[int]]) -> Checkpoint:
    """Each new token's row is the mean of the old rows that `sources` lists for it."""
    tensors = dict(checkpoint.tensors)
    for name in tensors.keys() & _MATRICES:
        old = tensors[name]
        tensors[name] = old[[ids[0] for ids in sources]]
        for number, ids in enumerate(sources):
            if len(ids) > 1:
                tensors[name][number] = old[list(ids)].mean(axis=0)
    config = checkpoint.config.changed(vocab_size=len(sources))
    if tokenizer:
        config = config.changed(end_id=tokenizer.end_id, pad_id=tokenizer.pad_id)
    return replace(checkpoint, config=config, tensors=tensors, tokenizer=tokenizer)


def _starting_at(checkpoint: Checkpoint, start_id: int) -> Checkpoint:
    return replace(checkpoint, config=checkpoint.config.changed(start_id=start_id))


def start_rows(checkpoint: Checkpoint, new_ids: Sequence[int]) -> Checkpoint:
    """Rows for tokens that were added to the tokenizer. They take the model's spare rows before it grows."""
    if not new_ids:
        return checkpoint
    tokenizer, tensors = checkpoint.need_tokenizer(), dict(checkpoint.tensors)
    size = max(checkpoint.config.vocab_size, tokenizer.vocab_size)
    for name in tensors.keys() & _MATRICES:
        old = tensors[name]
        tensors[name] = np.concatenate([old, old[[tokenizer.unknown_id] * (size - len(old))]])
        for number in new_ids:
            if ids := tokenizer.options.starting_rows[number]:
                tensors[name][number] = tensors[name][ids].mean(axis=0)
    return replace(checkpoint, config=checkpoint.config.changed(vocab_size=size), tensors=tensors)


def _subwords(checkpoint: Checkpoint) -> tuple[SentencePiece | TokenizerJson, Pipeline]:
    tokenizer = checkpoint.need_tokenizer()
    if tokenizer.options.transformers_class == BYTE_CLASS:
        raise UserError("This model reads bytes, so it has no vocabulary to change.")
    if not isinstance(tokenizer, SentencePiece | TokenizerJson):
        raise UserError("This needs a model with a vocabulary of subwords, such as mT5, and not T5-PEGASUS's words.")
    return tokenizer, tokenizer.pipeline()


def transfer(checkpoint: Checkpoint, new: Tokenizer) -> Checkpoint:
    """Move to a word vocabulary, as T5-PEGASUS was made from mT5."""
    old, pipeline = _subwords(checkpoint)
    if not isinstance(new, WordPiece):
        raise UserError("--vocab must be a WordPiece vocab.txt.")
    old_ids, sources = pipelines.all_ids(pipeline), []
    for number, token in enumerate(new.tokens):
        stem = token[2:] if token.startswith("##") and len(token) > 2 else token
        spellings = (WORD_START + stem, stem) if stem == token else (token, stem, WORD_START + stem)
        known = [old_ids[piece] for piece in spellings if piece in old_ids]
        if number in new.special_ids or (number < _SPECIAL_SLOTS and token in ("<S>", "<T>")):
            known = [old.unknown_id]
        sources.append(known[:1] or old.ids(stem) or [old.unknown_id])
    return _starting_at(_with_rows(checkpoint, new, sources), new.start_id)


def _special_ids(checkpoint: Checkpoint) -> set[int]:
    tokenizer = checkpoint.need_tokenizer()
    ids = {checkpoint.config.start_id, tokenizer.pad_id, tokenizer.end_id, tokenizer.unknown_id, *tokenizer.opening}
    return ids - {-1}


def _with_merge_parts(keep: set[int], pipeline: Pipeline) -> set[int]:
    """BPE reaches a token only through the tokens that it is merged from."""
    ids = pipelines.model_ids(pipeline)
    parts: dict[int, list[int]] = defaultdict(list)
    for left, right in pipelines.merge_pairs(pipeline["model"]):
        parts[ids[left + right]] += [ids[left], ids[right]]
    waiting, keep = list(keep), set(keep)
    while waiting:
        new = set(parts[waiting.pop()]) - keep
        keep |= new
        waiting += new
    return keep


def _used_in(tokenizer: Tokenizer, texts: list[str]) -> tuple[np.ndarray, np.ndarray, set[str]]:
    """The ids, how often each comes, and the characters."""
    ids = np.fromiter(chain.from_iterable(map(tokenizer.ids, texts)), np.int32)
    return *np.unique(ids, return_counts=True), set("".join(texts))


def needed_ids(checkpoint: Checkpoint, texts: Iterable[str], min_count: int = 1) -> list[int]:
    """The tokens that the texts use, the special and added ones, and the single characters of the texts' scripts."""
    tokenizer, pipeline = _subwords(checkpoint)
    counts, characters = np.zeros(tokenizer.vocab_size, np.int64), set[str]()
    chunks = batched(texts, _CHUNK_TEXTS)
    first_chunks = list(islice(chunks, _PARALLEL_CHUNKS))
    workers = default_workers() if len(first_chunks) == _PARALLEL_CHUNKS else 0
    for ids, times, found in parallel_map(partial(_used_in, tokenizer), chain(first_chunks, chunks), workers):
        counts[ids] += times
        characters |= found
    seen = "".join(characters)
    scripts = [
        "Latin",
        "Common",
        "Inherited",
        *(name for name in _SCRIPTS.split() if regex.search(rf"\p{{{name}}}", seen)),
    ]
    wanted = regex.compile("[" + "".join(rf"\p{{{script}}}" for script in scripts) + "]")
    keep = set(np.flatnonzero(counts >= max(1, min_count)).tolist()) | _special_ids(checkpoint)
    keep |= {token["id"] for token in pipeline["added_tokens"]}
    for token, number in pipelines.model_ids(pipeline).items():
        character = token if tokenizer.keeps_spacing else token.removeprefix("##")
        if character in characters or wanted.fullmatch(character) or BYTE_PIECE.fullmatch(token):
            keep.add(number)
    if isinstance(tokenizer, SentencePiece):
        keep |= {number for number, piece in enumerate(tokenizer.proto().pieces) if piece.type != piece.NORMAL}
    if "merges" in pipeline["model"]:
        keep = _with_merge_parts(keep, pipeline)
    return sorted(keep | {number for number in tokenizer.sentinel_ids if number < checkpoint.config.vocab_size})


def _cut_sentence_piece(old: SentencePiece, keep: Sequence[int]) -> tuple[Tokenizer, list[int]]:
    if list(keep[:3]) != [0, 1, 2]:
        raise UserError("A keep-list must begin with 0, 1, 2: padding, the end token and the unknown token.")
    proto = old.proto()
    # SentencePiece needs all of its byte pieces or none.
    byte_ids = [number for number, piece in enumerate(proto.pieces) if piece.type == piece.BYTE]
    ids = list(dict.fromkeys([*(number for number in keep if number < old.vocab_size), *byte_ids]))
    pieces = [proto.pieces[number] for number in ids]
    proto.ClearField("pieces")
    proto.pieces.extend(pieces)
    new = SentencePiece(proto.SerializeToString(), old.options)
    if old.sentinel_ids[-1] >= old.vocab_size and set(old.sentinel_ids) <= set(keep):
        return new.with_sentinels(), ids + old.sentinel_ids[::-1]
    return new, ids


def _cut_tokenizer_json(old: TokenizerJson, pipeline: Pipeline, keep: Sequence[int]) -> tuple[Tokenizer, list[int]]:
    listed = len(pipeline["model"]["vocab"])
    ids = [number for number in keep if number < listed]
    ids += sorted(number for number in keep if listed <= number < old.vocab_size)
    pipelines.keep_tokens(pipeline, ids)
    options = old.options.model_copy(update={"pad_id": ids.index(old.pad_id), "starting_rows": {}})
    return TokenizerJson.of(pipeline, options), ids


def prune(checkpoint: Checkpoint, keep: Sequence[int], ready: Tokenizer | None = None) -> Checkpoint:
    """Keep these ids, in this order. `ready` is a tokenizer that was already cut to them."""
    size = checkpoint.config.vocab_size
    if not all(type(number) is int and 0 <= number < size for number in keep) or len(set(keep)) < len(keep):
        raise UserError(f"A keep-list must be a JSON list of different token ids, from 0 to {size - 1}.")
    if ready:
        if not ready.vocab_size <= len(keep) <= ready.vocab_size + SENTINELS:  # a list may end with sentinels
            raise UserError(f"The keep-list has {len(keep):,} ids, and its tokenizer has {ready.vocab_size:,} tokens.")
        return _starting_at(_with_rows(checkpoint, ready, [[number] for number in keep]), ready.start_id)
    if checkpoint.tokenizer is None:
        return _with_rows(checkpoint, None, [[number] for number in keep])
    old, pipeline = _subwords(checkpoint)
    if missing := sorted(_special_ids(checkpoint) - set(keep)):
        raise UserError(f"A keep-list must hold the ids of the special tokens, and it lacks {missing}.")
    if isinstance(old, SentencePiece):
        new, ids = _cut_sentence_piece(old, keep)
    else:
        new, ids = _cut_tokenizer_json(old, pipeline, keep)
    # Rows past the tokenizer's tokens stand for no text, and stay past them.
    pruned = _with_rows(checkpoint, new, [[number] for number in dict.fromkeys([*ids, *keep])])
    return _starting_at(pruned, ids.index(checkpoint.config.start_id))
