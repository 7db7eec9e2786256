"""PEFT's folders of LoRA adapters, in both directions."""

import json
import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from t5_finetune.errors import UserError, reading
from t5_finetune.model.config import Adapter, ModelConfig
from t5_finetune.model.parameters import ADAPTER_ROLES, KERNEL_ROLES, parameters_of
from t5_finetune.weights import huggingface
from t5_finetune.weights.adapter import with_new_rows_merged
from t5_finetune.weights.checkpoint import Checkpoint, Naming, Tensors, give_all, take_all
from t5_finetune.weights.exported_tokenizers import Encode
from t5_finetune.weights.native import parse_settings, read_json, read_tensors, write_tensors
from t5_finetune.weights.torch_file import read_torch_file

CONFIG = "adapter_config.json"
WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")
_PREFIX = "base_model.model."
# With any of these, PEFT computes something other than W + (alpha / rank) * BA on the kernels.
_OTHER_METHODS = (
    "use_dora rank_pattern alpha_pattern lora_bias layer_replication trainable_token_indices alora_invocation_tokens "
    "use_qalora target_parameters use_bdlora arrow_config kasa_config monteclora_config"
)
# Other ways to start an adapter, such as PiSSA, also change the base model.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")
_MATRICES = {
    "embedding": ("shared.weight", "encoder.embed_tokens.weight", "decoder.embed_tokens.weight"),
    "output": ("lm_head.weight",),
}


def has_adapter(folder: Path) -> bool:
    return (folder / CONFIG).exists()


def base_of(folder: Path) -> str | None:
    """The name of an adapter's base model, unless that lies in the same folder."""
    if any((folder / name).exists() for name in huggingface.WEIGHT_FILES):
        return None
    if not (name := read_json(folder / CONFIG).get("base_model_name_or_path")):
        raise UserError(
            f"{folder} holds only a PEFT adapter, which names no base model. Put that model's files beside it."
        )
    return str(name)


def _naming(kernels: tuple[str, ...], config: ModelConfig) -> Naming:
    return {
        f"{name}.lora_{half}": (f"{huggingface.module_name(name, config)}.lora_{half.upper()}.weight", True)
        for name in kernels
        for half in "ab"
    }


def _check_is_plain_lora(saved: dict[str, Any], folder: Path) -> None:
    others = [name for name in _OTHER_METHODS.split() if saved.get(name)]
    if saved.get("peft_type", "LORA") != "LORA":
        others = [saved["peft_type"]]
    elif saved.get("init_lora_weights", True) not in _PLAIN_STARTS:
        others = [saved["init_lora_weights"]]
    if others:
        raise UserError(
            f"The PEFT adapter in {folder} uses {others[0]}, and only plain LoRA is read. Merge it into its base model "
            "with PEFT's merge_and_unload(), and save that."
        )


def _stored_tensors(folder: Path) -> Tensors:
    path = next((folder / name for name in WEIGHT_FILES if (folder / name).exists()), None)
    if path is None:
        raise UserError(f"{folder} has a PEFT adapter's config, and lacks its weights, {WEIGHT_FILES[0]}.")
    stored = read_tensors(path) if path.suffix == ".safetensors" else read_torch_file(path)
    return {name.removeprefix(_PREFIX): tensor for name, tensor in stored.items()}


def _with_matrices(base: Checkpoint, stored: Tensors, folder: Path) -> Checkpoint:
    """An adapter brings a whole embedding and output matrix if they were trained, or have grown."""
    found = {}
    for name, their_names in _MATRICES.items():
        copies = [stored.pop(theirs) for theirs in their_names if theirs in stored]
        if any(not np.array_equal(copy, copies[0]) for copy in copies[1:]):
            raise UserError(f"The PEFT adapter in {folder} has embeddings that differ, and T5 has only one.")
        if copies:
            found[name] = np.ascontiguousarray(copies[0], np.float32)
    if not found:
        return base
    tensors = base.tensors | found
    if base.config.tied and np.array_equal(tensors["embedding"], found.get("output", tensors["embedding"])):
        tensors.pop("output", None)
    config = base.config.changed(vocab_size=len(tensors["embedding"]), tied="output" not in tensors)
    return replace(base, config=config, tensors=tensors, transformers_name=None)


def read(folder: Path, base: Checkpoint) -> Checkpoint:
    """The adapter in `folder` on its base model."""
    saved = read_json(folder / CONFIG)
    _check_is_plain_lora(saved, folder)
    stored = _stored_tensors(folder)
    checkpoint = _with_matrices(base, stored, folder)
    kernels = tuple(
        name
        for name, parameter in parameters_of(base.config).items()
        if parameter.role in KERNEL_ROLES and f"{huggingface.module_name(name, base.config)}.lora_A.weight" in stored
    )
    with reading(folder / CONFIG, "a PEFT adapter's config"):
        rank, alpha = saved.get("r", 8), saved.get("lora_alpha", 8)
        adapter = Adapter(
            rank=rank,
            alpha=alpha * math.sqrt(rank) if saved.get("use_rslora") else alpha,
            kernels=kernels,
            base=checkpoint.transformers_name,
        )
    config = checkpoint.config.changed(adapter=adapter)
    naming = {name: (name, False) for name in checkpoint.tensors} | dict(_naming(kernels, config))
    tensors = take_all(checkpoint.tensors | stored, naming, config, folder)
    checkpoint = replace(checkpoint, config=config, tensors=tensors, origin=f"a PEFT adapter on {base.origin}")
    if record := huggingface.our_record(folder):
        input_settings, decoding = parse_settings(record, folder)
        checkpoint = replace(checkpoint, input=input_settings, decoding=decoding)
    return checkpoint


def _is_at_hand(base: str | None) -> bool:
    """A Hub name is taken to be, and a folder must still exist."""
    return base is not None and (not Path(base).is_absolute() or Path(base).exists())


def write(checkpoint: Checkpoint, folder: Path, final_path: Path) -> tuple[Encode | None, bool]:
    """Returns how Transformers will encode a text, and whether the base model had to be written beside the adapter."""
    checkpoint = with_new_rows_merged(checkpoint)
    config, adapter = checkpoint.config, checkpoint.config.adapter
    if adapter is None:
        raise UserError("This model has no LoRA adapter. Train one with --lora-rank, or use --format huggingface.")
    stored = give_all(checkpoint.tensors, _naming(adapter.kernels, config))
    writes_base = not _is_at_hand(adapter.base)
    if writes_base:
        parameters = parameters_of(config)
        tensors = {name: t for name, t in checkpoint.tensors.items() if parameters[name].role not in ADAPTER_ROLES}
        encode = huggingface.write(replace(checkpoint, config=config.changed(adapter=None), tensors=tensors), folder)
    else:
        encode, record = huggingface.write_companions(checkpoint, folder)
        (folder / huggingface.ADAPTER_RECORD).write_text(json.dumps(record, indent=2))
    write_tensors({_PREFIX + name: tensor for name, tensor in stored.items()}, folder / WEIGHT_FILES[0])
    saved = {
        "peft_type": "LORA",
        "task_type": "SEQ_2_SEQ_LM",
        "base_model_name_or_path": str(final_path.resolve()) if writes_base else adapter.base,
        "r": adapter.rank,
        "lora_alpha": adapter.alpha,
        "target_modules": [huggingface.module_name(name, config) for name in adapter.kernels],
        "inference_mode": True,
    }
    (folder / CONFIG).write_text(json.dumps(saved, indent=2))
    return encode, writes_base
