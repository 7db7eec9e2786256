"""Work done ahead of its use: in worker processes, or in a thread."""

import multiprocessing
import os
import queue
import signal
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, TypeVar

from t5_finetune.errors import UserError

Item = TypeVar("Item")
Result = TypeVar("Result")


class WorkerDied(UserError):
    pass


def default_workers() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, 16)


def _serve(connection: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides what Ctrl-C means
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


def parallel_map(function: Callable[[Item], Result], items: Iterable[Item], workers: int) -> Generator[Result]:
    """`map`, in order, a bounded distance ahead. `function` is sent once to each worker, if there are any.

    Each worker has a pipe of its own, which breaks when either end dies. The standard library's pools share one,
    and wait without end for a worker that dies while it starts or while it answers.
    """
    if not workers:
        yield from map(function, items)
        return
    # Forking a process in which TensorFlow or JAX has threads can deadlock.
    context, own, processes = multiprocessing.get_context("spawn"), threading.local(), []

    def ask(item: Item) -> Result:
        try:
            if not hasattr(own, "connection"):
                own.connection, theirs = context.Pipe()
                process = context.Process(target=_serve, args=(theirs,), daemon=True)
                process.start()
                processes.append(process)
                theirs.close()
                own.connection.send(function)
            own.connection.send(item)
            result, error = own.connection.recv()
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
