"""Our model folder: t5_finetune.json, weights.safetensors and the tokenizer's files."""

import errno
import json
import os
import shutil
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes  # noqa: F401  (teaches NumPy the bfloat16 that safetensors may hold)
import numpy as np
import safetensors.numpy

from t5_finetune.errors import UserError, reading
from t5_finetune.files import checksum
from t5_finetune.model.config import ModelConfig
from t5_finetune.model.parameters import parameters_of
from t5_finetune.settings.data import Input
from t5_finetune.settings.decoding import Decoding
from t5_finetune.text.tokenizers import kinds
from t5_finetune.weights.checkpoint import Checkpoint, Tensors, take_all

# 1 had no tokenizer.json, tokenizer options, padding id, position bias in every layer or adapter.
# 2 always had optimizer state for every row of the embedding.
FORMAT_VERSION = 3
MANIFEST = "t5_finetune.json"
WEIGHTS = "weights.safetensors"
FROZEN = "frozen.safetensors"
FILE_NAMES = frozenset({MANIFEST, WEIGHTS, FROZEN, *kinds.FILE_NAMES})


class Damaged(UserError):
    pass


class FrozenWeights(NamedTuple):
    """A run writes its frozen weights once, beside its model folders, which then hold only what is trained."""

    path: Path
    checksum: str

    @classmethod
    def of(cls, folder: Path) -> "FrozenWeights | None":
        """Those that a checkpoint takes from its run's folder."""
        expected = read_json(folder / MANIFEST).get("frozen_checksum")
        return cls(folder.absolute().parent / FROZEN, expected) if expected else None

    def link_into(self, folder: Path) -> None:
        try:
            os.link(self.path, folder / FROZEN)
        except OSError:  # a file system with no hard links
            shutil.copyfile(self.path, folder / FROZEN)


def read_json(path: Path) -> dict[str, Any]:
    with reading(path, "a JSON object"):
        return dict(json.loads(path.read_bytes()))


def check_version(saved: dict[str, Any], path: object) -> None:
    if saved.get("format_version") not in range(1, FORMAT_VERSION + 1):
        raise UserError(
            f"{path} has format version {saved.get('format_version')}, and this release reads up to version "
            f"{FORMAT_VERSION}. Upgrade t5-finetune."
        )


def dump_settings(checkpoint: Checkpoint) -> dict[str, Any]:
    """What every stored form of our models holds beside the architecture."""
    return {
        "format_version": FORMAT_VERSION,
        "input": checkpoint.input.model_dump(),
        "decoding": checkpoint.decoding.model_dump(),
    }


def parse_settings(saved: dict[str, Any], path: object) -> tuple[Input, Decoding]:
    check_version(saved, path)
    with reading(path, "a model's settings"):
        return Input.parse(saved["input"]), Decoding.parse(saved["decoding"])


def read_tensors(path: Path) -> Tensors:
    with reading(path, "safetensors"):
        return safetensors.numpy.load_file(path)


def write_tensors(tensors: Tensors, path: Path) -> None:
    contiguous = {name: np.asarray(tensor, order="C") for name, tensor in tensors.items()}
    # safetensors makes its file private, so it gets back the mode that any new file would have.
    path.touch()
    mode = path.stat().st_mode
    try:
        safetensors.numpy.save_file(contiguous, path, metadata={"format": "pt"})
    except safetensors.SafetensorError as error:
        raise OSError(errno.EIO, str(error), str(path)) from error
    path.chmod(mode)


def write(checkpoint: Checkpoint, folder: Path, frozen: FrozenWeights | None = None, whole: bool = True) -> None:
    """Files that are already in `folder`, such as the optimizer's state, get a checksum too.

    `frozen` has the tensors that the checkpoint lacks. If the folder is to be `whole` by itself, it is linked in.
    """
    for name, tensor in checkpoint.tensors.items():
        if not np.isfinite(tensor).all():
            raise UserError(f"{name} has overflowed, so the model is not saved. Try a lower --learning-rate.")
    write_tensors(checkpoint.tensors, folder / WEIGHTS)
    if checkpoint.tokenizer:
        checkpoint.tokenizer.save(folder)
    manifest = dump_settings(checkpoint) | {
        "config": checkpoint.config.model_dump(),
        "checksums": {path.name: checksum(path) for path in sorted(folder.iterdir())},
    }
    if frozen and whole:
        frozen.link_into(folder)
        manifest["checksums"][FROZEN] = frozen.checksum
    elif frozen:
        manifest["frozen_checksum"] = frozen.checksum
    (folder / MANIFEST).write_text(json.dumps(manifest, indent=2, ensure_ascii=False), encoding="utf-8")


def verified_manifest(folder: Path, skip: tuple[str, ...] = ()) -> dict[str, Any]:
    try:
        manifest = read_json(folder / MANIFEST)
    except UserError as error:
        raise Damaged(f"{folder} is damaged: {error}") from error
    check_version(manifest, folder / MANIFEST)
    with reading(folder / MANIFEST, "a model's manifest"):
        for name, expected in manifest["checksums"].items():
            path = folder / Path(name).name
            if name not in skip and (not path.is_file() or checksum(path) != expected):
                raise Damaged(f"{folder} is damaged: {name} is missing, or is not as it was written.")
    frozen = FrozenWeights.of(folder)
    if frozen and (not frozen.path.is_file() or checksum(frozen.path) != frozen.checksum):
        raise Damaged(
            f"{folder} holds only the weights that were trained, and {frozen.path}, which has the others, is missing "
            "or is not as it was written. A run's best/ needs no other file."
        )
    return manifest


def read(folder: Path) -> Checkpoint:
    manifest = verified_manifest(folder, skip=("optimizer.safetensors", "state.json"))
    with reading(folder / MANIFEST, "a model's manifest"):
        config = ModelConfig.model_validate(manifest["config"])
    saved = parse_settings(manifest, folder / MANIFEST)
    naming = {name: (name, False) for name in parameters_of(config)}
    stored = read_tensors(folder / WEIGHTS)
    if frozen := FrozenWeights.of(folder):
        stored |= read_tensors(frozen.path)
    elif FROZEN in manifest["checksums"]:
        stored |= read_tensors(folder / FROZEN)
    tensors = take_all(stored, naming, config, folder)
    return Checkpoint(config, tensors, None, *saved, origin="a t5-finetune model")
