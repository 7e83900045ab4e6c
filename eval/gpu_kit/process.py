"""Run a command until a deadline, and leave none of its processes behind."""

import os
import select
import signal
import subprocess
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

import psutil

from eval.gpu_kit import ROOT

_POLL_SECONDS = 0.5


def run_until(
    deadline: float,
    command: Sequence[object],
    environment: dict[str, str],
    relay: Callable[[bytes], None],
) -> int | None:
    """Return its exit code, or None if it is still running at that `time.monotonic()`."""
    process = psutil.Popen(
        list(map(str, command)),
        cwd=ROOT,
        env=environment,
        start_new_session=True,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )
    pipe, descendants, looked_at = process.stdout.fileno(), set(), 0.0
    try:
        while (code := process.poll()) is None and time.monotonic() < deadline:
            if not _relay_some(pipe, relay, _POLL_SECONDS):
                time.sleep(0.05)  # A closed pipe is always ready.
            # Launchers put ranks in sessions of their own, and an orphan has no parent to ask.
            if time.monotonic() - looked_at >= _POLL_SECONDS:
                looked_at = time.monotonic()
                descendants.update(_children(process))
    finally:
        descendants.update(_children(process))
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        for each in descendants:
            with suppress(psutil.Error):
                each.kill()
        with suppress(psutil.TimeoutExpired):  # A process can be stuck inside the GPU's driver.
            process.wait(2)
        while _relay_some(pipe, relay, 0) and time.monotonic() < deadline + 2:
            pass
        process.stdout.close()
    return code


def _children(process: psutil.Process) -> list[psutil.Process]:
    try:
        return process.children(recursive=True)
    except psutil.NoSuchProcess:
        return []


def _relay_some(pipe: int, relay: Callable[[bytes], None], seconds: float) -> bool:
    chunk = os.read(pipe, 2**16) if select.select([pipe], [], [], seconds)[0] else b""
    if chunk:
        relay(chunk)
    return bool(chunk)
