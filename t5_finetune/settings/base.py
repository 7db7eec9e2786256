"""What all groups of settings have in common."""

import difflib
import os
from collections.abc import Iterable, Mapping
from typing import Any, Self, get_origin

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from t5_finetune.errors import UserError
from t5_finetune.settings.other_names import OUR_NAMES

POSITIONAL: dict[str, Any] = {"json_schema_extra": {"positional": True}}
PYTHON_ONLY: dict[str, Any] = {"json_schema_extra": {"python_only": True}, "exclude": True}


def option(default: Any, description: str, **limits: Any) -> Any:
    return Field(default, description=description, **limits)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def closest(word: str, known: Iterable[str]) -> str | None:
    """The name that `word` is the beginning of, a misspelling of, or Transformers' or PEFT's name for."""
    names = list(known)
    if OUR_NAMES.get(word) in names:
        return OUR_NAMES[word]
    completions = [name for name in names if name.startswith(word)]
    return next(iter(completions or difflib.get_close_matches(word, names, 1, cutoff=0.8)), None)


def _as_typed(value: Any) -> Any:
    """Python's paths, as the strings that a flag would give."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, list | tuple) and any(isinstance(item, os.PathLike) for item in value):
        return [_as_typed(item) for item in value]
    return value


class Settings(BaseModel):
    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True, defer_build=True
    )

    @model_validator(mode="before")
    @classmethod
    def _take_paths_and_single_values(cls, values: Any) -> Any:
        """A setting that repeats also takes one value by itself."""
        if not isinstance(values, dict):
            return values
        values = {name: _as_typed(value) for name, value in values.items()}
        for name, field in cls.model_fields.items():
            if get_origin(field.annotation) is list and name in values:
                if values[name] is None:
                    del values[name]
                elif isinstance(values[name], str | int):
                    values[name] = [values[name]]
        return values

    @classmethod
    def names(cls) -> dict[str, str]:
        """Each setting's name for users, and its field."""
        return {str(field.validation_alias or name): name for name, field in cls.model_fields.items()}

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        for name in values:
            if name not in cls.names():
                meant = closest(name, cls.names())
                hint = f" Did you mean {flag(meant)}?" if meant else ""
                raise UserError(f"{name} is not a setting.{hint}")
        try:
            return cls.model_validate(dict(values))
        except ValidationError as error:
            first = error.errors()[0]
        message = first["msg"].removeprefix("Value error, ")
        if not first["loc"]:
            raise UserError(message)
        name = flag(str(first["loc"][0]))
        if first["type"] == "missing":
            raise UserError(f"{name} is required")
        value = f" {first['input']!s:.80}" if isinstance(first["input"], str | int | float) else ""
        raise UserError(f"{name}{value}: {message}")

    @classmethod
    def given_in(cls, settings: BaseModel) -> dict[str, Any]:
        """The fields of this class that the user set in a wider group of settings."""
        return {name: getattr(settings, name) for name in cls.model_fields if name in settings.model_fields_set}

    @classmethod
    def of(cls, settings: BaseModel) -> Self:
        """The fields of this class that a wider group of settings has."""
        wider = type(settings).model_fields
        return cls.parse({name: getattr(settings, name) for name in cls.model_fields if name in wider})
