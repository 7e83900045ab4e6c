"""Real commands that take turns: one runs while the others are paused, so drift hits all alike.

Each writes a line every few steps, and is paused as soon as that line is seen. Its workers are
paused with it, so all the work that a side does falls in its own turns.
"""

import os
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
import torch
from measure import Skipped

# Looking more often would take time from the sides. A turn's overrun is the next one's head start.
_POLL_SECONDS, _PATIENCE = 0.02, 1800


class Side:
    def __init__(
        self,
        command: Sequence[object],
        output: Path,
        mark: str,
        marked: Path | None = None,
        environment: dict[str, str] | None = None,
    ) -> None:
        """`mark` stands once in each of those lines, which go to `marked` or else to `output`."""
        self.command, self.environment = list(map(str, command)), os.environ | (environment or {})
        self.output, self.mark, self.marked = output, mark, marked or output
        self.seconds: list[float] = []
        self.peak_mb, self._lines = 0.0, 0

    def start(self, stack: ExitStack) -> None:
        output = stack.enter_context(self.output.open("w"))
        self.process = psutil.Popen(
            self.command, stdout=output, stderr=subprocess.STDOUT, env=self.environment
        )
        stack.callback(self.stop)

    def stop(self) -> None:
        self._each(psutil.Process.kill)
        self.process.wait()

    def pause(self) -> None:
        """Pause a side that has run unwatched. The lines that it wrote count as seen."""
        self._each(psutil.Process.suspend)
        text = self.marked.read_text(errors="replace") if self.marked.exists() else ""
        self._lines = text.count(self.mark)

    def resume(self) -> None:
        self._each(psutil.Process.resume)

    def run_until(self, text: str, count: int = 1, path: Path | None = None) -> float:
        """Seconds until `text` stands so many times in the output."""
        path, started, size = path or self.output, time.perf_counter(), 0
        self.resume()
        while time.perf_counter() - started < _PATIENCE:
            has_ended = self.process.poll() is not None
            if path.exists() and size != (size := path.stat().st_size):
                if path.read_text(errors="replace").count(text) >= count:
                    self._each(psutil.Process.suspend)
                    return time.perf_counter() - started
            elif has_ended:
                break
            time.sleep(_POLL_SECONDS)
        raise RuntimeError(f"{self.command} stopped:\n{self.output.read_text()[-3000:]}")

    def advance(self, lines: int) -> float:
        self._lines += lines
        return self.run_until(self.mark, self._lines, self.marked)

    def note_memory(self) -> None:
        """The process's own peak, and what its workers hold beside it."""
        with suppress(psutil.Error, OSError, StopIteration):  # it may have ended
            status = Path(f"/proc/{self.process.pid}/status").read_text().splitlines()
            own = next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) * 1024
            workers = sum(each.memory_full_info().uss for each in self.process.children(True))
            self.peak_mb = max(self.peak_mb, (own + workers) / 1e6)

    def _each(self, action: Callable[[psutil.Process], object]) -> None:
        with suppress(psutil.NoSuchProcess):
            for process in [self.process, *self.process.children(recursive=True)]:
                with suppress(psutil.NoSuchProcess):
                    action(process)


@contextmanager
def running() -> Iterator[ExitStack]:
    if not Path("/proc/self/status").exists():
        raise Skipped("commands take turns on Linux only")
    with ExitStack() as stack:
        yield stack


def take_turns(sides: Sequence[Side], warm_up: int, turns: int, lines: int) -> None:
    """Fills in each side's `seconds` and `peak_mb`; on a GPU, that is the device's memory."""
    with running() as stack:
        for side in sides:
            before = _gpu_megabytes()
            side.start(stack)
            side.advance(warm_up)
            side.peak_mb = _gpu_megabytes() - before
        for _ in range(turns):
            for side in sides:
                side.seconds.append(side.advance(lines))
        for side in sides if not torch.cuda.is_available() else ():
            side.note_memory()


def stop_and_note_memory(side: Side) -> None:
    """On a GPU, a side's memory is what its end sets free, since others share the device."""
    side.note_memory()
    before = _gpu_megabytes()
    side.stop()
    if torch.cuda.is_available():
        time.sleep(1)  # The driver frees it once the forked workers have gone too.
        side.peak_mb = before - _gpu_megabytes()


def _gpu_megabytes() -> float:
    free, total = torch.cuda.mem_get_info() if torch.cuda.is_available() else (0, 0)
    return (total - free) / 1e6
