"""The t5-finetune command."""

import gc
import io
import json
import os
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NoReturn

from t5_finetune.cli.flags import parse
from t5_finetune.console import printable, say
from t5_finetune.errors import UserError
from t5_finetune.files import json_lines
from t5_finetune.jobs.catalog import JOBS
from t5_finetune.settings.base import closest
from t5_finetune.settings.jobs import Generate, PseudoSummaries
from t5_finetune.signals import Stopped, stop_at_once

if TYPE_CHECKING:
    from t5_finetune.jobs.generate import Predictions


def _overview() -> str:
    lines = ["usage: t5-finetune COMMAND [flags]", ""]
    for name, job in JOBS.items():
        first_sentence = str(job.settings.__doc__).partition(". ")[0].rstrip(".")
        lines.append(f"  {name:18}{first_sentence}")
    return "\n".join([*lines, "", "Each command has its own --help."])


def _print_predictions(rows: list[dict[str, Any]]) -> None:
    """As plain text; or as JSON Lines, if they have columns to carry."""
    for row in rows:
        if set(row) - {"source", "prediction", "predictions"}:
            sys.stdout.write(json_lines([row]))
        else:
            print(*row.get("predictions", [row["prediction"]]), sep="\n")
    sys.stdout.flush()


def _generate(settings: Generate) -> "Predictions":
    """The command reads standard input if it has no other, and prints predictions as they come."""
    if not settings.text and settings.input is None:
        if sys.stdin.isatty():
            say("Type a text a line, then Ctrl-D.")
        settings = settings.model_copy(update={"input": "-"})
    return JOBS["generate"].run(settings, show=_print_predictions)


def _run_job(name: str, arguments: list[str]) -> int:
    job = JOBS[name]
    settings = parse(f"t5-finetune {name}", job.settings, arguments)
    result: Any = _generate(settings) if isinstance(settings, Generate) else job.run(settings)
    if getattr(settings, "as_json", False):
        print(json.dumps(result.as_dict(), indent=2, ensure_ascii=False))
    elif isinstance(settings, PseudoSummaries) and not settings.output:
        for source, target in result.pairs:
            sys.stdout.write(json_lines([{"source": source, "target": target}]))
    elif result is not None and (text := str(result)):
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
    # Importing and tracing make millions of objects that stay. At the default, collecting takes seconds of a start.
    gc.set_threshold(50_000, 20, 100)
    exit_code = run([command, *sys.argv[1:]] if command else sys.argv[1:])
    gc.freeze()  # nor need they be searched for cycles as the process ends
    sys.exit(exit_code)
