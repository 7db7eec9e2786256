"""Whether a command is that of a stored run.

A setting that the user gives must equal the run's. One that the user has never given keeps the run's value, so a new
default changes no stored run; and a run that is older than a setting counts as having had its default.
"""

import glob
import json
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import xxhash

from t5_finetune.files import sampled_checksum
from t5_finetune.model.config import SIZES
from t5_finetune.runs.record import Origin, RunRecord
from t5_finetune.settings.data import DataFile, Reading
from t5_finetune.settings.decoding import Decoding
from t5_finetune.settings.jobs import Finetune, Pretrain
from t5_finetune.settings.running import Running
from t5_finetune.settings.training import Devices, Memory

Training = Finetune | Pretrain
DEFAULT_HOME = Path("checkpoints")
ORIGINS = ("model", "tokenizer")
# For a setting whose default is not what runs did before it existed.
BEFORE_IT_EXISTED: dict[str, Any] = {"add_characters": False, "balance_batches": False}
# These may change when a run resumes. What data a run reads is known by its fingerprints.
_FREE = {
    *(name for group in (Devices, Memory, Decoding, Reading, Running) for name in group.model_fields),
    *(f"{role}_{side}_column" for role in ("valid", "test") for side in ("source", "target")),
    *("train", "valid", "test", "corpus", "keep_column", "scorer", *ORIGINS),
} - {"batch_size", "best_by"}
_MODEL_FILE = re.compile(r"\.(safetensors|bin|pth?|index|weights|h5|hdf5|model)$|^(vocab.*\.txt|tokenizer\.json)$")


def given_names(settings: Training) -> list[str]:
    return sorted(name for name in settings.model_fields_set if getattr(settings, name) is not None)


def recipe_of(settings: Training) -> dict[str, Any]:
    """The settings that decide what is learned and which model is best."""
    return settings.model_dump(mode="json", include=set(type(settings).model_fields) - _FREE)


def _absolute(data: Any) -> str | None:
    """None for data that cannot be found again: a pipe, or data in memory."""
    if not isinstance(data, str) or data == "-":
        return None
    path = Path(data).expanduser()
    return None if path.exists() and not (path.is_file() or path.is_dir()) else os.path.abspath(path)


def _stored_file(file: DataFile) -> dict[str, Any]:
    return DataFile.given_in(file) | {"path": _absolute(file.path)}


def stored_settings(settings: Training) -> dict[str, Any]:
    """All of them as JSON, with the data's paths made absolute."""
    stored = settings.model_dump(mode="json", exclude={"train", "valid", "test", "corpus", "output"})
    if isinstance(settings, Pretrain):
        paths = [_absolute(name) for name in settings.corpus]
        return stored | {"corpus": paths if all(paths) else [None]}
    return stored | {role: list(map(_stored_file, getattr(settings, role))) for role in ("train", "valid", "test")}


def origin_of(name: str | None) -> Origin:
    """Files are known by their contents too: they may move, and another model may come to stand in their place."""
    if name is None or name in SIZES:
        return Origin(name=name)
    path = Path(name).expanduser()
    found = path.iterdir() if path.is_dir() else [path, *path.parent.glob(f"{glob.escape(path.name)}.*")]
    files = sorted(file for file in found if file.is_file() and _MODEL_FILE.search(file.name))
    if not files and path.is_dir():
        files = sorted(file for pattern in ("*.ckpt", "*.keras") for file in path.glob(pattern) if file.is_file())
    if not files and not path.is_file():
        return Origin(name=name)
    return Origin(name=name, path=os.path.abspath(path), files=sampled_checksum(files or [path]))


def _is_same_origin(before: Origin, now: Origin) -> bool:
    """The same files, or the same name: a run that has a checkpoint needs nothing of what it began from."""
    if before.files and before.files == now.files:
        return True
    if before.name is None and before.files and now.name and not now.files:
        # A version 1 record has no name to compare, so any that can only be a missing path will do.
        may_be_on_the_hub = now.name.count("/") == 1 and not Path(now.name).expanduser().parent.is_dir()
        return not may_be_on_the_hub and now.name not in SIZES
    if now.name is None:
        return before == now
    return now.name == before.name or (before.path is not None and before.path == _absolute(now.name))


def has_changed_in_place(record: RunRecord, settings: Training) -> bool:
    """Whether other files now stand where the run's model or tokenizer stood."""
    found = [(record.origins[role].files, origin_of(getattr(settings, role)).files) for role in ORIGINS]
    return any(before and now and before != now for before, now in found)


def applied_values(record: RunRecord, kind: type[Training]) -> dict[str, Any]:
    """The recipe as the run had it, for every setting that exists today."""
    defaults = recipe_of(kind.parse({}))
    return {name: record.settings.get(name, BEFORE_IT_EXISTED.get(name, value)) for name, value in defaults.items()}


def differences(record: RunRecord, settings: Training) -> list[str]:
    """Why these settings are not the run's."""
    if ("corpus" in record.data) != isinstance(settings, Pretrain):
        return ["one of the two is pretraining and the other fine-tuning"]
    given = given_names(settings)
    before, ever_given = applied_values(record, type(settings)), {*given, *record.given}
    found = [
        f"{name} was {before[name]!r} and is now {value!r}"
        for name, value in recipe_of(settings).items()
        if name in ever_given and value != before[name]
    ]
    for role in ORIGINS:
        # Whoever names the run's folder need not name its model again.
        if role in (given if settings.output else ever_given):
            old, new = record.origins[role], origin_of(getattr(settings, role))
            if not _is_same_origin(old, new):
                found.append(
                    f"{role} was {old.name or ('other files' if old.files else None)!r} and is now {new.name!r}"
                )
    return found


def _as_name(text: str) -> str:
    return re.sub(r"[^\w.-]+", "-", text)


def find_default_folder(settings: Training, data_name: str, has_same_data: Callable[[RunRecord], bool]) -> Path | None:
    """The stored run that this command leads back to. It is known by its record, so its name need not be made again."""
    start = _as_name(f"{Path(settings.model).name}-{data_name}")
    pattern = start if "model" in settings.model_fields_set else f"*{_as_name('-' + data_name)}"
    fitting = {}
    for folder in DEFAULT_HOME.glob(f"{pattern}-{'[0-9a-f]' * 8}"):
        record = RunRecord.read(folder)
        if record is None or differences(record, settings):
            continue
        # Once a run has finished, another model under the same name is meant as the start of another run.
        if not (record.finished and has_changed_in_place(record, settings)):
            fitting[folder] = record

    def rank(folder: Path) -> tuple[bool, int, float]:
        record = fitting[folder]
        decoding = settings.model_dump(include=set(Decoding.model_fields))
        agreeing = sum(record.settings.get(name) == value for name, value in decoding.items())
        return not has_changed_in_place(record, settings), agreeing, folder.stat().st_mtime

    return next((folder for folder in sorted(fitting, key=rank, reverse=True) if has_same_data(fitting[folder])), None)


def new_default_folder(settings: Training, data_name: str, data_key: str) -> Path:
    given = {name: value for name, value in recipe_of(settings).items() if name in given_names(settings)}
    origins = [origin_of(getattr(settings, role)) for role in ORIGINS]
    key = json.dumps([given, [origin.files or origin.name for origin in origins], data_key], sort_keys=True)
    return DEFAULT_HOME / _as_name(f"{Path(settings.model).name}-{data_name}-{xxhash.xxh32_hexdigest(key.encode())}")
