"""Copy batches to a GPU through a little pinned memory, on a thread and a stream of their own."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import torch

from vlp.data.batch import Batch
from vlp.utils import host

PINNED_BATCHES = 2  # One is being copied to the GPU while the next is being pinned.


class PinnedCopier:
    """A mover of batches to a GPU that keeps at most `PINNED_BATCHES` in pinned memory.

    A DataLoader's own pinning would hold all that its workers have prefetched, and torch never
    gives pinned memory back to the system.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        # A blocking event sleeps while it waits, which leaves the core to the workers.
        self._copied = torch.get_device_module(device).Event(blocking=True)

    def __call__(self, batch: Batch) -> Batch:
        pinned = batch.pin_memory()
        self._copied.synchronize()
        try:
            return pinned.to(self._device)
        finally:
            self._copied.record()


def a_step_ahead(steps: Iterator[list[Batch]], device: torch.device) -> Iterator[list[Batch]]:
    """Yield the steps, while a thread copies the next one to the GPU on a side stream."""
    streams = torch.get_device_module(device)
    index = streams.current_device() if device.index is None else device.index

    def start_thread() -> None:
        # A new thread starts on GPU 0, where its first CUDA call would open a context.
        streams.set_device(index)
        if device.type == "cuda":
            torch.set_num_threads(1)  # Pinning would otherwise take every core from the workers.

    def draw() -> list[Batch] | None:
        with streams.stream(side):
            return next(steps, None)

    if device.type == "cuda":
        # The thread's setting also becomes the default of every thread that starts later.
        host.undo_later(torch.set_num_threads, torch.get_num_threads())
    pool = ThreadPoolExecutor(1, "vlp-copy", start_thread)
    try:
        side = pool.submit(streams.Stream).result()
        coming = pool.submit(draw)
        while (batches := coming.result()) is not None:
            main = streams.current_stream(device)
            main.wait_stream(side)
            for tensor in (each for batch in batches for each in batch.tensors() if each.is_cuda):
                tensor.record_stream(main)  # The side stream could otherwise reuse it too early.
            coming = pool.submit(draw)
            yield batches
    finally:
        pool.shutdown(wait=False)
