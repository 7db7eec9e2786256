"""run.json: what a run was started with. Older forms are brought up to date as they are read."""

import json
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ValidationError

from t5_finetune.errors import UserError
from t5_finetune.files import replace_text

FILE_NAME = "run.json"
FORMAT_VERSION = 2
# Version 1 did not say which settings the user gave. Those that differ from its defaults must have been.
_VERSION_1_DEFAULTS = {
    "model": "google/mt5-small",
    "optimizer": "adamw",
    "learning_rate": 3e-4,
    "warmup_steps": 0,
    "schedule": "constant",
    "weight_decay": 0.0,
    "clip_norm": 1.0,
    "dropout": 0.1,
    "seed": 0,
    "prefix": "",
    "max_source_length": 512,
    "max_target_length": 128,
    "batch_size": 32,
    "best_by": "rougeL",
    "variant": "auto",
    "objective": "pseudo-summary",
}
_VERSION_1_PRETRAINING_DEFAULTS = {"max_source_length": 384, "best_by": "loss"}


class Origin(BaseModel):
    """The model or the tokenizer that a run began from."""

    name: str | None = None  # as it was typed
    path: str | None = None  # absolute, if it was on this disk
    files: str | None = None  # their checksum


class BadLine(BaseModel):
    """The line of a corpus at which a run stopped. The corpus may be mended from there on."""

    file: int
    line: int
    before: str  # a fingerprint of all the rest


class RunRecord(BaseModel):
    format_version: int = FORMAT_VERSION
    settings: dict[str, Any]  # as they applied, defaults included
    given: list[str]  # the names of those that the user gave
    origins: dict[str, Origin]
    data: dict[str, str | None]  # fingerprints of the pairs or of the corpus
    files: str | None = None  # a key of the files, which shows without reading them that they give those pairs
    templates: dict[str, str] = {}  # that the data took over from the model
    tasks: dict[str, dict[str, Any]] = {}  # each validation task's figure, and whether its targets are labels
    bad_line: BadLine | None = None
    finished: bool = False

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        """None if the folder has no run.json of ours."""
        try:
            stored = json.loads((folder / FILE_NAME).read_bytes())
            version = stored["format_version"]
            if version == 1:
                return cls._from_version_1(stored["identity"])
            if version == FORMAT_VERSION:
                return cls.model_validate(stored)
        except (OSError, ValueError, LookupError, TypeError, ValidationError):
            return None
        if "origins" in stored:
            raise UserError(
                f"{folder / FILE_NAME} has format version {version}, and this release reads up to version "
                f"{FORMAT_VERSION}. Upgrade t5-finetune."
            )
        return None

    @classmethod
    def _from_version_1(cls, identity: dict[str, Any]) -> Self:
        settings = dict(identity)
        data = {name: settings.pop(name) for name in identity if name in ("training data", "validation data", "corpus")}
        if settings["best_by"] == "accuracy":
            settings["best_by"] = "token_accuracy"
        defaults = _VERSION_1_DEFAULTS | (_VERSION_1_PRETRAINING_DEFAULTS if "corpus" in data else {})
        origins = {}
        for role in ("model", "tokenizer"):
            name = str(settings[role] or "")
            is_local = name.startswith("the files ")
            origins[role] = Origin(files=name.removeprefix("the files ")) if is_local else Origin(name=settings[role])
        given = [name for name, value in settings.items() if value != defaults.get(name)]
        return cls(settings=settings, given=given, origins=origins, data=data)

    def write(self, folder: Path) -> None:
        path, text = folder / FILE_NAME, json.dumps(self.model_dump(), indent=2, ensure_ascii=False)
        if not path.exists() or path.read_bytes() != text.encode():
            replace_text(path, text)
