"""The tokenizer that Transformers 5's AutoTokenizer makes of a folder.

Some of its classes take only the vocabulary from the folder and bring their own steps. Others run tokenizer.json as
it is. Both then add the tokens that tokenizer_config.json and its older companions list.
"""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from t5_finetune.console import say
from t5_finetune.errors import UserError, reading
from t5_finetune.text.tokenizers import pipelines
from t5_finetune.text.tokenizers.base import Options
from t5_finetune.text.tokenizers.pipelines import METASPACE, Pipeline, Proto, new_pipeline, sentinel_name
from t5_finetune.text.tokenizers.sentence_piece import read_proto
from t5_finetune.text.tokenizers.tokenizer_json import BYTE_CHARACTERS, BYTE_CLASS, T5_CLASS, TokenizerJson

FILES = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "tokenizer.json",
    "spiece.model",
    "vocab.txt",
    "vocab.json",
    "merges.txt",
)
AS_IT_IS, BERT_CLASS, ROBERTA_CLASS = "TokenizersBackend", "BertTokenizer", "RobertaTokenizer"
_ALIASES = {"MT5Tokenizer": T5_CLASS, "PreTrainedTokenizer": AS_IT_IS, "BartTokenizer": ROBERTA_CLASS}
_ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
_T5_TOKENS = {"eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<pad>"}
_DEFAULT_TOKENS = {
    T5_CLASS: _T5_TOKENS,
    BYTE_CLASS: _T5_TOKENS,
    BERT_CLASS: {f"{role}_token": f"[{role.upper()}]" for role in ("unk", "sep", "pad", "cls", "mask")},
    ROBERTA_CLASS: _T5_TOKENS | {"bos_token": "<s>", "sep_token": "</s>", "cls_token": "<s>", "mask_token": "<mask>"},
}
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized")
_BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
_SENTINEL = re.compile(r"<extra_id_\d+>")


def _content(token: str | dict[str, Any]) -> str:
    return token if isinstance(token, str) else token["content"]


def _added_token(token: str | dict[str, Any], special: bool) -> Pipeline:
    stated = {} if isinstance(token, str) else token
    flags = {"normalized": not special} | {flag: stated[flag] for flag in _FLAGS if flag in stated}
    return pipelines.added_token(_content(token), special, **flags)


