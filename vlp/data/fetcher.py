"""Copy remote and compressed shards to this machine before the loader's workers need them."""

import copy
import math
import threading
from contextlib import suppress
from queue import SimpleQueue

from vlp.data.shards.index import Shard, load_spans, plain_tar
from vlp.data.shards.local_copies import is_copied
from vlp.data.shards.storage import DOWNLOADS_AT_ONCE
from vlp.data.stream import Stream
from vlp.errors import VlpError

_LOOKS_IN_A_WINDOW = 8


class Fetcher:
    """A downloader that keeps a rank's shards one shuffle window ahead of its workers.

    `rows` are the rank's share of each batch. The workers read up to `lead` steps beyond the step
    that is being drawn.
    """

    def __init__(
        self, stream: Stream, batch_size: int, rows: slice, steps: range, lead: int
    ) -> None:
        self._shards = stream.shards
        self._batch_size = batch_size
        self._rows = rows
        self._steps = steps
        self._is_needed = stream.reads_shards and any(is_copied(s.file) for s in stream.shards)
        # An order remembers its latest epochs, and looking ahead must not displace the readers'.
        self._order = copy.deepcopy(stream.order) if self._is_needed else stream.order
        window = math.ceil(
            min(each.window * each.lanes for each in stream.order.orders) / batch_size
        )
        self._reach = lead + window
        self._stride = math.ceil(window / _LOOKS_IN_A_WINDOW)
        self._next_step = steps.start
        # This is the last step that is known to need each queued shard.
        self._wanted_until: dict[int, int] = {}
        self._queue: SimpleQueue[Shard | None] = SimpleQueue()
        self._threads = 0
        self._is_closed = False

    def look_ahead(self, step: int) -> None:
        """Queue the shards of the steps that have come within reach, in the order of their use."""
        last = min(step + self._reach, self._steps.stop - 1)
        if not self._is_needed or last < self._next_step:
            return
        # A shard that comes again in a later epoch may have been evicted, so it is asked for anew.
        self._wanted_until = {shard: at for shard, at in self._wanted_until.items() if at >= step}
        # A window can be many thousands of steps with the same shards, so the first look skips.
        for later in [*range(self._next_step, last, self._stride), last]:
            positions = self._order.batch(later, self._batch_size, self._rows)
            for index in self._order.shards_near(positions):
                if index not in self._wanted_until:
                    self._ask_for(self._shards[index])
                self._wanted_until[index] = later
        self._next_step = last + 1

    def close(self) -> None:
        """Stop the threads once their current downloads have ended."""
        self._is_closed = True
        for _ in range(DOWNLOADS_AT_ONCE):
            self._queue.put(None)

    def _ask_for(self, shard: Shard) -> None:
        if not is_copied(shard.file):
            return
        self._queue.put(shard)
        if self._threads < DOWNLOADS_AT_ONCE:
            self._threads += 1
            # An executor's threads would keep a stopped run alive until their downloads end.
            threading.Thread(target=self._work, name="vlp-fetch", daemon=True).start()

    def _work(self) -> None:
        while (shard := self._queue.get()) is not None and not self._is_closed:
            # The reader meets the same failure when it needs the shard, and reports it.
            with suppress(VlpError, OSError):
                load_spans(shard, plain_tar(shard.file))
