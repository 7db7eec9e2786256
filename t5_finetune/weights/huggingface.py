"""Hugging Face's folders, in both directions."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from t5_finetune.console import say
from t5_finetune.errors import UserError, reading
from t5_finetune.files import checksum
from t5_finetune.model.config import ModelConfig
from t5_finetune.model.parameters import parameters_of
from t5_finetune.text.tokenizers.base import OPTIONS_FILE, Tokenizer
from t5_finetune.text.tokenizers.sentence_piece import SentencePiece
from t5_finetune.text.tokenizers.word_piece import WordPiece
from t5_finetune.weights import generation_config
from t5_finetune.weights.checkpoint import Checkpoint, Naming, Tensors, give_all, take_all, with_output_scale
from t5_finetune.weights.exported_tokenizers import Encode, write_for_transformers
from t5_finetune.weights.native import dump_settings, parse_settings, read_json, read_tensors, write_tensors
from t5_finetune.weights.torch_file import read_torch_file

WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_ACTIVATIONS = {"relu": "relu", "silu": "silu", "gelu": "gelu_erf", "gelu_new": "gelu_tanh"}
_ALIASES = {"gelu_pytorch_tanh": "gelu_new", "swish": "silu"}
# Our setting, theirs, and Transformers' default.
_SETTINGS = [
    ("vocab_size", "vocab_size", 32128),
    ("hidden_dim", "d_model", 512),
    ("ffn_dim", "d_ff", 2048),
    ("heads", "num_heads", 8),
    ("head_dim", "d_kv", 64),
    ("encoder_layers", "num_layers", 6),
    ("decoder_layers", "num_decoder_layers", None),
    ("position_buckets", "relative_attention_num_buckets", 32),
    ("max_distance", "relative_attention_max_distance", 128),
    ("norm_epsilon", "layer_norm_epsilon", 1e-6),
    ("start_id", "decoder_start_token_id", 0),
    ("end_id", "eos_token_id", 1),
    ("pad_id", "pad_token_id", 0),
]
ADAPTER_RECORD = "t5_finetune_adapter.json"  # an adapter's folder has no config.json to hold our record
_MODEL_TYPES = ("t5", "mt5", "umt5")
_FIRST_QUERY = "encoder.block.0.layer.0.SelfAttention.q.weight"
# Early conversions, t5-small's among them, hold this table, which no version of Transformers' model now reads.
_NEVER_USED = "decoder.block.0.layer.1.EncDecAttention.relative_attention_bias.weight"


def layer_path(name: str, config: ModelConfig) -> tuple[str, int, int, str]:
    """A layer weight's stack, block, sublayer and module, as Google's code and its ports number and name them."""
    stack, block, part, weight = name.split(".")
    sublayer = {"self": 0, "cross": 1, "ffn": 1 if stack == "encoder" else 2}[part]
    module = {"self": "SelfAttention", "cross": "EncDecAttention", "ffn": "DenseReluDense"}[part]
    kernel = {"gate": "wi_0", "up": "wi_1" if config.gated else "wi", "down": "wo"}.get(weight, weight[0])
    return stack, int(block), sublayer, "layer_norm" if weight == "norm" else f"{module}.{kernel}"


def module_name(name: str, config: ModelConfig) -> str:
    stack, *rest = name.split(".")
    if not rest:
        return {"embedding": "shared", "output": "lm_head"}[name]
    if rest == ["norm"]:
        return f"{stack}.final_layer_norm"
    if rest[-1] == "position_bias":
        block = rest[0] if config.bias_per_layer else 0
        return f"{stack}.block.{block}.layer.0.SelfAttention.relative_attention_bias"
    return "{}.block.{}.layer.{}.{}".format(*layer_path(name, config))


def _naming(config: ModelConfig) -> Naming:
    tables = ("embedding", "output", "position_bias", "norm")  # the others are kernels, which torch transposes
    return {
        name: (f"{module_name(name, config)}.weight", parameter.role not in tables)
        for name, parameter in parameters_of(config).items()
    }


def _read_weights(path: Path) -> Tensors:
    if not path.name.endswith(".index.json"):
        return read_tensors(path) if path.suffix == ".safetensors" else read_torch_file(path)
    stored: Tensors = {}
    with reading(path, "an index of shards"):
        shards = sorted({Path(name).name for name in read_json(path)["weight_map"].values()})
    for shard in shards:
        tensors = _read_weights(path.with_name(shard.removesuffix(".index.json")))
        if twice := set(tensors) & set(stored):
            raise UserError(f"{path.parent} holds {min(twice)} in two shards.")
        stored |= tensors
    return stored


def _without_prefix(stored: Tensors) -> Tensors:
    """DataParallel, Lightning and torch.compile put the names of their wrappers first, such as "module."."""
    prefixes = [name.removesuffix(_FIRST_QUERY) for name in stored if name.endswith(_FIRST_QUERY)]
    if len(prefixes) != 1:
        return stored
    return {name.removeprefix(prefixes[0]): tensor for name, tensor in stored.items()}


def _drop_copies(stored: Tensors, path: Path) -> bool:
    """Leave one name for the embedding. Returns whether the output matrix is tied to it: configs get that wrong."""
    names = ["shared.weight", "encoder.embed_tokens.weight", "decoder.embed_tokens.weight"]
    copies = {name: stored.pop(name) for name in names if name in stored}
    if not copies and "lm_head.weight" not in stored:
        raise UserError(f"{path} lacks the embedding, shared.weight.")
    stored["shared.weight"] = embedding = next(iter(copies.values())) if copies else stored["lm_head.weight"]
    for name, copy in copies.items():
        if copy is not embedding and not np.array_equal(copy, embedding):
            raise UserError(f"{path}: {name} differs from the shared embedding, and T5 has only one.")
    if "lm_head.weight" in stored and np.array_equal(stored["lm_head.weight"], embedding):
        del stored["lm_head.weight"]
    return "lm_head.weight" not in stored


def _config(saved: dict[str, Any], tied: bool, path: Path) -> ModelConfig:
    kind = saved.get("model_type", "t5")
    values = {ours: default if saved.get(theirs) is None else saved[theirs] for ours, theirs, default in _SETTINGS}
    values["decoder_layers"] = values["decoder_layers"] or values["encoder_layers"]
    if isinstance(values["end_id"], list):
        values["end_id"] = values["end_id"][0]
    projection = saved.get("feed_forward_proj", "relu" if kind == "t5" else "gated-gelu")
    activation = saved.get("dense_act_fn") or ("gelu_new" if projection == "gated-gelu" else projection.split("-")[-1])
    activation = _ALIASES.get(activation, activation)
    if activation not in _ACTIVATIONS:
        raise UserError(f"{path} uses the activation {activation}, which is not supported.")
    # Transformers 5 calls every model tied, and records the scale apart. Its mT5 never scales.
    scaled = kind != "mt5" and saved.get("scale_decoder_outputs", saved.get("tie_word_embeddings") is not False)
    values |= {"gated": projection.startswith("gated"), "activation": _ACTIVATIONS[activation]}
    return ModelConfig.model_validate(values | {"tied": tied, "scale_output": scaled, "bias_per_layer": kind == "umt5"})


def our_record(folder: Path) -> dict[str, Any]:
    """What an export adds to config.json. It is empty for any other folder."""
    if (folder / ADAPTER_RECORD).exists():
        return read_json(folder / ADAPTER_RECORD)
    return read_json(folder / "config.json").get("t5_finetune", {}) if (folder / "config.json").exists() else {}


def has_our_tokenizer(folder: Path) -> bool:
    """Whether this is an export whose tokenizer Transformers has not saved anew since."""
    record, names = our_record(folder), {path.name for path in folder.iterdir()}
    if record.get("format_version") == 1:
        return bool(names & {SentencePiece.file_name, WordPiece.file_name})
    is_whole = bool(record) and names >= {OPTIONS_FILE, "tokenizer.json"}
    return is_whole and record.get("tokenizer_checksum") == checksum(folder / "tokenizer.json")


def _read_config(path: Path) -> dict[str, Any]:
    if not path.with_name("config.json").exists():
        raise UserError(f"{path} holds only weights. Put the config.json of the model that it came from beside it.")
    saved = read_json(path.with_name("config.json"))
    if (kind := saved.get("model_type", "t5")) not in _MODEL_TYPES:
        raise UserError(f"{path.parent} holds a {kind} model, and only {', '.join(_MODEL_TYPES)} are read.")
    if saved.get("quantization_config"):
        raise UserError(f"{path.parent} holds a quantized model, which is not read. Use the one that it was made from.")
    if "AutoModelForSeq2SeqLM" in saved.get("auto_map", {}):
        say(f"{path.parent} has model code of its own, which is not run: it is read as Transformers' {kind}.")
    return saved


def read(path: Path, tokenizer: Tokenizer | None) -> Checkpoint:
    """`path` is a file of weights, or an index of shards, beside its config.json."""
    saved = _read_config(path)
    stored = _without_prefix(_read_weights(path))
    if _FIRST_QUERY in stored and not any(name.startswith("decoder.block.") for name in stored):
        raise UserError(f"{path} holds only an encoder, as T5EncoderModel saves it, and cannot generate text.")
    stored.pop(_NEVER_USED, None)
    has_output_matrix = "lm_head.weight" in stored
    tied = _drop_copies(stored, path)
    if not has_output_matrix and saved.get("tie_word_embeddings") is False:
        raise UserError(f"{path} lacks lm_head.weight, though its config says that the output matrix is separate.")
    generation_path = path.with_name("generation_config.json")
    generation = read_json(generation_path) if generation_path.exists() else saved
    with reading(path.with_name("config.json"), "a T5 config"):
        start = {name: generation[name] for name in ["decoder_start_token_id"] if generation.get(name) is not None}
        config = _config(saved | start, tied, path.parent)
    tensors = take_all(stored, _naming(config), config, path)
    if record := saved.get("t5_finetune"):
        settings = parse_settings(record, path.with_name("config.json"))
        return Checkpoint(config, tensors, None, *settings, origin="a Hugging Face export of a t5-finetune model")
    origin = "a Hugging Face model, so Google's function"
    if isinstance(tokenizer, WordPiece) and not tied and config.start_id != tokenizer.start_id:
        # The ports copy bert4keras's tensors unchanged, under mT5's config.
        origin = "a PyTorch port of T5-PEGASUS, so bert4keras's function and the vocabulary's special ids"
        config = config.as_function("bert4keras")
    elif tokenizer and config.end_id != tokenizer.end_id:
        origin += f", and the tokenizer's end id in place of the config's {config.end_id}"
    try:
        decoding = generation_config.read(generation)
    except (UserError, TypeError) as error:
        raise UserError(f"{path.parent} has generation settings that cannot be used: {error}") from error
    return Checkpoint(config, tensors, decoding=decoding, origin=origin)


def write_companions(checkpoint: Checkpoint, folder: Path) -> tuple[Encode | None, dict[str, Any]]:
    """The tokenizer and the generation config. Returns how Transformers will encode a text, and our record."""
    record, encode = dump_settings(checkpoint), None
    if checkpoint.tokenizer:
        encode = write_for_transformers(checkpoint.tokenizer, checkpoint.input.max_source_length, folder)
        record["tokenizer_checksum"] = checksum(folder / "tokenizer.json")
    (folder / "generation_config.json").write_text(json.dumps(generation_config.write(checkpoint)))
    return encode, record


def write(checkpoint: Checkpoint, folder: Path) -> Encode | None:
    """Returns how Transformers will encode a text."""
    config, tensors = checkpoint.config, checkpoint.tensors
    if config.cross_position_bias:
        raise UserError(
            "This model adds a position bias in cross-attention, as bert4keras does. Transformers has no such term, "
            "so the export would be a different model. Fine-tune with --no-cross-position-bias, and export that."
        )
    if not (config.tied and config.scale_output):
        config, tensors = with_output_scale(checkpoint, False)
    encode, record = write_companions(checkpoint, folder)
    activation = next(theirs for theirs, ours in _ACTIVATIONS.items() if ours == config.activation)
    gated_name = "gated-gelu" if activation == "gelu_new" else f"gated-{activation}"
    family = "UMT5" if config.bias_per_layer else "T5"
    saved = {theirs: getattr(config, ours) for ours, theirs, _ in _SETTINGS} | {
        "architectures": [f"{family}ForConditionalGeneration"],
        "model_type": family.lower(),
        "is_encoder_decoder": True,
        "feed_forward_proj": gated_name if config.gated else activation,
        "dense_act_fn": activation,
        "tie_word_embeddings": config.tied,
        "t5_finetune": record,
    }
    write_tensors(give_all(tensors, _naming(config)), folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(saved, indent=2))
    return encode
