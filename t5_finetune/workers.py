"""Work done beside the main thread: in worker processes, or in a thread."""

import multiprocessing
import os
import queue
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from itertools import islice
from multiprocessing.connection import Connection
from typing import Any, TypeVar

from t5_finetune.errors import UserError

Item = TypeVar("Item")
Result = TypeVar("Result")


class WorkerDied(UserError):
    pass


def batched(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    iterator = iter(items)
    while batch := list(islice(iterator, size)):
        yield batch


def default_workers() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, 16)


def serve(descriptor: int) -> None:
    """A worker's whole life."""
    connection = Connection(descriptor)
    with suppress(EOFError, OSError):  # the parent has finished, or died
        function = connection.recv()
        while True:
            item = connection.recv()
            answer: tuple[Any, Exception | None]
            try:
                answer = function(item), None
            except Exception as error:
                answer = None, error
            connection.send(answer)


def _start_worker() -> tuple[subprocess.Popen, Connection]:
    """A fresh interpreter. Forking a process in which TensorFlow or JAX has threads can deadlock, and the workers
    of `multiprocessing` run the user's script again unless it has a __main__ guard."""
    ours, theirs = multiprocessing.Pipe()
    paths = [str(path) for path in sys.path]
    program = f"import sys; sys.path[:] = {paths!r}; from t5_finetune.workers import serve; serve({theirs.fileno()})"
    with theirs:
        # Outside the terminal's session, so that the parent decides what Ctrl-C means.
        process = subprocess.Popen(
            [sys.executable, "-c", program],
            stdin=subprocess.DEVNULL,
            pass_fds=[theirs.fileno()],
            start_new_session=True,
        )
    return process, ours


def parallel_map(function: Callable[[Item], Result], items: Iterable[Item], workers: int) -> Generator[Result]:
    """`map`, in order, a bounded distance ahead. `function` is sent once to each worker, if there are any.

    Each worker has a pipe of its own, which breaks when either end dies. The standard library's pools share one,
    and wait without end for a worker that dies while it starts or while it answers.
    """
    if not workers:
        yield from map(function, items)
        return
    thread_state = threading.local()
    processes: list[subprocess.Popen] = []

    def ask(item: Item) -> Result:
        try:
            if not hasattr(thread_state, "connection"):
                process, thread_state.connection = _start_worker()
                processes.append(process)
                thread_state.connection.send(function)
            thread_state.connection.send(item)
            result, error = thread_state.connection.recv()
        except (EOFError, OSError):
            raise WorkerDied("A data worker died, perhaps killed for lack of memory. Try fewer --workers.") from None
        if error:
            raise error
        return result

    threads = ThreadPoolExecutor(workers)
    pending: deque[Future] = deque()
    try:
        for item in items:
            pending.append(threads.submit(ask, item))
            if len(pending) > 3 * workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        threads.shutdown(wait=False, cancel_futures=True)
        for process in processes:
            process.kill()
            process.wait()


def prefetch(items: Iterable[Item], depth: int) -> Generator[Item]:
    """Iterate in a thread, up to `depth` items ahead. An error is raised where its item would have come."""
    ready: queue.Queue = queue.Queue(depth)
    closed = threading.Event()

    def produce() -> None:
        try:
            for item in items:
                ready.put((item, None))
                if closed.is_set():
                    return
            ready.put((None, StopIteration()))
        except BaseException as error:
            ready.put((None, error))

    thread = threading.Thread(target=produce, daemon=True)
    thread.start()
    try:
        while True:
            item, error = ready.get()
            if isinstance(error, StopIteration):
                return
            if error:
                raise error
            yield item
    finally:
        closed.set()
        while not ready.empty():
            ready.get()
        thread.join(timeout=10)


class InOrder:
    """Does work in a thread, in the order given. After a failure it does no more, and the next call raises it."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1)
        self._failure: BaseException | None = None

    def _do(self, work: Callable[..., object], arguments: tuple) -> None:
        try:
            if self._failure is None:
                work(*arguments)
        except BaseException as error:
            self._failure = error

    def submit(self, work: Callable[..., object], *arguments: object) -> Future:
        if self._failure:
            raise self._failure
        return self._thread.submit(self._do, work, arguments)

    def wait(self) -> None:
        """Until all that was given is done."""
        self.submit(lambda: None).result()
        if self._failure:
            raise self._failure
