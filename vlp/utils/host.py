"""Leave the program that calls vlp as it was.

Each function of the API runs inside `library_call`. Code below it that changes something for the
whole process says with `undo_later` how to put it back.
"""

import ctypes
import logging
import os
import platform
import random
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from vlp.utils import console

# These are parameters of glibc's mallopt.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3

_lock = threading.RLock()
_running_calls = 0
_undo = ExitStack()
_owns_process = False


def own_process() -> None:
    """Declare that the process is the `vlp` command's, so that there is no host to restore."""
    global _owns_process
    _owns_process = True
    reuse_freed_memory()


def reuse_freed_memory() -> None:
    """Make glibc keep freed blocks, so that the next batch pays no page faults for them.

    This cannot be undone, so it is only for a process that vlp owns.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)  # This is the most that glibc allows.
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def undo_later(undo: Callable[..., object], *arguments: object) -> None:
    """Call `undo(*arguments)` when the library call ends. Outside of one, the change stays."""
    with _lock:
        if _running_calls and not _owns_process:
            _undo.callback(undo, *arguments)


@contextmanager
def library_call() -> Iterator[None]:
    """A context or decorator that restores the process's global state when the work has ended.

    Calls may nest or overlap. The first one records the state, and the last one restores it.
    """
    global _running_calls
    with _lock:
        _running_calls += 1
        if _running_calls == 1 and not _owns_process:
            _record_state()
    try:
        yield
    finally:
        with _lock:
            _running_calls -= 1
            if not _running_calls:
                _undo.close()


@contextmanager
def replaced(owner: object, name: str, value: Any) -> Iterator[None]:
    """Give an attribute another value inside the block."""
    had_own, earlier = name in vars(owner), getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if had_own:
            setattr(owner, name, earlier)
        else:
            delattr(owner, name)


@contextmanager
def environment(**variables: str) -> Iterator[None]:
    """Set environment variables inside the block."""
    earlier = os.environ.copy()
    os.environ.update(variables)
    try:
        yield
    finally:
        _set_environment(earlier)


@contextmanager
def kept_python_generators() -> Iterator[None]:
    """Put Python's global generator back after the block, and NumPy's if that is imported."""
    with ExitStack() as undo:
        undo.callback(random.setstate, random.getstate())
        if numpy := sys.modules.get("numpy"):
            undo.callback(numpy.random.set_state, numpy.random.get_state())
        yield


def _record_state() -> None:
    # This is decided now, because a library that logs to the root logger gives it a handler.
    if not console.logger.hasHandlers():
        _undo.enter_context(console.printing())
    _undo.callback(setattr, logging.root, "handlers", logging.root.handlers.copy())
    _undo.callback(_set_environment, os.environ.copy())
    _undo.enter_context(warnings.catch_warnings())
    _undo.enter_context(kept_python_generators())
    if torch := sys.modules.get("torch"):
        from vlp.utils.devices import kept_generators

        _undo.enter_context(kept_generators())
        _undo.callback(_set_threads, torch, torch.get_num_threads())
        if hasattr(signal, "SIGCHLD"):
            _undo.callback(_set_child_handler, torch, signal.getsignal(signal.SIGCHLD))


def _set_threads(torch: Any, count: int) -> None:
    if torch.get_num_threads() != count:  # Setting it at all would override MKL's own choice.
        torch.set_num_threads(count)


def _set_child_handler(torch: Any, handler: Any) -> None:
    """Take out the handler with which a DataLoader watches its workers, until the next needs it."""
    is_main = threading.current_thread() is threading.main_thread()
    if is_main and handler is not None and signal.getsignal(signal.SIGCHLD) != handler:
        signal.signal(signal.SIGCHLD, handler)
        torch.utils.data._utils.signal_handling._SIGCHLD_handler_set = False


def _set_environment(variables: dict[str, str]) -> None:
    for name in os.environ.keys() - variables.keys():
        del os.environ[name]
    os.environ.update(variables)
