"""The contents of a tokenizer.json, as plain data: the parts that we build, and the edits that we make."""

import base64
import re
from collections.abc import Iterable, Sequence
from typing import Any

Pipeline = dict[str, Any]  # a whole tokenizer.json, or one step of it
Proto = Any  # SentencePiece's ModelProto, whose class is made at run time

WORD_START = "▁"
METASPACE = {"type": "Metaspace", "replacement": WORD_START, "prepend_scheme": "always", "split": True}


def sentinel_name(number: int) -> str:
    return f"<extra_id_{number}>"


def new_pipeline(
    model: Pipeline, normalizer: Pipeline | None, pre_tokenizer: Pipeline | None, decoder: Pipeline
) -> Pipeline:
    steps = {"normalizer": normalizer, "pre_tokenizer": pre_tokenizer, "post_processor": None, "decoder": decoder}
    return {"version": "1.0", "added_tokens": [], **steps, "model": model}


def steps_of(step: Pipeline | None) -> list[Pipeline]:
    """The single steps of a normalizer, pre-tokenizer, post-processor or decoder."""
    if not step:
        return []
    if step["type"] != "Sequence":
        return [step]
    parts = next(value for value in step.values() if isinstance(value, list))
    return [inner for part in parts for inner in steps_of(part)]


def replacement(pattern: str, content: str) -> Pipeline:
    return {"type": "Replace", "pattern": {"Regex": pattern}, "content": content}


def split(pattern: str, behavior: str) -> Pipeline:
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": behavior, "invert": False}


def character_map(proto: Proto) -> Pipeline | None:
    table = proto.normalizer_spec.precompiled_charsmap
    return {"type": "Precompiled", "precompiled_charsmap": base64.b64encode(table).decode()} if table else None


def piece_decoder(byte_fallback: bool, strips_first_space: bool = True, breaks: str = "") -> Pipeline:
    """`breaks` are the white space that added tokens end in. The word-start mark after one stands for no space."""
    steps: list[Pipeline] = [{"type": "ByteFallback"}] if byte_fallback else []
    steps.append({"type": "Fuse"})
    if breaks:
        steps.append(replacement(f"(?<=[{breaks}]){WORD_START}", ""))
    steps.append(replacement(WORD_START, " "))
    if strips_first_space:
        steps.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    return {"type": "Sequence", "decoders": steps}


def bpe_model(vocab: dict[str, int], merges: Sequence[Sequence[str]], **settings: Any) -> Pipeline:
    return {"type": "BPE", "vocab": vocab, "merges": merges, **settings}


def _model_of(proto: Proto) -> Pipeline:
    spec = proto.trainer_spec
    if spec.model_type != spec.BPE:
        vocab = [[piece.piece, piece.score] for piece in proto.pieces]
        unknown_id = next(number for number, piece in enumerate(proto.pieces) if piece.type == piece.UNKNOWN)
        return {"type": "Unigram", "unk_id": unknown_id, "vocab": vocab, "byte_fallback": spec.byte_fallback}
    scores = {piece.piece: piece.score for piece in proto.pieces if piece.type == piece.NORMAL}
    merges = [
        [piece[:cut], piece[cut:]]
        for piece in sorted(scores, key=scores.__getitem__, reverse=True)
        for cut in range(1, len(piece))
        if piece[:cut] in scores and piece[cut:] in scores
    ]
    ids = {piece.piece: number for number, piece in enumerate(proto.pieces)}
    settings = {"unk_token": spec.unk_piece, "fuse_unk": True, "byte_fallback": spec.byte_fallback}
    return bpe_model(ids, merges, ignore_merges=bool(_user_pieces(proto)), **settings)


def _user_pieces(proto: Proto) -> list[str]:
    return sorted((piece.piece for piece in proto.pieces if piece.type == piece.USER_DEFINED), key=len, reverse=True)


def from_sentence_piece(proto: Proto, marks_every_part: bool = True) -> Pipeline:
    """The steps that SentencePiece takes with this model.

    `marks_every_part` puts the word-start mark before each part of a text between added tokens, not only the first.
    """
    spec = proto.normalizer_spec
    normalizers = steps_of(character_map(proto))
    if spec.remove_extra_whitespaces:
        normalizers += [replacement(r"\A +| +\z", ""), replacement(" {2,}", " ")]
    normalizers.append(replacement(" ", WORD_START))
    pre_tokenizers = []
    if spec.add_dummy_prefix:
        if marks_every_part:  # Metaspace adds no mark where there is one, and SentencePiece does
            normalizers.append(replacement(rf"\A{WORD_START}", 2 * WORD_START))
        pre_tokenizers.append(METASPACE | {"split": False, "prepend_scheme": "always" if marks_every_part else "first"})
    if whole := _user_pieces(proto):
        pre_tokenizers.append(split("|".join(map(re.escape, whole)), "Isolated"))
    return new_pipeline(
        _model_of(proto),
        {"type": "Sequence", "normalizers": normalizers},
        {"type": "Sequence", "pretokenizers": pre_tokenizers},
        piece_decoder(proto.trainer_spec.byte_fallback, spec.add_dummy_prefix),
    )


