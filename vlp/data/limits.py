"""What one sample may hold. Each limit is far above real use, and is checked before the work."""

import os
import threading
from collections.abc import Callable
from typing import Any

MAX_PIXELS = 256_000_000
MAX_FILE_BYTES = 512 * 2**20
MAX_CAPTION_CHARACTERS = 100_000
MAX_JSON_DEPTH = 64

UNREADABLE_FILE = "unreadable file"


class BadSample(Exception):
    """The error for one unusable sample. Samples are counted by `reason`, a short phrase."""

    def __init__(self, reason: str, detail: str = "") -> None:
        super().__init__(reason, detail)
        self.reason = reason
        self.detail = detail

    def __str__(self) -> str:
        return f"{self.reason} ({self.detail})" if self.detail else self.reason


class RaisedLimit:
    """A context in which another library's process-wide limit is at least `least`.

    Threads may share it. The first to enter raises the limit, and the last to leave restores it.
    A limit of None is no limit, and is left alone.
    """

    def __init__(
        self, read: Callable[[], int | None], write: Callable[[Any], object], least: int
    ) -> None:
        self._read = read
        self._write = write
        self._least = least
        self._users = 0
        self._earlier: int | None = None
        self._new_lock()
        if hasattr(os, "register_at_fork"):  # Another thread may hold the lock at a fork.
            os.register_at_fork(after_in_child=self._new_lock)

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._earlier = self._read()
                if self._earlier is not None:
                    self._write(max(self._earlier, self._least))
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._write(self._earlier)

    def _new_lock(self) -> None:
        self._lock = threading.Lock()


def file_too_large() -> BadSample:
    """Return the error for a file past `MAX_FILE_BYTES`."""
    return BadSample("file too large", f"the limit is {MAX_FILE_BYTES:,} bytes")


def caption_too_long() -> BadSample:
    """Return the error for a caption past `MAX_CAPTION_CHARACTERS`."""
    return BadSample("caption too long", f"the limit is {MAX_CAPTION_CHARACTERS:,} characters")


def check_caption(text: str) -> None:
    """Raise `BadSample` if a caption is too long to be one."""
    if len(text) > MAX_CAPTION_CHARACTERS:
        raise caption_too_long()


def check_depth(value: object, room: int = MAX_JSON_DEPTH) -> None:
    """Raise `BadSample` if a JSON value is nested more than `room` levels deep."""
    if isinstance(value, dict | list):
        if room == 0:
            raise BadSample("JSON too deep", f"the limit is {MAX_JSON_DEPTH} levels")
        for item in value.values() if isinstance(value, dict) else value:
            if not isinstance(item, str):
                check_depth(item, room - 1)
