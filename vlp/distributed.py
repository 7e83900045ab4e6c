"""The processes of one job, and the few collectives that vlp needs. One process needs none."""

import atexit
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from vlp.errors import InputError, VlpError
from vlp.utils import connections

T = TypeVar("T")

_control_group: Any = None
"""Carries objects over gloo. It waits on work of unknown length, such as indexing or a download,
which the step's timeout must not end."""

_control_timeout = timedelta(days=2)
_step_timeout = _control_timeout
_SAVING_TIMEOUTS = 6
_SPARE_FILES = 2048  # Shards, workers' pipes and shared memory need these beside the sockets.

# torch 2.14 gave both collectives new names.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


@dataclass(frozen=True)
class RankInfo:
    """Where the launcher put this process."""

    rank: int
    world: int
    local_rank: int
    local_world: int

    @classmethod
    def from_environment(cls) -> "RankInfo":
        def number(*names: str, default: int) -> int:
            return next((int(os.environ[name]) for name in names if name in os.environ), default)

        return cls(
            rank=number("RANK", default=0),
            world=number("WORLD_SIZE", default=1),
            local_rank=number("LOCAL_RANK", default=0),
            local_world=number("LOCAL_WORLD_SIZE", "LOCAL_SIZE", default=1),
        )

    @property
    def machines(self) -> int:
        return self.world // self.local_world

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
    index = int(number) if number else RankInfo.from_environment().local_rank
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
    global _control_group, _step_timeout
    place = RankInfo.from_environment()
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if dist.is_initialized():
        return
    backend = "nccl" if device.type == "cuda" else "gloo"
    if place.world == 1:
        # A store in memory needs no port, so single runs never collide.
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
        return
    # A gloo group keeps a socket for each rank, and so does rank 0's store. On a CPU, the step's
    # group and DeepSpeed's are gloo's too.
    connections.allow_open_files(place.world * (2 if backend == "nccl" else 4), _SPARE_FILES)
    _step_timeout = timedelta(seconds=timeout)
    try:
        dist.init_process_group(backend, timeout=_step_timeout)
        # Every rank is here by now, so a wrong interface must not take two days to show.
        _control_group = dist.new_group(backend="gloo", timeout=_step_timeout)
    except (RuntimeError, ValueError) as error:
        raise connections.failure_to_join(error, timeout) from error
    _control_group.set_timeout(_control_timeout)


def gradient_group() -> Any:
    """The group for collectives on gradients. DeepSpeed has its own, so this is the default."""
    return dist.group.WORLD


@contextmanager
def control_timeout(limit: timedelta) -> Iterator[None]:
    """Inside this context, a collective on objects waits so long for a silent rank."""
    global _control_timeout
    if _control_group is None or world() == 1:
        yield
        return
    earlier, _control_timeout = _control_timeout, limit
    _control_group.set_timeout(limit)
    try:
        yield
    finally:
        _control_timeout = earlier
        _control_group.set_timeout(earlier)


def save_timeout() -> AbstractContextManager[None]:
    """Once training has begun, rank 0's saving and evaluating get a few step timeouts at most."""
    return control_timeout(_SAVING_TIMEOUTS * _step_timeout)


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


def all_reduce_sum(tensor: Tensor) -> Tensor:
    """Sum over ranks, in place."""
    if world() > 1:
        dist.all_reduce(tensor)
    return tensor


def all_reduce_max(number: int, device: torch.device) -> int:
    if world() == 1:
        return number
    dist.all_reduce(found := torch.tensor(number, device=device), dist.ReduceOp.MAX)
    return int(found)


def on_any_rank(flag: bool) -> bool:
    """Whether any rank raises the flag. It uses no device, so it works when that is full."""
    if world() == 1:
        return flag
    dist.all_reduce(count := torch.tensor(int(flag)), group=_control_group)
    return bool(count)


def is_first_to_claim(name: str) -> bool:
    """True on the one rank of the job that asks first. No other rank has to take part."""
    return world() == 1 or dist.group.WORLD.get_group_store().add(f"vlp/{name}", 1) == 1  # type: ignore[union-attr]


def gather_rows(rows: Tensor, total: int) -> Tensor:
    """Every rank's `share` of `total` rows, in rank order. Gradients flow back to their owners."""
    if world() == 1:
        return rows
    size, longer = divmod(total, world())
    if not longer:
        return _AllGather.apply(rows)
    padded = torch.cat([rows, rows.new_zeros(size + 1 - len(rows), *rows.shape[1:])])
    by_rank = _AllGather.apply(padded).unflatten(0, (world(), size + 1))
    return torch.cat([by_rank[:longer].flatten(0, 1), by_rank[longer:, :size].flatten(0, 1)])


class _AllGather(torch.autograd.Function):
    """Equally many rows of every rank, in one tensor, with one collective each way."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor) -> Tensor:
        gathered = rows.new_empty(world() * len(rows), *rows.shape[1:])
        _all_gather(gathered, rows.contiguous())
        return gathered

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        local = gradient.new_empty(len(gradient) // world(), *gradient.shape[1:])
        _reduce_scatter(local, gradient.contiguous())
        return local


def gather_objects(value: T) -> list[T]:
    if world() == 1:
        return [value]
    values: list[Any] = [None] * world()
    dist.all_gather_object(values, value, group=_control_group)
    return values


def scatter_objects(values: list[Any] | None) -> Any:
    """Each rank's own of the values, which rank 0 alone gives."""
    box: list[Any] = [None]
    dist.scatter_object_list(box, values, src=0, group=_control_group)
    return box[0]


def collect_objects(value: T) -> list[T]:
    """On rank 0, every rank's value; elsewhere, none."""
    values: list[Any] = [None] * world() if rank() == 0 else []
    dist.gather_object(value, values or None, dst=0, group=_control_group)
    return values


@contextmanager
def together() -> Iterator[None]:
    """Wait for every rank at the end of the block; an error on one is raised on all."""
    failure: Exception | None = None
    try:
        yield
    except (VlpError, OSError) as error:
        failure = error
    # Pickles travel only after a failure, since gathering them costs time for each rank.
    if on_any_rank(failure is not None):
        first = next(reported for reported in gather_objects(failure) if reported is not None)
        raise failure or first


def on_leader(work: Callable[[], T]) -> T:
    """Run `work` on rank 0, and give every rank its result or its error."""
    box: list[Any] = [None]
    with together():
        if rank() == 0:
            box[0] = work()
    if world() > 1:
        dist.broadcast_object_list(box, src=0, group=_control_group)
    return box[0]
