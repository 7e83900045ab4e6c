"""Read from a DataLoader's worker processes, and say so when one of them dies.

Left to torch, a death is an exception from a signal handler at any line of the main thread, a
broken socket, or an endless wait for the rest of a message or for a lock that the worker held.
Here a thread does torch's waiting, and the main thread watches the processes.
"""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.connection import wait
from queue import Empty, SimpleQueue
from typing import Any, cast

from torch.utils.data import DataLoader
from torch.utils.data._utils.signal_handling import _remove_worker_pids

from vlp.data.shards import retries
from vlp.errors import Interrupted, VlpError

_POLL_SECONDS = 0.2
_SECONDS_TO_DIE = 2.0  # A worker's socket breaks a moment before its end can be seen.
_SECONDS_AFTER_A_STOP = 5.0
_LIKELY_CAUSES = {"SIGKILL": "for lack of memory", "SIGBUS": "because /dev/shm is full"}


@contextmanager
def reading(loader: DataLoader, is_remote: bool = False) -> Iterator[Iterator[Any]]:
    """Open an iterator over the loader's items, and raise any item that is an exception.

    Workers return their errors, since torch would bury the messages of raised ones. Those
    whose data `is_remote` may be waiting out an outage, so a request to stop ends the wait.
    """
    if not loader.num_workers:
        yield map(_unless_error, loader)
        return
    workers = _Workers(loader, is_remote)
    try:
        yield (_unless_error(workers.next_item()) for _ in range(len(loader)))
    finally:
        workers.stop()


def _unless_error(item: Any) -> Any:
    if isinstance(item, Exception):
        raise item
    return item


class _Workers:
    def __init__(self, loader: DataLoader, is_remote: bool) -> None:
        self._is_remote = is_remote
        self._items = cast(Any, iter(loader))
        _remove_worker_pids(id(self._items))  # torch's SIGCHLD handler now ignores them.
        self._items._worker_pids_set = False
        self._by_sentinel = {process.sentinel: process for process in self._items._workers}
        self._at_rest = True

    def next_item(self) -> Any:
        self._at_rest = False
        answers = SimpleQueue[tuple[Any, Exception | None]]()

        def fetch() -> None:
            try:
                answers.put((next(self._items), None))
            except Exception as error:
                answers.put((None, error))

        threading.Thread(target=fetch, daemon=True).start()
        late = time.monotonic() + _SECONDS_AFTER_A_STOP
        while True:
            self._report_death(within=0)
            try:
                item, error = answers.get(timeout=_POLL_SECONDS)
            except Empty:
                if self._is_remote and retries.stop_requests and time.monotonic() > late:
                    raise Interrupted(
                        "Stopped on request while waiting for shards. The same command resumes."
                    ) from None
                continue
            if error:
                self._report_death(within=_SECONDS_TO_DIE)
                raise error
            self._at_rest = True
            return item

    def stop(self) -> None:
        if self._at_rest and not wait(self._by_sentinel, 0):
            self._items._shutdown_workers()
        # torch's orderly shutdown could wait for a dead worker's lock.
        self._items._shutdown = True
        if pinning_done := getattr(self._items, "_pin_memory_thread_done_event", None):
            pinning_done.set()
        for process in self._by_sentinel.values():
            process.kill()  # torch ends a stuck worker with SIGTERM, which ours ignore.

    def _report_death(self, within: float) -> None:
        for sentinel in wait(self._by_sentinel, within):
            (process := self._by_sentinel[sentinel]).join()
            raise VlpError(
                f"A loader worker died{_how(process.exitcode)}. Run the same command to go on, "
                "if need be with a lower data.workers."
            )


def _how(exit_code: int | None) -> str:
    for name, cause in _LIKELY_CAUSES.items():
        if hasattr(signal, name) and exit_code == -getattr(signal, name):
            return f" of {name}, most often {cause}"
    return f" with exit code {exit_code}" if exit_code else ""