class Folder:
    """A folder's tokenizer files."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.model_config, self.config = self.json("config.json"), self.json("tokenizer_config.json")
        self.saved = self.json("tokenizer.json")
        self.rows: float = self.model_config.get("vocab_size") or float("inf")
        named = self.config.get("tokenizer_class") or self.model_config.get("tokenizer_class") or ""
        self.named_class = _ALIASES.get(named.removesuffix("Fast"), named.removesuffix("Fast"))

    @property
    def is_for_transformers(self) -> bool:
        return bool(self.config or self.saved or self.model_config.keys() & {"model_type", "d_model"})

    def has(self, name: str) -> bool:
        return (self.path / name).exists()

    def json(self, name: str) -> dict[str, Any]:
        with reading(self.path / name, "a JSON object"):
            return dict(json.loads((self.path / name).read_bytes())) if self.has(name) else {}

    def proto(self) -> Proto:
        with reading(self.path / "spiece.model", "a SentencePiece model"):
            proto = read_proto((self.path / "spiece.model").read_bytes())
            if not proto.pieces:
                raise ValueError("it has no pieces")
        return proto

    def lines(self, name: str) -> list[str]:
        return (self.path / name).read_text(encoding="utf-8").removesuffix("\n").split("\n")

    def transformers_class(self) -> str:
        model_type = self.model_config.get("model_type")
        if model_type == "umt5" or self.named_class == AS_IT_IS:
            return AS_IT_IS
        if self.named_class and self.named_class not in _BUILDERS:
            remedy = " To run its tokenizer.json as it is, name that file with --tokenizer." if self.saved else ""
            raise UserError(f"{self.path} has a tokenizer of the class {self.named_class}, which is not read.{remedy}")
        if self.named_class not in ("", T5_CLASS):
            return self.named_class
        # Where T5Tokenizer would fail on the files, they say what they are.
        if self.saved:
            is_t5 = (self.named_class or model_type) and pipelines.model_type(self.saved) == "Unigram"
            return T5_CLASS if is_t5 else AS_IT_IS
        if self.has("spiece.model"):
            return T5_CLASS
        return ROBERTA_CLASS if self.has("vocab.json") else BERT_CLASS


def _t5(folder: Folder, config: dict[str, Any]) -> Pipeline:
    sentinels = [sentinel_name(number) for number in range(config.get("extra_ids", 100))]
    if folder.saved:
        vocab, unknown_id = folder.saved["model"]["vocab"], folder.saved["model"]["unk_id"]
        steps = pipelines.steps_of(folder.saved.get("normalizer"))
        normalizer = next((step for step in steps if step["type"] == "Precompiled"), None)
        if dropped := sorted({step["type"] for step in steps} - {"Precompiled", "Replace", "Strip"}):
            say(
                f"As in Transformers 5, T5Tokenizer leaves out these steps of tokenizer.json: {', '.join(dropped)}. "
                "If the model was trained with them, name that file with --tokenizer."
            )
        specials = list(config.get("additional_special_tokens") or [])
    else:
        proto = folder.proto()
        vocab = [[piece.piece, piece.score] for piece in proto.pieces] + [[name, 0.0] for name in reversed(sentinels)]
        unknown_id, normalizer = proto.trainer_spec.unk_id, pipelines.character_map(proto)
        specials = [piece.piece for piece in proto.pieces if piece.type == piece.CONTROL]
    if not any(_SENTINEL.search(_content(token)) for token in specials):
        specials += sentinels
    config["additional_special_tokens"] = specials
    if len(vocab) > folder.rows:  # sentinels that T5Tokenizer appends whether or not the model has rows for them
        last = [piece for piece, _ in vocab[len(vocab) - len(sentinels) :]]
        if last == sentinels[::-1]:
            vocab = vocab[: len(vocab) - len(sentinels)]
    # T5Tokenizer takes id 2 for the unknown token, even where that is the end token, as in MADLAD. We do not.
    model = {"type": "Unigram", "unk_id": unknown_id, "vocab": vocab, "byte_fallback": False}
    words = {"type": "Sequence", "pretokenizers": [{"type": "WhitespaceSplit"}, METASPACE]}
    return new_pipeline(model, normalizer, words, METASPACE)


def _bytes(folder: Folder, config: dict[str, Any]) -> Pipeline:
    specials = [_content(config[role]) for role in ("pad_token", "eos_token", "unk_token")]
    vocab = {token: number for number, token in enumerate([*specials, *BYTE_CHARACTERS])}
    for role in _T5_TOKENS:
        if isinstance(config[role], str):
            config[role] = {"content": config[role], "lstrip": True, "rstrip": True}
    if config.get("additional_special_tokens") is None:
        config["additional_special_tokens"] = [sentinel_name(number) for number in range(config.get("extra_ids", 125))]
    return new_pipeline(pipelines.bpe_model(vocab, []), None, _BYTE_LEVEL | {"use_regex": False}, _BYTE_LEVEL)


def bert_pipeline(vocab: dict[str, int], config: dict[str, Any]) -> Pipeline:
    model: Pipeline = {"type": "WordPiece", "vocab": vocab, "unk_token": _content(config.get("unk_token", "[UNK]"))}
    model |= {"continuing_subword_prefix": "##", "max_input_chars_per_word": 100}
    normalizer = {
        "type": "BertNormalizer",
        "clean_text": True,
        "handle_chinese_chars": config.get("tokenize_chinese_chars", True),
        "strip_accents": config.get("strip_accents"),
        "lowercase": config.get("do_lower_case", True),
    }
    decoder = {"type": "WordPiece", "prefix": "##", "cleanup": True}
    return new_pipeline(model, normalizer, {"type": "BertPreTokenizer"}, decoder)


def _bert(folder: Folder, config: dict[str, Any]) -> Pipeline:
    if folder.saved:
        return bert_pipeline(pipelines.model_ids(folder.saved), config)
    return bert_pipeline({line.rstrip(): number for number, line in enumerate(folder.lines("vocab.txt"))}, config)


def _roberta(folder: Folder, config: dict[str, Any]) -> Pipeline:
    if folder.saved:
        model = pipelines.bpe_model(folder.saved["model"]["vocab"], pipelines.merge_pairs(folder.saved["model"]))
    else:
        merges = [line.split(" ") for line in folder.lines("merges.txt") if not line.startswith("#version")]
        model = pipelines.bpe_model(folder.json("vocab.json"), merges)
    words = _BYTE_LEVEL | {"add_prefix_space": bool(config.get("add_prefix_space"))}
    return new_pipeline(model, None, words, _BYTE_LEVEL)


def _as_it_is(folder: Folder, config: dict[str, Any]) -> Pipeline:
    if folder.saved:
        return folder.saved
    proto = folder.proto()
    config["additional_special_tokens"] = [piece.piece for piece in proto.pieces if piece.type == piece.CONTROL]
    config.setdefault("unk_token", proto.trainer_spec.unk_piece)
    return pipelines.from_sentence_piece(proto, config.get("legacy", True))


_BUILDERS: dict[str, Callable[[Folder, dict[str, Any]], Pipeline]] = {
    T5_CLASS: _t5,
    BYTE_CLASS: _bytes,
    BERT_CLASS: _bert,
    ROBERTA_CLASS: _roberta,
    AS_IT_IS: _as_it_is,
}


def _settings(folder: Folder, name: str) -> dict[str, Any]:
    """tokenizer_config.json over the class's defaults. "extra_special_tokens" is there only if that file lists them."""
    config: dict[str, Any] = _DEFAULT_TOKENS.get(name, {}) | folder.config
    if "additional_special_tokens" in config and not config.get("extra_special_tokens"):
        config["extra_special_tokens"] = config.pop("additional_special_tokens")
    if isinstance(config.get("extra_special_tokens"), dict):
        config |= config.pop("extra_special_tokens")
    if "added_tokens_decoder" not in config:
        config |= folder.json("special_tokens_map.json")
    return config


