"""An ordered map over worker processes, with bounded memory."""

import gc
import multiprocessing
import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from multiprocessing.connection import wait
from typing import TypeVar

from vlp.errors import VlpError

T = TypeVar("T")
R = TypeVar("R")

# Forking starts at once and asks no `__main__` guard of users' scripts, but is safe on Linux only.
START_METHOD = "fork" if sys.platform == "linux" else "spawn"
if START_METHOD == "fork":
    # A worker that collected its parent's closed process group would wait for ever for its threads.
    os.register_at_fork(after_in_child=gc.freeze)


def cores() -> int:
    """Return the number of cores that this process may use, by its affinity and any CPU quota."""
    import joblib

    return int(joblib.cpu_count())


def ordered_map(
    work: Callable[[T], R], items: Iterable[T], workers: int | None = None
) -> Iterator[R]:
    """Map `work` over items in worker processes, and yield the results in order."""
    workers = workers or cores()
    if workers == 1:
        yield from map(work, items)
        return
    context = multiprocessing.get_context(START_METHOD)
    pool = ProcessPoolExecutor(workers, context, initializer=_start_worker)
    try:
        yield from map_ahead(pool, work, items, 2 * workers)
    except BrokenProcessPool as error:
        raise VlpError(
            "A worker process died, most often for lack of memory. Run again with fewer workers."
        ) from error
    finally:
        pool.shutdown(cancel_futures=True)


def map_ahead(
    pool: Executor, work: Callable[[T], R], items: Iterable[T], ahead: int
) -> Iterator[R]:
    """Map as `pool.map` does, but submit only `ahead` items beyond the one that is awaited."""
    pending: deque[Future[R]] = deque()
    for item in items:
        pending.append(pool.submit(work, item))
        if len(pending) > ahead:
            yield pending.popleft().result()
    while pending:
        yield pending.popleft().result()


def _start_worker() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    # A forked sibling holds the sentinel open, so ask the system too.
    while not wait([parent.sentinel], timeout=0.5) and os.getppid() == parent.pid:
        pass
    os._exit(1)
