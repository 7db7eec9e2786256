"""Flags to settings."""

import argparse
from collections.abc import Sequence
from typing import Any, NoReturn, get_origin

from pydantic.fields import FieldInfo

from t5_finetune.errors import UserError
from t5_finetune.settings.base import POSITIONAL, PYTHON_ONLY, Settings, closest, flag
from t5_finetune.settings.config import Kind, layered
from t5_finetune.settings.keywords import choices_of, types_of


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See {self.prog} --help.")


class _Once(argparse.Action):
    """Refuses a second value, where argparse would keep the last. A switch has a second spelling, --no-NAME."""

    def __call__(self, parser: argparse.ArgumentParser, given: Any, value: Any, spelling: str | None = None) -> None:
        if self.nargs == 0:
            value = spelling == self.option_strings[0]
        if (earlier := getattr(given, self.dest, value)) != value:
            parser.error(f"{self.option_strings[0]} is given twice, as {earlier} and as {value}, and takes one value")
        setattr(given, self.dest, value)


def _help(field: FieldInfo) -> str:
    text = str(field.description).replace("%", "%%")
    if field.is_required():
        return f"{text} (required)"
    if field.default in (None, "", [], ()) or bool in types_of(field) or "default" in text:
        return text
    return f"{text} (default: {field.default})"


def _placeholder(name: str, field: FieldInfo) -> str:
    if choices := choices_of(field):
        return "|".join(choices)
    if int in types_of(field):
        return "N"
    return "X" if float in types_of(field) else name.split("_")[-1].upper()


def _parser(program: str, kind: type[Settings]) -> _Parser:
    parser = _Parser(
        program, f"{program} [flags]", kind.__doc__, allow_abbrev=False, argument_default=argparse.SUPPRESS
    )
    parser.add_argument(
        "--config", action="append", metavar="FILE.toml", help="repeatable; later files win, and flags win over files"
    )
    groups: dict[str | None, Any] = {kind.__doc__: parser}
    for name, field_name in kind.names().items():
        field = kind.model_fields[field_name]
        if field.json_schema_extra == PYTHON_ONLY["json_schema_extra"]:
            continue
        title = next(
            owner.__doc__ for owner in reversed(kind.__mro__) if field_name in getattr(owner, "model_fields", ())
        )
        if title not in groups:
            groups[title] = parser.add_argument_group(title)
        add, repeats = groups[title].add_argument, get_origin(field.annotation) is list
        if field.json_schema_extra == POSITIONAL["json_schema_extra"]:
            parser.usage = f"{program} [flags] {name.upper()}" + (" ..." if repeats else "")
            add(name, nargs="*" if repeats else "?", metavar=name.upper(), help=_help(field))
        elif bool in types_of(field):
            add(flag(name), flag(f"no_{name}"), action=_Once, nargs=0, help=_help(field))
        elif repeats:
            add(flag(name), action="extend", nargs="+", metavar=_placeholder(name, field), help=_help(field))
        else:
            add(flag(name), action=_Once, metavar=_placeholder(name, field), help=_help(field))
    return parser


def parse(program: str, kind: type[Kind], arguments: Sequence[str]) -> Kind:
    given, unknown = _parser(program, kind).parse_known_args(arguments)
    if unknown:
        word = unknown[0].partition("=")[0]
        meant = closest(word.lstrip("-").replace("-", "_"), kind.names())
        hint = f" Did you mean {flag(meant)}?" if meant else ""
        raise UserError(f"{word} is not a flag of {program}.{hint}")
    flags = vars(given)
    return layered(kind, flags.pop("config", []), flags)
