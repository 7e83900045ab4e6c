"""The processes of one job, and the few collectives that vlp needs. One process needs none."""

import atexit
import itertools
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from vlp.errors import InputError, VlpError
from vlp.utils import connections, host, parallel

T = TypeVar("T")

_control_group: Any = None
"""The gloo group that carries Python objects. It waits for work of unknown length, such as
indexing or a download, which the step's timeout must not end."""

_control_timeout = timedelta(days=2)
_step_timeout = _control_timeout
_joins = itertools.count()
_SAVING_TIMEOUTS = 6
_SPARE_FILES = 2048  # Shards, workers' pipes and shared memory need these beside the sockets.

# torch 2.14 gave both collectives new names.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


@dataclass(frozen=True)
class RankInfo:
    """This process's rank and the number of ranks, in the job and on its machine."""

    rank: int
    world: int
    local_rank: int
    local_world: int

    @classmethod
    def from_environment(cls) -> "RankInfo":
        """Read the variables that every launcher sets. Without them, the job has one rank."""

        def number(*names: str, default: int) -> int:
            return next((int(os.environ[name]) for name in names if name in os.environ), default)

        return cls(
            rank=number("RANK", default=rank()),
            world=number("WORLD_SIZE", default=world()),
            local_rank=number("LOCAL_RANK", default=0),
            local_world=number("LOCAL_WORLD_SIZE", "LOCAL_SIZE", default=1),
        )

    @property
    def machines(self) -> int:
        """The number of machines in the job."""
        return self.world // self.local_world

    @property
    def cores(self) -> int:
        """This rank's share of the machine's cores."""
        allowed = parallel.cores()
        bound = allowed * self.local_world <= (os.cpu_count() or 1) and "LOCAL_SIZE" in os.environ
        # `deepspeed --bind_cores_to_rank` has divided the cores already.
        if bound and os.environ.get("OMP_NUM_THREADS") == str(allowed):
            return allowed
        return max(1, allowed // self.local_world)


def limit_threads() -> None:
    """Keep torch within this rank's share of the cores, unless `OMP_NUM_THREADS` has chosen.

    torch counts the machine's cores, and knows neither a container's quota nor the other ranks.
    """
    cores = RankInfo.from_environment().cores
    if not os.environ.get("OMP_NUM_THREADS") and torch.get_num_threads() > cores:
        torch.set_num_threads(cores)


def pick_device(name: str | torch.device = "auto") -> torch.device:
    """Return the device that `name` stands for. A bare `cuda` is this rank's own GPU."""
    available = {
        "cuda": torch.cuda.is_available(),
        "mps": torch.backends.mps.is_available(),
        "cpu": True,
    }
    kind, _, number = str(name).partition(":")
    if name == "auto":
        kind = next(each for each in available if available[each])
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
    """Join the launcher's job, or form a job of one, until the library call ends.

    A process group that the calling program has made is used and left in place.
    """
    global _control_group, _step_timeout
    if device.type == "cuda":
        if torch.cuda.is_initialized():
            host.undo_later(torch.cuda.set_device, torch.cuda.current_device())
        torch.cuda.set_device(device)
    if _control_group is not None and dist.is_initialized():
        return
    _step_timeout = timedelta(seconds=timeout)
    try:
        if not dist.is_initialized():
            _start_process_group("nccl" if device.type == "cuda" else "gloo")
        if world() > 1 and dist.get_backend() != "fake":
            # Every rank is here by now, so a wrong interface must not take two days to show.
            _control_group = dist.new_group(backend="gloo", timeout=_step_timeout)
            _control_group.set_timeout(_control_timeout)
            host.undo_later(_close_control_group)
    except (RuntimeError, ValueError) as error:
        raise connections.failure_to_join(error, timeout) from error


def _start_process_group(backend: str) -> None:
    place = RankInfo.from_environment()
    host.undo_later(setattr, sys, "excepthook", sys.excepthook)  # torch puts the rank into it.
    if place.world == 1:
        # A store in memory needs no port, so single runs never collide.
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
        atexit.register(_leave_job_of_one)
        host.undo_later(atexit.unregister, _leave_job_of_one)
        host.undo_later(_leave_job_of_one)
        return
    # A gloo group keeps a socket for each rank, and so does rank 0's store. On a CPU, the step's
    # group and DeepSpeed's are gloo's too.
    connections.allow_open_files(place.world * (2 if backend == "nccl" else 4), _SPARE_FILES)
    # The store still holds the addresses of earlier groups, so each gets keys of its own.
    store = dist.PrefixStore(f"vlp/{next(_joins)}", _launcher_store())
    dist.init_process_group(
        backend, store=store, rank=place.rank, world_size=place.world, timeout=_step_timeout
    )
    host.undo_later(leave)


@cache
def _launcher_store() -> dist.Store:
    """Meet at the launcher's address, once. A fast rank could reach a store that is closing."""
    store, _, _ = next(dist.rendezvous("env://", timeout=_step_timeout))
    store.set_timeout(_step_timeout)
    return store


def _close_control_group() -> None:
    global _control_group
    group, _control_group = _control_group, None
    if group is not None and dist.is_initialized():
        dist.destroy_process_group(group)


def gradient_group() -> Any:
    """Return the group for collectives on gradients. It is the default one."""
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
    """Return a context in which rank 0 may take a few step timeouts to save or to evaluate."""
    return control_timeout(_SAVING_TIMEOUTS * _step_timeout)


def leave() -> None:
    """Leave a job of several ranks. A job of one lasts until the library call or process ends."""
    if world() > 1:
        _close_control_group()
        dist.destroy_process_group()


def _leave_job_of_one() -> None:
    if dist.is_initialized() and world() == 1:
        dist.destroy_process_group()


def world() -> int:
    """Return the number of ranks that have joined, which is 1 outside of a job."""
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def rank() -> int:
    """Return this process's rank, which is 0 outside of a job."""
    return dist.get_rank() if world() > 1 else 0


def share(total: int, parts: int, part: int) -> slice:
    """Cut `total` items into `parts` slices whose sizes differ by one at most, and return one."""
    size, extra = divmod(total, parts)
    start = part * size + min(part, extra)
    return slice(start, start + size + (part < extra))


def all_reduce_sum(tensor: Tensor) -> Tensor:
    """Sum a tensor over all ranks, in place."""
    if world() > 1:
        dist.all_reduce(tensor)
    return tensor


def all_reduce_max(number: int, device: torch.device) -> int:
    """Return the largest of the ranks' numbers."""
    if world() == 1:
        return number
    largest = torch.tensor(number, device=device)
    dist.all_reduce(largest, dist.ReduceOp.MAX)
    return int(largest)


def on_any_rank(flag: bool) -> bool:
    """Whether any rank raises the flag. It uses no device, so it works when that is full."""
    return flag if world() == 1 else bool(sum_on_host(torch.tensor(int(flag))))


def sum_on_host(tensor: Tensor) -> Tensor:
    """Sum a CPU tensor over all ranks, in place. It waits for them as long as for an object."""
    if world() > 1:
        dist.all_reduce(tensor, group=_control_group)
    return tensor


def is_first_to_claim(name: str) -> bool:
    """True on the one rank of the job that asks first. No other rank has to take part."""
    return world() == 1 or dist.group.WORLD.get_group_store().add(f"vlp/{name}", 1) == 1  # type: ignore[union-attr]


def gather_rows(rows: Tensor, total: int) -> Tensor:
    """All-gather each rank's `share` of `total` rows. Gradients flow back to the rows' owners."""
    if world() == 1:
        return rows
    size, longer = divmod(total, world())
    if not longer:
        return _AllGather.apply(rows)
    padded = torch.cat([rows, rows.new_zeros(size + 1 - len(rows), *rows.shape[1:])])
    by_rank = _AllGather.apply(padded).unflatten(0, (world(), size + 1))
    return torch.cat([by_rank[:longer].flatten(0, 1), by_rank[longer:, :size].flatten(0, 1)])


class _AllGather(torch.autograd.Function):
    """An all-gather of equally many rows, whose backward pass is a reduce-scatter."""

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
    """Give every rank the list of all ranks' values."""
    if world() == 1:
        return [value]
    values: list[Any] = [None] * world()
    dist.all_gather_object(values, value, group=_control_group)
    return values


def scatter_objects(values: list[Any] | None) -> Any:
    """Give each rank its item of the list that rank 0 passes."""
    box: list[Any] = [None]
    dist.scatter_object_list(box, values, src=0, group=_control_group)
    return box[0]


def collect_objects(value: T) -> list[T]:
    """Give rank 0 the list of all ranks' values. The others get an empty list."""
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
    return on_rank(0, work)


def on_rank(worker: int, work: Callable[[], T]) -> T:
    """Run `work` on one rank, and give every rank its result or its error."""
    box: list[Any] = [None]
    with together():
        if rank() == worker:
            box[0] = work()
    if world() > 1:
        dist.broadcast_object_list(box, src=worker, group=_control_group)
    return box[0]
