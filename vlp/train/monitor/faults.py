"""Signals that ask a run to stop, damaged samples, and the failures of other processes."""

import signal
import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import FrameType

import torch
import torch.distributed as dist

from vlp import distributed
from vlp.data.batch import Damage
from vlp.data.loader import STOP_SIGNALS
from vlp.data.shards.index import Shard
from vlp.errors import InputError, VlpError, first_line
from vlp.utils import connections, console

_SAMPLES_BEFORE_JUDGING = 1000


@contextmanager
def stop_requests() -> Iterator[list[int]]:
    """Collect SIGTERM, SIGUSR1 and Ctrl-C for the loop. A second Ctrl-C stops at once."""
    received: list[int] = []

    def handle(number: int, _: FrameType | None) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    may_handle = threading.current_thread() is threading.main_thread()
    earlier = {number: signal.signal(number, handle) for number in STOP_SIGNALS if may_handle}
    try:
        yield received
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)


@contextmanager
def explained(timeout: float) -> Iterator[None]:
    """Turn torch's errors about memory and other processes into a cause and a hint."""
    again = "Run the same command to resume from the last checkpoint."
    try:
        yield
    except RuntimeError as error:
        text = str(error)
        if is_out_of_memory(error):
            cause = "Out of memory. Lower train.micro_batch_size, or set it to auto."
        elif "DataLoader timed out" in text:
            cause = f"A loader worker gave no data for at least {timeout:g} s (engine.timeout)."
        elif "DataLoader worker" in text and "Traceback" not in text:
            cause = f"A loader worker died: {first_line(error)}."
        elif isinstance(error, dist.DistError) or "gloo" in text.lower():
            cause = connections.cause_of(error, timeout)
        else:
            raise
        raise VlpError(f"{cause} {again}") from error


def is_out_of_memory(error: BaseException) -> bool:
    """Whether an error means a lack of memory, which the CPU, cuBLAS and cuDNN word differently."""
    signs = ("DefaultCPUAllocator", "ALLOC_FAILED", "CUDA error: out of memory")
    return isinstance(error, torch.OutOfMemoryError) or any(sign in str(error) for sign in signs)


class DamageWatch:
    """A count of damaged samples, which warns once for each shard and stops at too many."""

    def __init__(self, shards: Sequence[Shard], max_share: float) -> None:
        self.shards, self.max_share = shards, max_share
        self.by_shard: Counter[int] = Counter()

    def report(self, own: list[Damage], damaged: int, seen: int) -> None:
        """Every rank calls this after a step in which any met damage.

        A large batch of web data has some in every step, so ranks confer only to stop the run.
        """
        for damage in own:
            shard = self.shards[damage.shard]
            if damage.shard not in self.by_shard and distributed.is_first_to_claim(
                f"damage/{shard}"
            ):
                console.warn(
                    f"Sample {damage.row} of {shard} is replaced: {damage.problem}. Further ones "
                    "are counted in metrics.jsonl.",
                    any_rank=True,
                )
            self.by_shard[damage.shard] += 1
        # One bad sample in the first batch says little of the share.
        if damaged > self.max_share * max(seen, _SAMPLES_BEFORE_JUDGING):
            counts, lasts = zip(*distributed.gather_objects((self.by_shard, own[-1:])), strict=True)
            worst = self.shards[sum(counts, Counter()).most_common(1)[0][0]]
            last = [damage for part in lasts for damage in part][-1]
            raise InputError(
                f"{damaged:,} of {seen:,} samples were damaged, most in {worst} (the last: "
                f"{last.problem}). Raise data.max_damaged from {self.max_share:g} to go on, "
                "or find them with `vlp shards verify`; rebuilt shards need a new run_dir."
            )
