"""Messages are written with flags. For a caller in Python they are reworded here, to name keywords."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from t5_finetune import console
from t5_finetune.errors import UserError
from t5_finetune.settings import jobs
from t5_finetune.settings.base import Settings

_FLAG = re.compile(
    r"""(?<![\w/'"-])--(?P<name>[a-z][a-z0-9-]*)"""
    r"""(?:\ (?:(?P<literal>'[^']*'|"[^"]*"|-?\d+(?:\.\d+)?(?:e-?\d+)?\b(?!,\d))|(?P<word>[a-z][\w-]*)))?"""
)


def types_of(field: FieldInfo) -> list[object]:
    return [field.annotation, *get_args(field.annotation)]


def choices_of(field: FieldInfo) -> list[str]:
    return [choice for kind in types_of(field) if get_origin(kind) is Literal for choice in get_args(kind)]


@cache
def _fields() -> dict[str, FieldInfo]:
    kinds = [kind for kind in vars(jobs).values() if isinstance(kind, type) and issubclass(kind, Settings)]
    return {name: kind.model_fields[field] for kind in kinds for name, field in kind.names().items()}


def _as_keyword(match: re.Match[str]) -> str:
    name, rest = match["name"].replace("-", "_"), match.string[match.end("name") : match.end()]
    field = _fields().get(name)
    if field is None:
        negated = name.removeprefix("no_")
        return f"{negated}=False{rest}" if negated in _fields() else match[0]
    if bool in types_of(field):
        return f"{name}=True{rest}"
    if match["literal"]:
        return f"{name}={match['literal']}"
    if match["word"] in choices_of(field):
        return f"{name}={match['word']!r}"
    return f"{name}={rest}"


def with_keywords(message: str) -> str:
    """ "Give --beams 4 or --no-header" becomes "Give beams=4 or header=False"."""
    return _FLAG.sub(_as_keyword, message)


@contextmanager
def naming_keywords() -> Iterator[None]:
    """Errors and messages name keywords within this block, or within a function that `@naming_keywords()` marks.

    It belongs on what Python users call, and never on what a command calls.
    """
    token = console.rewording.set(with_keywords)
    try:
        yield
    except UserError as error:
        error.args = (with_keywords(str(error)),)
        raise
    finally:
        console.rewording.reset(token)