def model_type(pipeline: Pipeline) -> str:
    """Early files do not state it."""
    model = pipeline["model"]
    if "type" in model:
        return model["type"]
    return "Unigram" if isinstance(model["vocab"], list) else "BPE" if "merges" in model else "WordPiece"


def model_ids(pipeline: Pipeline) -> dict[str, int]:
    """Without the added tokens."""
    vocab = pipeline["model"]["vocab"]
    return {piece: number for number, (piece, _) in enumerate(vocab)} if isinstance(vocab, list) else dict(vocab)


def all_ids(pipeline: Pipeline) -> dict[str, int]:
    return model_ids(pipeline) | {token["content"]: token["id"] for token in pipeline["added_tokens"]}


def token_id(pipeline: Pipeline, token: str) -> int | None:
    """For a few special tokens, this is much faster than `all_ids` of a large vocabulary."""
    vocab = pipeline["model"]["vocab"]
    for added in pipeline["added_tokens"]:
        if added["content"] == token:
            return added["id"]
    if isinstance(vocab, dict):
        return vocab.get(token)
    return next((number for number, (piece, _) in enumerate(vocab) if piece == token), None)


def added_token(content: str, special: bool = False, **flags: bool) -> Pipeline:
    defaults = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False}
    return {"content": content, **defaults, **flags, "special": special}


def add_tokens(pipeline: Pipeline, tokens: Iterable[Pipeline]) -> None:
    """Tokens that are found whole in a text. As in the tokenizers library, a new one gets the next free id."""
    ids = all_ids(pipeline)
    added = {token["content"]: token for token in pipeline["added_tokens"]}
    size = max([len(pipeline["model"]["vocab"]), *(token["id"] + 1 for token in added.values())])
    for token in tokens:
        if token["content"] not in ids:
            ids[token["content"]] = size
            size += 1
        added[token["content"]] = token | {"id": ids[token["content"]]}
    pipeline["added_tokens"] = sorted(added.values(), key=lambda token: token["id"])


def add_pieces(pipeline: Pipeline, characters: Sequence[str], words: Sequence[str] = ()) -> None:
    """Tokens of the model itself, which unlike added tokens leave the spacing around them as it is.

    `words` are for a Unigram model, where the highest score makes them win over their parts.
    """
    vocab, known = pipeline["model"]["vocab"], all_ids(pipeline)
    new = [piece for piece in dict.fromkeys([*characters, *words]) if piece not in known]
    if not new:
        return
    # The model's ids have no gaps, so the added tokens that follow it become part of it.
    following = [token["content"] for token in pipeline["added_tokens"] if token["id"] >= len(vocab)]
    if isinstance(vocab, list):
        lowest = min(score for _, score in vocab)
        vocab += [[piece, 0.0 if piece in words else lowest] for piece in (*following, *new)]
    else:
        for piece in (*following, *new):
            vocab[piece] = len(vocab)


def wrapping(pipeline: Pipeline) -> tuple[list[str], list[str]]:
    """The tokens that the post-processor puts before and after a text."""
    for step in steps_of(pipeline.get("post_processor")):
        if "cls" in step:
            return [step["cls"][0]], [step["sep"][0]]
        if step["type"] == "TemplateProcessing":
            names = [part["SpecialToken"]["id"] if "SpecialToken" in part else "" for part in step["single"]]
            return names[: names.index("")], names[names.index("") + 1 :]
    return [], []


def set_wrapping(pipeline: Pipeline, opening: Sequence[str], end: str) -> None:
    def special(name: str) -> Pipeline:
        return {"SpecialToken": {"id": name, "type_id": 0}}

    ids = {name: token_id(pipeline, name) for name in (*opening, end)}
    single = [*map(special, opening), {"Sequence": {"id": "A", "type_id": 0}}, special(end)]
    pipeline["post_processor"] = {
        "type": "TemplateProcessing",
        "single": single,
        "pair": [*single, {"Sequence": {"id": "B", "type_id": 0}}, special(end)],
        "special_tokens": {name: {"id": name, "ids": [ids[name]], "tokens": [name]} for name in (*opening, end)},
    }


def merge_pairs(model: Pipeline) -> list[list[str]]:
    """Early files write a merge as one string."""
    return [merge.split(" ") if isinstance(merge, str) else list(merge) for merge in model["merges"]]


def keep_tokens(pipeline: Pipeline, ids: Sequence[int]) -> None:
    """Cut the vocabulary down to these ids, which then count from 0. Those of added tokens must come last."""
    model, new_id = pipeline["model"], {old: new for new, old in enumerate(ids)}
    opening, (end,) = wrapping(pipeline)
    size = len(model["vocab"])
    if isinstance(model["vocab"], list):
        model["vocab"] = [model["vocab"][number] for number in ids if number < size]
        model["unk_id"] = new_id.get(model["unk_id"])
    else:
        model["vocab"] = {token: new_id[number] for token, number in model["vocab"].items() if number in new_id}
    if "merges" in model:
        kept = model["vocab"]
        model["merges"] = [pair for pair in merge_pairs(model) if all(part in kept for part in (*pair, "".join(pair)))]
    added = [token for token in pipeline["added_tokens"] if token["id"] in new_id]
    pipeline["added_tokens"] = [token | {"id": new_id[token["id"]]} for token in added]
    set_wrapping(pipeline, opening, end)
