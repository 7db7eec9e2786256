"""Work done ahead of its use: in worker processes, or in a thread."""

import multiprocessing
import os
import queue
import signal
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any, TypeVar

from t5_finetune.errors import UserError

Item = TypeVar("Item")
Result = TypeVar("Result")
_function: Any = None  # in a worker


def default_workers() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, 16)


def _start_worker(function: Callable) -> None:
    global _function
    _function = function
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides what Ctrl-C means

    def follow_parent() -> None:
        multiprocessing.parent_process().join()  # type: ignore[union-attr]
        os._exit(1)

    threading.Thread(target=follow_parent, daemon=True).start()


def _work(item: Any) -> Any:
    return _function(item)


def parallel_map(function: Callable[[Item], Result], items: Iterable[Item], workers: int) -> Generator[Result]:
    """`map`, in order, a bounded distance ahead. `function` is sent once to each worker, if there are any."""
    if not workers:
        yield from map(function, items)
        return
    # Forking a process in which TensorFlow or JAX has threads can deadlock.
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), _start_worker, (function,))
    pending: deque[Future] = deque()
    try:
        for item in items:
            pending.append(pool.submit(_work, item))
            if len(pending) > 3 * workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    except BrokenProcessPool:
        raise UserError("A data worker died, perhaps killed for lack of memory. Try fewer --workers.") from None
    finally:
        pool.shutdown(cancel_futures=True)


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
