"""This rank's micro-batches for each step, made ahead of time by worker processes."""

import math
import signal
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from operator import methodcaller
from typing import NamedTuple

import torch
from torch.utils.data import DataLoader, Dataset

from vlp import distributed
from vlp.data.batch import Batch
from vlp.data.fetcher import Fetcher
from vlp.data.limits import BadSample
from vlp.data.order import Integers
from vlp.data.stream import Stream
from vlp.data.transfer import PINNED_BATCHES, PinnedCopier, a_step_ahead
from vlp.data.workers import reading
from vlp.errors import VlpError
from vlp.utils import parallel
from vlp.utils.arithmetic import ceil_div

STOP_SIGNALS = [getattr(signal, n) for n in ("SIGTERM", "SIGINT", "SIGUSR1") if hasattr(signal, n)]
_PREFETCHED_SAMPLES = 16_384  # At 224 px these take 2.5 GB of a rank's shared memory.


@dataclass(frozen=True)
class Layout:
    """How one global batch is split among ranks and micro-batches."""

    batch_size: int
    world: int = 1
    rank: int = 0
    micro_batch_size: int | None = None

    @property
    def own(self) -> slice:
        """This rank's rows of the global batch."""
        return distributed.share(self.batch_size, self.world, self.rank)

    @property
    def passes(self) -> int:
        """The number of micro-batches in a step. All ranks agree, as a pass may communicate."""
        largest = ceil_div(self.batch_size, self.world)
        return ceil_div(largest, self.micro_batch_size or largest)

    @property
    def largest_micro_batch(self) -> int:
        """The most samples that any rank has in one pass."""
        return math.ceil(self.batch_size / (self.world * self.passes))

    @property
    def real_passes(self) -> int:
        """The number of this rank's passes that hold samples.

        It is one fewer than `passes` where micro-batches of 1 leave this rank none for the last.
        """
        return min(self.passes, self.own.stop - self.own.start)

    def rows(self, index: int) -> slice:
        """Return the rows of the global batch that make up one of this rank's micro-batches."""
        local_rows = self.own
        part = distributed.share(local_rows.stop - local_rows.start, self.real_passes, index)
        return slice(local_rows.start + part.start, local_rows.start + part.stop)

    def micro_batch(self, positions: Integers, index: int) -> Integers:
        """Return one micro-batch's share of the global batch's positions."""
        return positions[self.rows(index)]


class Held(NamedTuple):
    """The most micro-batches that one rank's loader keeps alive at a time, by kind of memory."""

    host: int  # This memory is pageable or shared.
    pinned: int
    device: int


def batches_held(layout: Layout, workers: int, on_gpu: bool) -> Held:
    """Count the micro-batches that `load_steps` holds while a loop works on one step."""
    prefetched = workers * _prefetch_factor(layout, workers, on_gpu)
    # The step at work and the next are whole. Changing a micro-batch's colours copies it.
    steps = 2 * layout.real_passes + 1
    if on_gpu:
        return Held(host=prefetched + 1, pinned=PINNED_BATCHES, device=steps)
    return Held(host=prefetched + steps, pinned=0, device=0)


def _prefetch_factor(layout: Layout, workers: int, on_gpu: bool) -> int:
    """Return how many micro-batches each worker may have under way or waiting."""
    if not workers:
        return 0
    passes = layout.real_passes
    samples = math.ceil((layout.own.stop - layout.own.start) / passes)
    # A second one keeps a worker busy while a slower worker's micro-batch is awaited.
    least = 2 if 2 * workers * samples <= _PREFETCHED_SAMPLES else 1
    # The next step waits on the GPU where there is one, and otherwise in the workers' queue.
    return least if on_gpu else max(least, math.ceil(passes / workers))


class _MicroBatches(Dataset):
    def __init__(self, stream: Stream, layout: Layout) -> None:
        self.stream = stream
        self.layout = layout

    def __getitem__(self, number: int) -> Batch | Exception:
        step, index = divmod(number, self.layout.real_passes)
        positions = self.stream.order.batch(step, self.layout.batch_size, self.layout.rows(index))
        try:
            return self.stream.batch(positions, may_defer=True)
        except (VlpError, OSError) as error:
            return error


def _start_worker(_: int) -> None:
    # A scheduler signals the whole job; workers must outlive the step in which the run saves.
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


def _as_it_is(batch: object) -> object:
    return batch


@contextmanager
def load_steps(
    stream: Stream, layout: Layout, steps: range, device: torch.device, workers: int, timeout: float
) -> Iterator[Iterator[list[Batch]]]:
    """Open an iterator over this rank's micro-batches, on the device, for each 0-based step."""
    passes = layout.real_passes
    on_gpu = device.type == "cuda"
    move = PinnedCopier(device) if on_gpu else methodcaller("to", device)
    prefetch_factor = _prefetch_factor(layout, workers, on_gpu)
    loader = DataLoader(
        _MicroBatches(stream, layout),
        batch_size=None,
        sampler=range(steps.start * passes, steps.stop * passes),
        collate_fn=_as_it_is,
        num_workers=workers,
        generator=torch.Generator(),
        worker_init_fn=_start_worker,
        timeout=timeout if workers else 0,
        multiprocessing_context=parallel.START_METHOD if workers else None,
        prefetch_factor=prefetch_factor or None,
    )
    lead = math.ceil(workers * prefetch_factor / passes)
    fetcher = Fetcher(stream, layout.batch_size, layout.own, steps, lead)
    with reading(loader, stream.is_remote) as batches, closing(fetcher):
        # The workers are forked by now, so no thread of the fetcher can hold a lock at the fork.
        fetcher.look_ahead(steps.start)

        def each_step() -> Iterator[list[Batch]]:
            for step in steps:
                fetcher.look_ahead(step)
                yield [_moved(next(batches), stream, move) for _ in range(passes)]

        # Without workers the thread would make the samples, with the step's global generators.
        yield a_step_ahead(each_step(), device) if on_gpu and workers else each_step()


def _moved(batch: Batch, stream: Stream, move: Callable[[Batch], Batch]) -> Batch:
    try:
        return move(batch)
    except BadSample:
        # A JPEG that was left for the device is damaged. The CPU finds, counts and replaces it.
        pass
    return move(stream.batch(batch.positions))
