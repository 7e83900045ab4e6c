"""Read any sample of a list of shards by its shard and row."""

import os
import zlib
from collections.abc import Iterator, Sequence
from typing import Any, BinaryIO

from vlp.data.limits import MAX_FILE_BYTES, Unusable
from vlp.data.shards import tar
from vlp.data.shards.index import Shard, load_spans, plain_tar
from vlp.data.shards.scan import Spans

CHANGED = Unusable("checksum mismatch", "its bytes changed after it was indexed")
_MAX_OPEN_FILES = 512


class ShardReader:
    """For one thread. A forked or unpickled reader opens its own files."""

    def __init__(self, shards: Sequence[Shard], keep_open: int = 128) -> None:
        self.shards = shards
        self._keep_open = min(keep_open, _MAX_OPEN_FILES)
        self._open: dict[int, tuple[BinaryIO, Spans]] = {}
        self._process = os.getpid()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_open": {}}

    def __del__(self) -> None:
        self.close()

    def close(self) -> None:
        while self._open:
            self._open.popitem()[1][0].close()

    def read(self, shard: int, row: int) -> tar.Sample:
        """Raises Unusable for a sample whose bytes are not the ones that were indexed."""
        file, spans = self._opened(shard)
        start, length, checksum = spans[row].tolist()
        if length > 2 * MAX_FILE_BYTES:
            raise Unusable("file too large", f"the limit is {MAX_FILE_BYTES:,} bytes")
        file.seek(start)
        data = file.read(length)
        if zlib.crc32(data) != checksum:
            raise Unusable(*CHANGED.args)
        return tar.Sample(data, list(tar.members(data, whole=False)))

    def places(self) -> Iterator[tuple[int, int]]:
        """Every shard and row, in stored order."""
        for index, shard in enumerate(self.shards):
            for row in range(shard.contents.samples):
                yield index, row

    def _opened(self, index: int) -> tuple[BinaryIO, Spans]:
        if self._process != os.getpid():  # a forked file shares its offset with the parent's
            self.close()
            self._process = os.getpid()
        entry = self._open.pop(index, None) or self._load(self.shards[index])
        self._open[index] = entry
        if len(self._open) > self._keep_open:
            self._open.pop(next(iter(self._open)))[0].close()
        return entry

    @staticmethod
    def _load(shard: Shard, tries: int = 3) -> tuple[BinaryIO, Spans]:
        try:
            path = plain_tar(shard.file)
            spans = load_spans(shard, path)
            return path.open("rb", buffering=0), spans
        except FileNotFoundError:
            if tries == 1:
                raise
            return ShardReader._load(shard, tries - 1)  # another process evicted the local copy
