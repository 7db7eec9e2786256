"""Flags and config files to settings."""

import argparse
import difflib
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, NoReturn, get_args, get_origin

from t5_finetune.errors import UserError, reading
from t5_finetune.settings.base import Settings, flag


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See {self.prog} --help.")


def _keys(kind: type[Settings]) -> dict[str, Any]:
    return {str(field.validation_alias or name): (name, field) for name, field in kind.model_fields.items()}


def suggestion(word: str, known: Sequence[str]) -> str:
    close = difflib.get_close_matches(word, known, 1)
    return f" Did you mean {close[0]}?" if close else ""


def _parser(program: str, kind: type[Settings]) -> _Parser:
    parser = _Parser(
        program, f"{program} [flags]", kind.__doc__, allow_abbrev=False, argument_default=argparse.SUPPRESS
    )
    parser.add_argument(
        "--config", action="append", metavar="FILE.toml", help="repeatable; later files win, and flags win over files"
    )
    groups: dict[Any, Any] = {kind.__doc__: parser}
    for key, (name, field) in _keys(kind).items():
        title = next(
            owner for owner in reversed(kind.__mro__) if name in vars(owner).get("__annotations__", {})
        ).__doc__
        group = groups[title] = groups.get(title) or parser.add_argument_group(title)
        types = [field.annotation, *get_args(field.annotation)]
        choices = [choice for option in types if get_origin(option) is Literal for choice in get_args(option)]
        help_ = field.description.replace("%", "%%") + " (required)" * field.is_required()
        if (
            not field.is_required()
            and field.default not in (None, "", [])
            and bool not in types
            and "default" not in help_
        ):
            help_ += f" (default: {field.default})"
        many = get_origin(field.annotation) is list
        if field.json_schema_extra:
            parser.usage = f"{program} [flags] {key.upper()}{' ...' * many}"
            group.add_argument(key, nargs="*" if many else "?", metavar=key.upper(), help=help_)
        elif bool in types:
            group.add_argument(flag(key), action=argparse.BooleanOptionalAction, help=help_)
        else:
            metavar = "|".join(choices) or (
                "N" if int in types else "X" if float in types else key.split("_")[-1].upper()
            )
            group.add_argument(
                flag(key),
                metavar=metavar,
                help=help_,
                nargs="+" if many else None,
                action="extend" if many else "store",
            )
    return parser


def _read_config(path: Path, kind: type[Settings]) -> dict[str, Any]:
    with reading(path, "TOML"):
        values = {key.replace("-", "_"): value for key, value in tomllib.loads(path.read_text("utf-8-sig")).items()}
    keys = _keys(kind)
    for key, value in values.items():
        if key not in keys:
            raise UserError(f"{path}: {key} is not a setting of this command.{suggestion(key, list(keys))}")
        if isinstance(value, str) and get_origin(keys[key][1].annotation) is list:
            values[key] = [value]
    return values


def parse(program: str, kind: type[Settings], arguments: Sequence[str]) -> Settings:
    given, unknown = _parser(program, kind).parse_known_args(arguments)
    if unknown:
        word = unknown[0].partition("=")[0]
        raise UserError(f"{word} is not a flag of {program}.{suggestion(word, [flag(key) for key in _keys(kind)])}")
    flags = vars(given)
    values: dict[str, Any] = {}
    for path in flags.pop("config", []):
        values |= _read_config(Path(path), kind)
    return kind.parse(values | flags)
