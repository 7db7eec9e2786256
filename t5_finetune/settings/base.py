"""What all groups of settings share."""

from collections.abc import Mapping
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from t5_finetune.errors import UserError


def option(default: Any, description: str, **limits: Any) -> Any:
    return Field(default, description=description, **limits)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


class Settings(BaseModel):
    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True, defer_build=True
    )

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        try:
            return cls.model_validate(dict(values))
        except ValidationError as error:
            first = error.errors()[0]
            message = first["msg"].removeprefix("Value error, ")
            if first["loc"]:
                name = flag(str(first["loc"][0]))
                special = {"missing": f"{name} is required", "extra_forbidden": f"{name} is not a setting"}
                message = special.get(first["type"], f"{name} {first['input']}: {message}")
            raise UserError(message) from None

    @classmethod
    def given_in(cls, settings: BaseModel) -> dict[str, Any]:
        """The fields of this class that the user set in a wider group of settings."""
        return {name: getattr(settings, name) for name in cls.model_fields if name in settings.model_fields_set}

    @classmethod
    def of(cls, settings: BaseModel) -> Self:
        return cls.parse({name: getattr(settings, name) for name in cls.model_fields})
