"""Ctrl-C and SIGTERM: at once by default, or when the work in hand is safe."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any


class Stopped(KeyboardInterrupt):
    def __init__(self, number: int) -> None:
        self.exit_code = 128 + number


@contextmanager
def _handled_by(handler: Callable[[int, Any], None]) -> Iterator[None]:
    # Python gives signals to the main thread alone, and cannot put back a handler that it did not install.
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, handler) for number in numbers if signal.getsignal(number) is not None}
    try:
        yield
    finally:
        for number, previous in before.items():
            signal.signal(number, previous)


def stop_at_once() -> AbstractContextManager:
    def stop(number: int, frame: Any) -> None:
        raise Stopped(number)

    return _handled_by(stop)


@contextmanager
def stop_afterwards() -> Iterator[list[int]]:
    """Yield the signals received so far; the first one takes effect when the block ends.

    A repeat changes nothing: launchers such as `uv run` pass on a signal that the terminal has already sent.
    """
    received: list[int] = []
    with _handled_by(lambda number, frame: received.append(number)):
        yield received
    if received:
        raise Stopped(received[0])
