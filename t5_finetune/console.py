"""Messages and progress bars. They go to standard error, which leaves standard output to results."""

import re
import time
from collections.abc import Callable
from contextvars import ContextVar
from types import TracebackType
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

_console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True, force_jupyter=False)
_PLAIN_LINE_SECONDS = 30
rewording: ContextVar[Callable[[str], str]] = ContextVar("rewording", default=str)


def printable(text: str) -> str:
    """Messages quote users' data, whose escape sequences must not drive the terminal."""
    return re.sub("[\0-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", "\ufffd", text)


def say(message: str) -> None:
    _console.print(printable(rewording.get()(message)))


def excerpt(text: str, width: int = 100) -> str:
    line = " ".join(text[: 4 * width].split())
    return line if len(line) <= width else line[: width - 1] + "…"


def clock(seconds: float) -> str:
    minutes, second = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{second:02}"


class Bar:
    """A live bar on a terminal, and a plain line now and then in a log file."""

    def __init__(self, title: str) -> None:
        self._title = title
        self._progress = Progress(
            TextColumn(title),
            BarColumn(bar_width=20),
            TextColumn("{task.description}", markup=False),
            console=_console,
            disable=not _console.is_terminal,
            redirect_stdout=False,
            transient=True,
        )
        self._task = self._progress.add_task("starting", total=1)
        self._first: tuple[float, float] | None = None
        self._printed = 0.0

    def __enter__(self) -> Self:
        self._progress.start()
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        if _console.is_terminal:
            self._progress.stop()

    def show(self, fraction: float, text: str) -> None:
        now = time.monotonic()
        # The pace is taken from the first report on, so that compiling does not count.
        since, start = self._first = self._first or (now, fraction)
        if fraction > start:
            text += f"  {clock((now - since) * (1 - fraction) / (fraction - start))} left"
        self._progress.update(self._task, completed=fraction, description=text)
        if not _console.is_terminal and now - self._printed > _PLAIN_LINE_SECONDS:
            self._printed = now
            say(f"{self._title} {fraction:4.0%}  {text}")
