"""Several machines, described by TF_CONFIG on both engines.

Every worker holds the whole model and joins the all-reduce. The first is the chief, which alone validates and
writes. Beside the all-reduce, workers talk through the key-value store of the framework's coordination service.
"""

import base64
import json
import os
import signal
import threading
import time
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from itertools import count, islice
from types import TracebackType
from typing import NoReturn, Self, TypeVar

from t5_finetune.console import excerpt, say
from t5_finetune.errors import UserError, reading
from t5_finetune.signals import Stopped

Item = TypeVar("Item")
JOIN_SECONDS = 600
_BEAT_SECONDS = 1
_SILENT_SECONDS = 60


def described() -> tuple[list[str], int]:
    """The workers' addresses, and which of them this process is. Fewer than two means no cluster."""
    with reading("TF_CONFIG", '{"cluster": {"worker": ["host:port", ...]}, "task": {"type": "worker", "index": 0}}'):
        config = json.loads(os.environ.get("TF_CONFIG") or "{}")
        if not config.get("cluster"):
            return [], 0
        chief, workers, task = config["cluster"].get("chief", []), config["cluster"].get("worker", []), config["task"]
        addresses = [*chief, *workers]
        return addresses, addresses.index({"chief": chief, "worker": workers}[task["type"]][task["index"]])


class Cluster(ABC):
    """As a context, it ends this process together with the other workers, whatever happens to any of them."""

    def __init__(self, size: int, index: int) -> None:
        self.size, self.index = size, index
        self._leaving = False
        self._maps, self._gathers = count(), count()
        self._watcher = threading.Thread(target=self._watch, daemon=True)
        self._watcher.start()

    @abstractmethod
    def _set(self, key: str, value: str) -> None: ...

    @abstractmethod
    def _take(self, key: str) -> str | None:
        """Remove and return a value, or None if there is none yet."""

    def send(self, topic: str, data: bytes, to: Iterable[int] | None = None) -> None:
        """To the other workers. A topic is used once."""
        for worker in set(range(self.size) if to is None else to) - {self.index}:
            self._set(f"t5-{worker}-{topic}", "." + base64.b64encode(data).decode())

    def poll(self, topic: str) -> bytes | None:
        value = self._take(f"t5-{self.index}-{topic}")
        return None if value is None else base64.b64decode(value[1:])

    def receive(self, topic: str) -> bytes:
        while (data := self.poll(topic)) is None:
            if self._leaving and threading.current_thread() is not threading.main_thread():
                raise SystemExit  # a thread that read ahead of the run's end
            time.sleep(0.005)
        return data

    def gather(self, data: bytes) -> list[bytes]:
        """Every worker's `data`, once all have called this."""
        return self._exchange(f"gather{next(self._gathers)}", data)

    def _exchange(self, topic: str, data: bytes) -> list[bytes]:
        self.send(f"{topic}-{self.index}", data)
        return [data if worker == self.index else self.receive(f"{topic}-{worker}") for worker in range(self.size)]

    def share(self, work: Callable[[Iterable[Item]], Iterator[bytes]], items: Iterable[Item]) -> Iterator[bytes]:
        """work(items), where every worker sees the same items, does every n-th, and gets the others' results."""
        topic = f"map{next(self._maps)}"
        # A whole turn's items are drawn before any of its results is given, as they would be without sharing.
        remaining = iter(items)
        turns = iter(lambda: list(islice(remaining, self.size)), [])
        results = work(turn[self.index] for turn in turns if self.index < len(turn))
        for turn in count():
            # A result is never empty, so an empty one marks the end.
            for result in self._exchange(f"{topic}-{turn}", next(results, b"")):
                if not result:
                    return
                yield result

    def _watch(self) -> None:
        """A collective waits for a dead worker without end, so the chief and the others listen for each other."""
        peers = range(1, self.size) if self.index == 0 else [0]
        heard = dict.fromkeys(peers, (0, time.monotonic()))
        try:
            for beat in count():
                if self._leaving:
                    return
                self.send(f"beat-{self.index}-{beat}", b"", peers)
                time.sleep(_BEAT_SECONDS)
                for peer in peers:
                    if self.poll(f"stop-{peer}") is not None:
                        os.kill(os.getpid(), signal.SIGTERM)
                    while self.poll(f"beat-{peer}-{heard[peer][0]}") is not None:
                        heard[peer] = heard[peer][0] + 1, time.monotonic()
                    if time.monotonic() - heard[peer][1] > _SILENT_SECONDS:
                        self._lost(f"worker {peer} has been silent for {_SILENT_SECONDS} seconds")
        except Exception as error:  # each framework has its own kinds for a broken connection
            self._lost(str(error))

    def ask_chief_to_stop(self) -> None:
        self.send(f"stop-{self.index}", b"", [0])

    def _end(self, message: str, code: int) -> NoReturn:
        say(message)
        os._exit(code)  # an orderly exit would wait for the other workers

    def _lost(self, cause: str) -> NoReturn:
        self._end(f"Error: lost another worker ({excerpt(cause, 160)}). To go on, start every worker again.", 2)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        if error is None:
            self.gather(b"")
            self._leaving = True
            self._watcher.join()
            self.gather(b"")  # no watcher is still using the store, which ends with the chief
        elif isinstance(error, Stopped):
            self._end("Stopped.", error.exit_code)
        elif isinstance(error, UserError | OSError):
            self._end(f"Error: {error}", 2)
        elif type(error).__module__.startswith(("tensorflow", "jax")) or "Gloo" in str(error):
            self._lost(str(error))
        else:
            self._end("".join(traceback.format_exception(error)), 1)


def chiefs_word(cluster: Cluster | None, decision: bool) -> bool:
    """The chief's `decision`, for all workers to go by."""
    return cluster.gather(b"%d" % decision)[0] == b"1" if cluster else decision
