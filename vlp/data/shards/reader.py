"""Read any sample of a list of shards by its shard and row."""

import os
import threading
import time
import zlib
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, BinaryIO

from vlp.data.limits import MAX_FILE_BYTES, BadSample, file_too_large
from vlp.data.shards import local_copies, tar
from vlp.data.shards.index import Shard, load_spans, plain_tar
from vlp.data.shards.sample import Sample
from vlp.data.shards.scan import Spans
from vlp.utils import parallel

CHANGED = BadSample("checksum mismatch", "its bytes changed after it was indexed")
_MAX_OPEN_FILES = 512
_SLOW_READ_SECONDS = 0.0003  # The page cache is ten times faster, and a network is slower.
_SLOW_READ_SHARE = 0.05
_READS_AT_ONCE = 8
_READS_AHEAD = 32

SampleAddress = tuple[int, int]  # This is a shard's number, and a row in it.
# This is a sample's checked bytes and its shard's `caption_lines`, or why there are none.
_Fetched = tuple[bytes, bool] | BadSample


class ShardReader:
    """A reader of samples that keeps the latest shards open. Threads may share one.

    A forked or unpickled reader opens its own files.
    """

    def __init__(self, shards: Sequence[Shard], keep_open: int = 128) -> None:
        self.shards = shards
        self._keep_open = min(keep_open, _MAX_OPEN_FILES)
        self._began = time.time()
        self._start_afresh()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.shards, self._keep_open)

    def close(self) -> None:
        """Close the open shards. A later read opens them again."""
        self._open.clear()

    def read(self, shard: int, row: int) -> Sample:
        """Read one sample. Raises `BadSample` if its bytes are not those that were indexed."""
        sample = _parsed(self._fetch((shard, row)))
        if isinstance(sample, BadSample):
            raise BadSample(*sample.args)  # A local exception would form a cycle with its frame.
        return sample

    def read_each(self, places: Iterable[SampleAddress]) -> Iterator[Sample | BadSample]:
        """Yield the sample at each place in turn, or the reason why it cannot be used.

        Once reads prove slow, threads make the other reads ahead of the caller. Until then there
        are none, because a thread costs more than a read from the page cache.
        """
        remaining = iter(places)
        slow_reads = 0
        for reads, place in enumerate(remaining, 1):
            started = time.perf_counter()
            fetched = self._fetch(place)
            slow_reads += time.perf_counter() - started > _SLOW_READ_SECONDS
            yield _parsed(fetched)
            # A busy machine makes the odd read look slow, so a few of them prove nothing.
            if slow_reads > 1 + _SLOW_READ_SHARE * reads:
                yield from map(_parsed, self._fetch_ahead(remaining))

    def places(self) -> Iterator[SampleAddress]:
        """Yield every shard and row, in stored order."""
        for index, shard in enumerate(self.shards):
            for row in range(shard.contents.samples):
                yield index, row

    def _fetch_ahead(self, places: Iterable[SampleAddress]) -> Iterator[_Fetched]:
        pool = ThreadPoolExecutor(_READS_AT_ONCE, "vlp-read")
        try:
            yield from parallel.map_ahead(pool, self._fetch, places, _READS_AHEAD)
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _fetch(self, place: SampleAddress) -> _Fetched:
        index, row = place
        if self._process != os.getpid():  # A thread of the parent may have held a lock at the fork.
            self._start_afresh()
        with self._lock:
            file = self._open.pop(index, None) or _ShardFile(self.shards[index], self._began)
            self._open[index] = file
            if len(self._open) > self._keep_open:
                del self._open[next(iter(self._open))]
        return file.fetch(row)

    def _start_afresh(self) -> None:
        self._open: dict[int, _ShardFile] = {}
        self._lock = threading.Lock()
        self._process = os.getpid()


class _ShardFile:
    """One shard's file and spans. It opens at the first read, and closes with its last user."""

    def __init__(self, shard: Shard, began: float) -> None:
        self._shard = shard
        self._began = began
        self._lock = threading.Lock()
        self._files: list[BinaryIO] = []  # A thread may still read a copy that was replaced.
        self._opened: tuple[BinaryIO, Spans] | None = None
        self._may_refetch = local_copies.is_copied(shard.file)

    def __del__(self) -> None:
        for file in self._files:
            file.close()

    def fetch(self, row: int) -> _Fetched:
        """Read and check a sample. A copy that fails the check is fetched again, once in a job."""
        with self._lock:
            if not self._opened:
                self._opened = _open(self._shard)
                self._files.append(self._opened[0])
            opened = self._opened
        file, spans = opened
        start, length, checksum = spans[row].tolist()
        if length > 2 * MAX_FILE_BYTES:
            return file_too_large()
        if zlib.crc32(data := self._read(file, start, length)) == checksum:
            return data, self._shard.caption_lines
        with self._lock:
            if self._may_refetch:
                local_copies.drop(self._shard.file, unless_since=self._began)
                self._opened, self._may_refetch = None, False
        return BadSample(*CHANGED.args) if self._opened is opened else self.fetch(row)

    def _read(self, file: BinaryIO, start: int, length: int) -> bytes:
        if hasattr(os, "pread"):
            return os.pread(file.fileno(), length, start)
        with self._lock:  # Windows has no pread, so its threads share the file's offset.
            file.seek(start)
            return file.read(length)


def _open(shard: Shard, tries: int = 3) -> tuple[BinaryIO, Spans]:
    try:
        path = plain_tar(shard.file)
        spans = load_spans(shard, path)
        return path.open("rb", buffering=0), spans
    except FileNotFoundError:
        if tries == 1:
            raise
        return _open(shard, tries - 1)  # Another process evicted the local copy.


def _parsed(fetched: _Fetched) -> Sample | BadSample:
    if isinstance(fetched, BadSample):
        return fetched
    data, caption_lines = fetched
    return Sample(data, list(tar.members(data, whole=False)), caption_lines)
