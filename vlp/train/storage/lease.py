"""One job at a time in a run folder.

The holder rewrites a small file every few seconds. File locks alone would not do: some cluster
file systems have none, and others keep the lock of a host that has vanished.
"""

import json
import os
import socket
import threading
import time
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from vlp.errors import InputError, VlpError
from vlp.utils import console

FILE = ".lease"
BEAT_SECONDS = 2.0
STALE_SECONDS = 20.0


def _host() -> str:
    """Identify this host and its container, since containers can share a host name."""
    try:
        return f"{socket.gethostname()} {os.readlink('/proc/self/ns/pid')} {psutil.boot_time():.0f}"
    except OSError:
        return socket.gethostname()


class Lease:
    """A context that holds a run folder, and refuses one that a live job holds."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / FILE
        self._holder: dict[str, Any] = {
            "host": _host(),
            "pid": os.getpid(),
            "started": psutil.Process().create_time(),
            "token": uuid.uuid4().hex,
        }
        self._released = threading.Event()
        self._heart = threading.Thread(target=self._beat, daemon=True)

    def __enter__(self) -> "Lease":
        while True:
            try:
                with self._path.open("x") as file:
                    json.dump(self._holder | {"beat": 0}, file)
                break
            except FileExistsError:
                self._clear_if_dead()
        self._heart.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._released.set()
        self._heart.join()
        if self._is_ours():
            self._path.unlink()

    def check(self) -> None:
        """Raise if another job has taken the folder, as it may while this one is frozen."""
        if not self._is_ours():
            raise VlpError(f"Another job has taken over {self._path.parent}, so this one stops.")

    def _read(self) -> dict[str, Any]:
        try:
            return json.loads(self._path.read_bytes())
        except (OSError, ValueError):
            return {}

    def _is_ours(self) -> bool:
        return self._read().get("token") == self._holder["token"]

    def _beat(self) -> None:
        beat = 0
        while not self._released.wait(BEAT_SECONDS):
            beat += 1
            # Writing in place needs no free space, and the text only ever grows.
            with suppress(OSError), self._path.open("r+") as file:
                if self._holder["token"] in file.read():
                    file.seek(0)
                    json.dump(self._holder | {"beat": beat}, file)

    def _clear_if_dead(self) -> None:
        seen = self._read()
        if not seen:  # It may be between its creation and its first write.
            time.sleep(BEAT_SECONDS)
            seen = self._read()
        if seen and (self._lives_here(seen) if seen.get("host") == _host() else self._beats(seen)):
            host = str(seen.get("host")).partition(" ")[0]
            raise InputError(
                f"Another job is training in {self._path.parent} (process {seen.get('pid')} on "
                f"{host}). Stop it, or choose another run_dir."
            )
        if self._read() == seen:
            self._path.unlink(missing_ok=True)

    @staticmethod
    def _lives_here(holder: dict[str, Any]) -> bool:
        try:
            process = psutil.Process(holder["pid"])
            same = abs(process.create_time() - holder["started"]) < 2
            return same and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    def _beats(self, seen: dict[str, Any]) -> bool:
        """Watch the file for a change, so that the two hosts' clocks need not agree."""
        console.note(
            f"Another host left a lease; waiting up to {STALE_SECONDS:.0f} s for a sign of life"
        )
        deadline = time.monotonic() + STALE_SECONDS
        while time.monotonic() < deadline and self._path.exists():
            time.sleep(0.25)
            if self._read() not in (seen, {}):
                return True
        return False
