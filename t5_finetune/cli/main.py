"""The t5-finetune command."""

import io
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from t5_finetune.cli.flags import parse
from t5_finetune.console import printable, say
from t5_finetune.errors import UserError
from t5_finetune.jobs.catalog import JOBS
from t5_finetune.settings.base import closest
from t5_finetune.signals import Stopped, stop_at_once


def _overview() -> str:
    lines = ["usage: t5-finetune COMMAND [flags]", ""]
    for name, job in JOBS.items():
        first_sentence = str(job.settings.__doc__).partition(". ")[0].rstrip(".")
        lines.append(f"  {name:18}{first_sentence}")
    return "\n".join([*lines, "", "Each command has its own --help."])


def _run_job(name: str, arguments: list[str]) -> int:
    job = JOBS[name]
    settings = parse(f"t5-finetune {name}", job.settings, arguments)
    result = job.run(settings)
    if result is not None and (text := str(result)):
        print(printable(text))
    return getattr(result, "exit_code", 0)


def _dispatch(arguments: list[str]) -> int:
    for name in JOBS:
        words = name.split()
        if arguments[: len(words)] == words:
            return _run_job(name, arguments[len(words) :])
    if not arguments or {"-h", "--help"} & set(arguments):
        print(_overview())
        return 0
    command = " ".join(arguments[:2]) if arguments[0] == "vocab" else arguments[0]
    meant = closest(command, JOBS)
    hint = f" Did you mean {meant}?" if meant else ""
    raise UserError(f"{command} is not a command.{hint} See t5-finetune --help.")


def run(arguments: Sequence[str]) -> int:
    """Run a command, and return its exit code."""
    try:
        with stop_at_once():
            return _dispatch(list(arguments))
    except Stopped as stop:
        say("Stopped.")
        return stop.exit_code
    except BrokenPipeError:  # as in `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (UserError, OSError) as error:
        say(f"Error: {error}")
        return 2


def main(command: str | None = None) -> NoReturn:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    sys.exit(run([command, *sys.argv[1:]] if command else sys.argv[1:]))
