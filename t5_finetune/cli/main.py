"""The t5-finetune command."""

import importlib
import io
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from t5_finetune.cli.commands import COMMANDS
from t5_finetune.cli.flags import parse, suggestion
from t5_finetune.console import say
from t5_finetune.errors import UserError
from t5_finetune.signals import Stopped, stop_at_once


def _overview() -> str:
    rows = "".join(
        f"  {name:18}{str(kind.__doc__).partition('. ')[0].rstrip('.')}\n" for name, (kind, _) in COMMANDS.items()
    )
    return f"usage: t5-finetune COMMAND [flags]\n\n{rows}\nEach command has its own --help."


def _dispatch(arguments: list[str]) -> None:
    for name, (kind, function) in COMMANDS.items():
        words = name.split()
        if arguments[: len(words)] == words:
            settings = parse(f"t5-finetune {name}", kind, arguments[len(words) :])
            module, _, attribute = function.partition(":")
            getattr(importlib.import_module(f"t5_finetune.jobs.{module}"), attribute)(settings)
            return
    if not arguments or {"-h", "--help"} & set(arguments):
        print(_overview())
    else:
        word = " ".join(arguments[: 1 + (arguments[0] == "vocab")])
        raise UserError(f"{word} is not a command.{suggestion(word, list(COMMANDS))} See t5-finetune --help.")


def run(arguments: Sequence[str]) -> int:
    """Run a command, and return its exit code."""
    try:
        with stop_at_once():
            _dispatch(list(arguments))
    except Stopped as stop:
        say("Stopped.")
        return stop.exit_code
    except BrokenPipeError:  # as in `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (UserError, OSError) as error:
        say(f"Error: {error}")
        return 2
    return 0


def main(command: str | None = None) -> NoReturn:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    sys.exit(run([*filter(None, [command]), *sys.argv[1:]]))
