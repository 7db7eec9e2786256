"""The .keras file that Keras writes of our model: its config in both directions, and its weights without Keras."""

import base64
import json
import shutil
import tempfile
import zipfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import h5py

from t5_finetune.errors import UserError, reading
from t5_finetune.model.config import ModelConfig
from t5_finetune.model.parameters import parameters_of
from t5_finetune.text.tokenizers import kinds
from t5_finetune.weights import native
from t5_finetune.weights.checkpoint import Checkpoint, take_all

SUFFIX = ".keras"


def to_config(checkpoint: Checkpoint) -> dict[str, Any]:
    """All but the weights, as JSON."""
    files = kinds.to_files(checkpoint.tokenizer) if checkpoint.tokenizer else {}
    return native.dump_settings(checkpoint) | {
        "config": checkpoint.config.model_dump(),
        "tokenizer": {name: base64.b64encode(data).decode() for name, data in files.items()},
    }


def from_config(saved: dict[str, Any], path: object = "The Keras file") -> Checkpoint:
    """A checkpoint with no tensors."""
    input_settings, decoding = native.parse_settings(saved, path)
    files = saved["tokenizer"] or {}
    if isinstance(files, list):  # version 1 has one file, as its name and contents
        files = dict([files])
    return Checkpoint(
        config=ModelConfig.model_validate(saved["config"]),
        tensors={},
        tokenizer=kinds.from_files({name: base64.b64decode(data) for name, data in files.items()}),
        input=input_settings,
        decoding=decoding,
        origin="a Keras file of a t5-finetune model",
    )


def read_config(path: Path) -> Checkpoint:
    with reading(path, "a Keras file"), zipfile.ZipFile(path) as archive:
        saved = json.loads(archive.read("config.json"))
        if saved["class_name"] != "T5Model":
            raise UserError(f"{path} holds a Keras {saved['class_name']}, and not a model of t5-finetune.")
        return from_config(saved["config"], path)


def read(path: Path) -> Checkpoint:
    checkpoint = read_config(path)
    names = list(parameters_of(checkpoint.config))
    # HDF5 jumps about in its file, and a member of a zip file starts again from its beginning at each jump back.
    with reading(path, "a Keras file"), zipfile.ZipFile(path) as archive, tempfile.TemporaryFile() as unpacked:
        with archive.open("model.weights.h5") as member:
            shutil.copyfileobj(member, unpacked)
        with h5py.File(unpacked) as file:
            stored = {f"vars/{number}": values[()] for number, values in file["vars"].items()}
    naming = {name: (f"vars/{number}", False) for number, name in enumerate(names)}
    return replace(checkpoint, tensors=take_all(stored, naming, checkpoint.config, path))
