"""Let all ranks give up a step together when one runs out of memory, so that they can retry."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch

from vlp import distributed
from vlp.train.monitor.faults import is_out_of_memory

GUARDED_STEPS = 3
_SECONDS_TO_AGREE = 60.0


class MicroBatchTooLarge(Exception):
    """Every rank raises this at once, when any of them has run out of memory."""

    def __init__(self, size: int) -> None:
        super().__init__(size)
        self.size = size


class MemoryGuard:
    """A check between the passes of the first steps, on whether any rank ran out of memory.

    A rank that fails between two collectives of one pass leaves the others waiting in the second.
    They cannot be reached there, so its error ends the job.
    """

    def __init__(self, device: torch.device, micro_batch_size: int, steps: int = 0) -> None:
        self._device, self._size = device, micro_batch_size
        self._steps_left = steps if micro_batch_size > 1 else 0

    def check(self) -> None:
        """Raise if a rank ran out of memory. Every rank calls it at the same places of a step."""
        if self._steps_left and self._any_ran_out(False):
            raise MicroBatchTooLarge(self._size)

    def end_step(self) -> None:
        """Check once more, and count the step as survived."""
        self.check()
        self._steps_left = max(0, self._steps_left - 1)

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Tell the other ranks when this one runs out of memory inside the block."""
        try:
            yield
        except RuntimeError as error:
            if not (self._steps_left and is_out_of_memory(error)):
                raise
            try:
                with distributed.control_timeout(timedelta(seconds=_SECONDS_TO_AGREE)):
                    self._any_ran_out(True)
            except RuntimeError as silence:
                raise error from silence
            raise MicroBatchTooLarge(self._size) from error

    def _any_ran_out(self, here: bool) -> bool:
        if self._device.type == "cuda":
            # NCCL only queues its work. Ranks may retry only if none has a collective unmatched.
            torch.cuda.synchronize(self._device)
        return distributed.on_any_rank(here)
