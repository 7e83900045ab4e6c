"""Notes, warnings and progress, through the logger "vlp".

In a program that has not set up `logging` they go to stderr, so that stdout holds results alone.
"""

import logging
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import TYPE_CHECKING

from vlp.errors import redacted

if TYPE_CHECKING:
    from rich import progress as bars

SECONDS_BETWEEN_LOG_LINES = 15.0

logger = logging.getLogger("vlp")


class _Printer(logging.Handler):
    """A handler that writes to whatever `sys.stderr` is at that moment."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        print(prefix + record.getMessage(), file=sys.stderr, flush=True)


@contextmanager
def printing() -> Iterator[None]:
    """Print every message of the block on stderr, however `logging` is set up."""
    handlers, level, propagate = logger.handlers, logger.level, logger.propagate
    logger.handlers, logger.propagate = [_Printer()], False
    logger.setLevel(level or logging.INFO)
    try:
        yield
    finally:
        logger.handlers, logger.propagate = handlers, propagate
        logger.setLevel(level)


def _is_leader() -> bool:
    return os.environ.get("RANK", "0") == "0"


def printable(text: str) -> str:
    """Spell out the control characters of users' text, so that it cannot steer a terminal."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def note(message: str, any_rank: bool = False) -> None:
    """Log a message at INFO. Only rank 0 does, unless `any_rank` says that it does not know."""
    _log(logging.INFO, message, any_rank)


def warn(message: str, any_rank: bool = False) -> None:
    """Log a message at WARNING, on the same ranks as `note`."""
    _log(logging.WARNING, message, any_rank)


def _log(level: int, message: str, any_rank: bool) -> None:
    if not (any_rank or _is_leader()):
        return
    message = printable(redacted(message))
    if logger.hasHandlers():
        logger.log(level, message)
    elif level >= logger.level:
        _Printer().emit(logging.makeLogRecord({"levelno": level, "msg": message}))


def size_text(count: float) -> str:
    """Write a number of bytes in the unit that suits it."""
    for unit in ("bytes", "kB", "MB", "GB"):
        if count < 1000:
            return f"{count:.0f} {unit}" if unit == "bytes" else f"{count:.1f} {unit}"
        count /= 1000
    return f"{count:.1f} TB"


def rate_text(rate: float) -> str:
    """Write a rate as a whole number, or with two significant digits where it is below 10."""
    return f"{rate:,.0f}" if rate >= 10 else f"{rate:.2g}"


def time_text(seconds: float) -> str:
    """Write a duration as hours, minutes and seconds."""
    return str(timedelta(seconds=round(seconds)))


class Progress:
    """A progress bar on a terminal, and a log line now and then anywhere else."""

    def __init__(self, label: str, total: int | None, done: int, bar: "bars.Progress") -> None:
        self.label, self.total, self.done = label, total, done
        self._bar = bar
        self._task = bar.add_task(label, total=total, completed=done, detail="")
        self._first = done
        self._started = self._logged = self._drawn = time.monotonic()

    def advance(self, count: int = 1, detail: str = "") -> None:
        """Count finished items. `detail` is shown beside the count."""
        self.done += count
        now = time.monotonic()
        if self._bar.disable:
            if now - self._logged >= SECONDS_BETWEEN_LOG_LINES:
                self._logged = now
                note(f"{self.label}  {self._status(now, detail)}")
        elif now - self._drawn >= 0.1 or self.done == self.total:
            self._drawn = now
            status = self._status(now, detail)
            self._bar.update(self._task, completed=self.done, detail=status, refresh=True)

    def _status(self, now: float, detail: str) -> str:
        if self.total is None:
            return f"{self.done:,}  {detail}"
        left = (now - self._started) / max(1, self.done - self._first) * (self.total - self.done)
        parts = (f"{self.done:,}/{self.total:,}", detail, f"{time_text(left)} left")
        return "  ".join(filter(None, parts))


@contextmanager
def progress(label: str, total: int | None, done: int = 0) -> Iterator[Progress]:
    """Show the progress of a block that has `total` items, of which `done` are finished."""
    # Importing rich draws from Python's global generator, which a library call then restores.
    from rich import progress as bars
    from rich.console import Console

    bar = bars.Progress(
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(bar_width=20),
        bars.TextColumn("{task.fields[detail]}", markup=False),
        console=Console(stderr=True),
        disable=not (_is_leader() and sys.stderr.isatty()),
        auto_refresh=False,  # a drawing thread could hold a lock when a worker is forked
        transient=True,
        redirect_stdout=False,
    )
    if bar.disable:
        yield Progress(label, total, done, bar)
    else:
        with bar:
            yield Progress(label, total, done, bar)
