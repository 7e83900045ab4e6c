"""The processes of one job, and the few collectives that vlp needs. One process needs none."""

import atexit
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from vlp.errors import InputError, VlpError

T = TypeVar("T")

_patient_group: Any = None
"""Waits on work of unknown length (indexing, a download), which the step timeout must not end."""

_saving_group: Any = None
_gradient_group: Any = None
_SAVING_TIMEOUTS = 6


@dataclass(frozen=True)
class Place:
    """Where the launcher put this process."""

    rank: int
    world: int
    local_rank: int
    local_world: int

    @classmethod
    def from_environment(cls) -> "Place":
        def number(*names: str, default: int) -> int:
            return next((int(os.environ[name]) for name in names if name in os.environ), default)

        return cls(
            rank=number("RANK", default=0),
            world=number("WORLD_SIZE", default=1),
            local_rank=number("LOCAL_RANK", default=0),
            local_world=number("LOCAL_WORLD_SIZE", "LOCAL_SIZE", default=1),
        )

    @property
    def cores(self) -> int:
        """This rank's share of the machine's cores."""
        affinity = getattr(os, "sched_getaffinity", None)
        allowed = len(affinity(0)) if affinity else os.cpu_count() or 1
        bound = allowed * self.local_world <= (os.cpu_count() or 1) and "LOCAL_SIZE" in os.environ
        # `deepspeed --bind_cores_to_rank` has divided the cores already.
        if bound and os.environ.get("OMP_NUM_THREADS") == str(allowed):
            return allowed
        return max(1, allowed // self.local_world)


def pick_device(name: str | torch.device = "auto") -> torch.device:
    """The device that `name` stands for. A bare `cuda` is this rank's own GPU."""
    available = {
        "cuda": torch.cuda.is_available(),
        "mps": torch.backends.mps.is_available(),
        "cpu": True,
    }
    kind, _, number = str(name).partition(":")
    if name == "auto":
        kind = next(each for each, found in available.items() if found)
    if not available.get(kind) or (number and not number.isdecimal()):
        raise InputError(f"This machine has no '{name}' device. Use 'auto' or 'cpu'.")
    if kind != "cuda":
        return torch.device(kind)
    index = int(number) if number else Place.from_environment().local_rank
    if index >= (count := torch.cuda.device_count()):
        raise InputError(
            f"This machine has no '{name}' device: its {count} GPUs are numbered from 0."
            if number
            else f"This machine has {count} GPUs, too few for local rank {index}. Start one rank "
            "for each GPU."
        )
    return torch.device("cuda", index)


def join(device: torch.device, timeout: float) -> None:
    """Join the launcher's job, or form a job of one. Joining again does nothing."""
    global _patient_group, _saving_group, _gradient_group
    place = Place.from_environment()
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if dist.is_initialized():
        return
    backend = "nccl" if device.type == "cuda" else "gloo"
    if place.world == 1:
        # A store in memory needs no port, so single runs never collide.
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    else:
        dist.init_process_group(backend, timeout=timedelta(seconds=timeout))
        _gradient_group = dist.new_group(timeout=timedelta(seconds=timeout))
        _patient_group = dist.new_group(backend="gloo", timeout=timedelta(days=2))
        limit = timedelta(seconds=_SAVING_TIMEOUTS * timeout)
        _saving_group = dist.new_group(backend="gloo", timeout=limit)


def gradient_group() -> Any:
    """Gradients go by a group of their own, so that a loss's collectives cannot mix with them."""
    return _gradient_group


@contextmanager
def less_patient() -> Iterator[None]:
    """Once training has begun, rank 0's saving and evaluating get a few step timeouts at most."""
    global _patient_group
    patient, _patient_group = _patient_group, _saving_group
    try:
        yield
    finally:
        _patient_group = patient


def leave() -> None:
    """A job of one stays, since DeepSpeed keeps its groups and this process may train again."""
    if world() > 1:
        dist.destroy_process_group()


@atexit.register
def _leave_job_of_one() -> None:
    if dist.is_available() and dist.is_initialized() and world() == 1:
        dist.destroy_process_group()


def world() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def rank() -> int:
    return dist.get_rank() if world() > 1 else 0


def share(total: int, parts: int, part: int) -> slice:
    """One of `parts` consecutive pieces of `total` items. Their sizes differ by one at most."""
    size, extra = divmod(total, parts)
    start = part * size + min(part, extra)
    return slice(start, start + size + (part < extra))


def add_up(tensor: Tensor) -> Tensor:
    """Sum over ranks, in place."""
    if world() > 1:
        dist.all_reduce(tensor)
    return tensor


def largest(number: int, device: torch.device) -> int:
    if world() == 1:
        return number
    dist.all_reduce(found := torch.tensor(number, device=device), dist.ReduceOp.MAX)
    return int(found)


def gather_rows(rows: Tensor, total: int) -> Tensor:
    """Every rank's `share` of `total` rows, in rank order. Gradients flow back to their owners."""
    return rows if world() == 1 else _GatherRows.apply(rows, total)


class _GatherRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, total: int) -> Tensor:
        ctx.own = share(total, world(), rank())
        padded = rows.new_zeros(-(-total // world()), *rows.shape[1:])
        padded[: len(rows)] = rows
        parts = [torch.empty_like(padded) for _ in range(world())]
        dist.all_gather(parts, padded)
        shares = [share(total, world(), index) for index in range(world())]
        return torch.cat([part[: s.stop - s.start] for part, s in zip(parts, shares, strict=True)])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return add_up(gradient.clone(memory_format=torch.contiguous_format))[ctx.own], None


def gather_objects(value: T) -> list[T]:
    if world() == 1:
        return [value]
    values: list[Any] = [None] * world()
    dist.all_gather_object(values, value, group=_patient_group)
    return values


def scatter_objects(values: list[Any] | None) -> Any:
    """Each rank's own of the values, which rank 0 alone gives."""
    box: list[Any] = [None]
    dist.scatter_object_list(box, values, src=0, group=_patient_group)
    return box[0]


def collect_objects(value: T) -> list[T]:
    """On rank 0, every rank's value; elsewhere, none."""
    values: list[Any] = [None] * world() if rank() == 0 else []
    dist.gather_object(value, values or None, dst=0, group=_patient_group)
    return values


@contextmanager
def together() -> Iterator[None]:
    """Wait for every rank at the end of the block; an error on one is raised on all."""
    failure: Exception | None = None
    try:
        yield
    except (VlpError, OSError) as error:
        failure = error
    for reported in gather_objects(failure):
        if reported is not None:
            raise failure or reported


def on_leader(work: Callable[[], T]) -> T:
    """Run `work` on rank 0, and give every rank its result or its error."""
    box: list[Any] = [None]
    with together():
        if rank() == 0:
            box[0] = work()
    if world() > 1:
        dist.broadcast_object_list(box, src=0, group=_patient_group)
    return box[0]
