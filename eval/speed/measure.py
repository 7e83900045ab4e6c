"""Timing in turns, and peak memory in a process of its own."""

import multiprocessing
import re
import statistics
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from vlp.utils.parallel import cores

T = TypeVar("T")


class Skipped(Exception):
    """This row cannot be measured here."""


@dataclass(frozen=True)
class Settings:
    data: Path | None
    quick: bool
    scratch: Path = Path()  # for shards and runs; it is removed at the end
    rehearse: bool = False  # With no GPU, a GPU's rows run on the CPU at small sizes.

    def needs(self, name: str) -> Path:
        if not (self.data and (self.data / name).is_dir()):
            raise Skipped(f"it needs --data DIR with {name}/")
        return self.data / name


@dataclass(frozen=True)
class Row:
    name: str
    against: str
    unit: str
    ours: float
    peer: float
    spread: float = 0.0  # of the ratio over the turns: its range over its median
    ours_peak_mb: float | None = None
    peer_peak_mb: float | None = None
    matmul_share: float | None = None  # our model FLOP/s over the machine's matmul rate
    details: dict[str, Any] = field(default_factory=dict)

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
    return from_turns(name, against, samples, *zip(*times, strict=True))


def from_turns(
    name: str, against: str, samples: int, ours: Sequence[float], peer: Sequence[float]
) -> Row:
    """From the seconds that each side took for `samples` in each turn."""
    ratios = [theirs / own for own, theirs in zip(ours, peer, strict=True)]
    own, theirs = (samples / statistics.median(each) for each in (ours, peer))
    spread = (max(ratios) - min(ratios)) / statistics.median(ratios)
    return Row(name, against, "samples/s", own, theirs, spread)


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


def matmul_rate() -> float:
    """FLOP/s now, in the precision that training has here: bf16 on a GPU, and fp32 on a CPU."""
    import torch

    from vlp.train.monitor import flops

    if torch.cuda.is_available():
        return flops.matmul_rate(torch.device("cuda"), torch.bfloat16, 8192, 10)
    return flops.matmul_rate(torch.device("cpu"), torch.float32, 2048, 5)


def machine() -> dict[str, Any]:
    import torch

    about: dict[str, Any] = {"cores": cores()}
    if torch.cuda.is_available():
        about["gpu"] = torch.cuda.get_device_name()
    else:
        about["instructions"] = torch.backends.cpu.get_cpu_capability()
    precision = "bf16" if "gpu" in about else "fp32"
    return about | {f"{precision} matmul GFLOP/s": round(matmul_rate() / 1e9)}