def _listed_tokens(folder: Folder, config: dict[str, Any]) -> list[Pipeline]:
    """All the added and special tokens, in the order in which new ones get their ids."""
    roles = [*_ROLES, *(role for role in config if role.endswith("_token") and role not in _ROLES)]
    named = [config[role] for role in roles if isinstance(config.get(role), str | dict)]
    specials = [*named, *(config.get("extra_special_tokens", config.get("additional_special_tokens")) or [])]
    special_names = set(map(_content, specials))
    if "added_tokens_decoder" in config:
        stored = {int(number): token for number, token in config["added_tokens_decoder"].items()}
    else:
        numbers = folder.json("added_tokens.json")
        stored = {number: {"content": text, "special": text in special_names} for text, number in numbers.items()}
        stored |= {token["id"]: token for token in folder.saved.get("added_tokens", [])}
    tokens = {}
    for _, token in sorted(stored.items()):
        tokens[token["content"]] = _added_token(token, token.get("special", False))
        tokens[token["content"]]["special"] |= token["content"] in map(_content, named)
    for token in specials:
        tokens.setdefault(_content(token), _added_token(token, special=True))
    return list(tokens.values())


def added_texts(folder: Folder) -> list[str]:
    return [token["content"] for token in _listed_tokens(folder, _settings(folder, "")) if not token["special"]]


def _first_known(pipeline: Pipeline, *tokens: str | dict[str, Any] | None) -> str | None:
    names = (_content(token) for token in tokens if token)
    return next((name for name in names if pipelines.token_id(pipeline, name) is not None), None)


def finish(pipeline: Pipeline, config: dict[str, Any], model_config: dict[str, Any], name: str = "") -> TokenizerJson:
    """Find the opening, end and padding tokens. Every text gets an end token, even if the file would add none."""
    opening, closing = pipelines.wrapping(pipeline)
    if name in (BERT_CLASS, ROBERTA_CLASS):
        opening, closing = [_content(config["cls_token"])], [_content(config["sep_token"])]
    end = _first_known(pipeline, *closing, config.get("eos_token"), "</s>", "[SEP]")
    if end is None or len(closing) > 1:
        raise UserError("This tokenizer does not end a text with one end token, such as </s>, which T5 needs.")
    pipelines.set_wrapping(pipeline, opening, end)
    pad = _first_known(pipeline, config.get("pad_token"), "<pad>", "[PAD]")
    pad_id = pipelines.token_id(pipeline, pad) if pad else model_config.get("pad_token_id")
    options = Options(
        transformers_class=name if name in (T5_CLASS, BYTE_CLASS) else "",
        split_special_tokens=bool(config.get("split_special_tokens")),
        pad_id=pad_id or 0,
        clean_up=bool(config.get("clean_up_tokenization_spaces")) and pipelines.model_type(pipeline) != "BPE",
    )
    return TokenizerJson.of(pipeline, options)


def read(folder: Folder) -> TokenizerJson:
    name = folder.transformers_class()
    with reading(folder.path, f"a {name}"):
        config = _settings(folder, name)
        pipeline = _BUILDERS[name](folder, config)
        known = pipelines.model_ids(pipeline)
        tokens = _listed_tokens(folder, config)
        if len(known) + sum(token["content"] not in known for token in tokens) > folder.rows:
            # A class brings special tokens of its own, for which this model has no rows.
            tokens = [token for token in tokens if token["content"] in known or not token["special"]]
        pipelines.add_tokens(pipeline, tokens)
        return finish(pipeline, config, folder.model_config, name)
