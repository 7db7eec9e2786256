"""Hugging Face's folders, in both directions."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from t5_finetune.errors import UserError, reading
from t5_finetune.model.config import ModelConfig
from t5_finetune.model.parameters import parameters_of
from t5_finetune.settings.data import Input
from t5_finetune.settings.decoding import Decoding
from t5_finetune.text.tokenizers.base import Tokenizer
from t5_finetune.text.tokenizers.word_piece import WordPiece
from t5_finetune.weights.checkpoint import Checkpoint, Naming, Tensors, give_all, take_all, with_output_scale
from t5_finetune.weights.native import FORMAT_VERSION, check_version, read_json, read_tensors, write_tensors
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
]
# Early conversions, t5-small's among them, hold this table, which no version of Transformers' model now reads.
_NEVER_USED = "decoder.block.0.layer.1.EncDecAttention.relative_attention_bias.weight"


def layer_path(name: str, config: ModelConfig) -> tuple[str, int, int, str]:
    """A layer weight's stack, block, sublayer and module, as Google's code and its ports number and name them."""
    stack, block, part, weight = name.split(".")
    sublayer = {"self": 0, "cross": 1, "ffn": 1 if stack == "encoder" else 2}[part]
    module = {"self": "SelfAttention", "cross": "EncDecAttention", "ffn": "DenseReluDense"}[part]
    kernel = {"gate": "wi_0", "up": "wi_1" if config.gated else "wi", "down": "wo"}.get(weight, weight[0])
    return stack, int(block), sublayer, "layer_norm" if weight == "norm" else f"{module}.{kernel}"


def _naming(config: ModelConfig) -> Naming:
    naming = {"embedding": ("shared.weight", False), "output": ("lm_head.weight", False)}
    for stack in ("encoder", "decoder"):
        naming[f"{stack}.norm"] = f"{stack}.final_layer_norm.weight", False
        naming[f"{stack}.position_bias"] = (
            f"{stack}.block.0.layer.0.SelfAttention.relative_attention_bias.weight",
            False,
        )
    return {
        name: naming.get(name)
        or ("{}.block.{}.layer.{}.{}.weight".format(*layer_path(name, config)), parameter.role != "norm")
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
    if kind not in ("t5", "mt5"):
        raise UserError(f"{path} holds a {kind} model, and only t5 and mt5 are read.")
    values = {ours: default if saved.get(theirs) is None else saved[theirs] for ours, theirs, default in _SETTINGS}
    values["decoder_layers"] = values["decoder_layers"] or values["encoder_layers"]
    projection = saved.get("feed_forward_proj", "gated-gelu" if kind == "mt5" else "relu")
    activation = saved.get("dense_act_fn") or ("gelu_new" if projection == "gated-gelu" else projection.split("-")[-1])
    activation = _ALIASES.get(activation, activation)
    if activation not in _ACTIVATIONS:
        raise UserError(f"{path} uses the activation {activation}, which is not supported.")
    # Transformers 5 calls every model tied. Its T5 records the scale apart, and its mT5 never scales.
    scaled = saved.get("scale_decoder_outputs", tied and kind == "t5" and saved.get("tie_word_embeddings", True))
    values |= {"gated": projection.startswith("gated"), "activation": _ACTIVATIONS[activation]}
    return ModelConfig.model_validate(values | {"tied": tied, "scale_output": scaled})


def read(path: Path, tokenizer: Tokenizer | None) -> Checkpoint:
    """`path` is one of WEIGHT_FILES, beside its config.json."""
    saved = read_json(path.with_name("config.json"))
    stored = _read_weights(path)
    stored.pop(_NEVER_USED, None)
    tied = _drop_copies(stored, path)
    if tied and saved.get("tie_word_embeddings") is False and not saved.get("t5_finetune"):
        raise UserError(f"{path} lacks lm_head.weight, though its config says that the output matrix is separate.")
    with reading(path.with_name("config.json"), "a T5 config"):
        config = _config(saved, tied, path.parent)
    tensors = take_all(stored, _naming(config), config, path)
    if ours := saved.get("t5_finetune"):
        check_version(ours, path.with_name("config.json"))
        settings = Input.parse(ours["input"]), Decoding.parse(ours["decoding"])
        return Checkpoint(config, tensors, None, *settings, origin="a Hugging Face export of a t5-finetune model")
    if isinstance(tokenizer, WordPiece) and not tied and config.start_id != tokenizer.start_id:
        # The ports copy bert4keras's tensors unchanged, under mT5's config.
        origin = "a PyTorch port of T5-PEGASUS, so bert4keras's function and the vocabulary's special ids"
        return Checkpoint(config.as_function("bert4keras"), tensors, origin=origin)
    return Checkpoint(config, tensors, origin="a Hugging Face model, so Google's function")


def _generation_config(checkpoint: Checkpoint) -> dict[str, Any]:
    decoding, config = checkpoint.decoding, checkpoint.config
    values: dict[str, Any] = {
        "decoder_start_token_id": config.start_id,
        "eos_token_id": config.end_id,
        "pad_token_id": 0,
    }
    values |= {
        "max_new_tokens": decoding.max_length,
        "min_new_tokens": decoding.min_length,
        "num_beams": decoding.beams,
    }
    values |= {"no_repeat_ngram_size": decoding.no_repeat_ngram, "num_return_sequences": decoding.outputs}
    if decoding.beams > 1:
        values["length_penalty"] = decoding.length_penalty
    if decoding.sample:
        values |= {"do_sample": True} | decoding.model_dump(include={"temperature", "top_k", "top_p"})
    if checkpoint.tokenizer:
        values["suppress_tokens"] = np.flatnonzero(checkpoint.tokenizer.unwritten(config.vocab_size)).tolist()
    return values


def write(checkpoint: Checkpoint, folder: Path) -> None:
    from t5_finetune.weights.huggingface_tokenizer import write_tokenizer

    config, tensors = checkpoint.config, checkpoint.tensors
    if config.cross_position_bias:
        raise UserError(
            "This model adds a position bias in cross-attention, as bert4keras does. Transformers has no such term, "
            "so the export would be a different model. Fine-tune with --no-cross-position-bias, and export that."
        )
    if not (config.tied and config.scale_output):
        config, tensors = with_output_scale(checkpoint, False)
    activation = next(theirs for theirs, ours in _ACTIVATIONS.items() if ours == config.activation)
    saved = {theirs: getattr(config, ours) for ours, theirs, _ in _SETTINGS} | {
        "architectures": ["T5ForConditionalGeneration"],
        "model_type": "t5",
        "is_encoder_decoder": True,
        "pad_token_id": 0,
        "feed_forward_proj": "gated-" * config.gated
        + ("gelu" if config.gated and activation == "gelu_new" else activation),
        "dense_act_fn": activation,
        "tie_word_embeddings": config.tied,
        "t5_finetune": {
            "format_version": FORMAT_VERSION,
            "input": checkpoint.input.model_dump(),
            "decoding": checkpoint.decoding.model_dump(),
        },
    }
    write_tensors(give_all(tensors, _naming(config)), folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(saved, indent=2))
    (folder / "generation_config.json").write_text(json.dumps(_generation_config(checkpoint)))
    if checkpoint.tokenizer:
        write_tokenizer(checkpoint.tokenizer, config.vocab_size, checkpoint.input.max_source_length, folder)
