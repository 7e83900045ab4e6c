"""Timing in turns, and peak memory in a process of its own."""

import multiprocessing
import re
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from vlp.data.parallel import cores

T = TypeVar("T")


class Skipped(Exception):
    """This row cannot be measured here."""


@dataclass(frozen=True)
class Settings:
    data: Path | None
    quick: bool


@dataclass(frozen=True)
class Row:
    name: str
    against: str
    unit: str
    ours: float
    peer: float
    spread: float = 0.0  # of the ratio over the turns: its range over its median

    @property
    def ratio(self) -> float:
        return self.ours / self.peer


def seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def race(
    name: str,
    against: str,
    samples: int,
    ours: Callable[[], object],
    peer: Callable[[], object],
    turns: int,
) -> Row:
    """Median samples a second, after a turn to warm up. Turns alternate, so drift hits both."""
    times = [(seconds(ours), seconds(peer)) for _ in range(turns + 1)][1:]
    ratios = [theirs / own for own, theirs in times]
    own, theirs = (samples / statistics.median(each) for each in zip(*times, strict=True))
    return Row(
        name,
        against,
        "samples/s",
        own,
        theirs,
        (max(ratios) - min(ratios)) / statistics.median(ratios),
    )


def in_new_process(work: Callable[..., T], *arguments: Any) -> T:
    if not Path("/proc/self/clear_refs").exists():
        raise Skipped("peak memory is read from Linux's /proc")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(work, *arguments).result()


def megabytes(field: str) -> float:
    """This process's `VmRSS`, or its peak `VmHWM`."""
    found = re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())
    assert found is not None
    return int(found[1]) * 1024 / 1e6


def reset_peak() -> float:
    """Returns the megabytes in use now."""
    Path("/proc/self/clear_refs").write_text("5")
    return megabytes("VmRSS")


def machine() -> dict[str, Any]:
    import torch

    square = torch.randn(2048, 2048)
    fastest = min(seconds(lambda: square @ square) for _ in range(5))
    found = {"cores": cores(), "fp32 matmul GFLOP/s": round(2 * 2048**3 / fastest / 1e9)}
    return found | ({"gpu": torch.cuda.get_device_name()} if torch.cuda.is_available() else {})
