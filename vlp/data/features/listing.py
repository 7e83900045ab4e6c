"""Shards' samples without their images, cached so that a step on cached features reads no shard.

A file holds the offsets of its records as little-endian int64, and then the records. A record is
JSON: an object with a sample's text members and its image's key, or a list with the reason why the
sample is unusable.
"""

import json
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from vlp import distributed
from vlp.data.limits import BadSample
from vlp.data.shards.index import Shard
from vlp.data.shards.reader import CHANGED, SampleAddress
from vlp.data.shards.sample import Sample
from vlp.utils import checksums, files

VERSION = 1
KIND = "captions"
_FILE_ROWS = 2048
_MAX_OPEN_FILES = 192
_SHARDS_FOR_A_RANK = 4
_OFFSET = np.dtype("<i8")
_KEY = "image key"


class Stretch(NamedTuple):
    """The rows of one shard that share a file. `shard` is its number in the list of shards."""

    shard: int
    rows: range


def stretches(shards: Sequence[Shard]) -> list[Stretch]:
    """Cut the shards into stretches."""
    return [
        Stretch(number, range(first, min(first + _FILE_ROWS, shard.contents.samples)))
        for number, shard in enumerate(shards)
        for first in range(0, shard.contents.samples, _FILE_ROWS)
    ]


def own_stretches(shards: Sequence[Shard]) -> list[Stretch]:
    """Return this rank's share. Where there are enough shards, only one rank fetches each."""
    rank, world = distributed.rank(), distributed.world()
    if len(shards) < _SHARDS_FOR_A_RANK * world:
        return stretches(shards)[rank::world]
    return [each for each in stretches(shards) if each.shard % world == rank]


def record_of(sample: Sample | BadSample) -> bytes:
    """Return the record of a sample, or of its damage."""
    if isinstance(sample, BadSample):
        return json.dumps(sample.args).encode()
    # Latin-1 keeps any bytes, so a bad encoding is still found when the caption is read.
    members = {role: content.decode("latin-1") for role, content in sample.text_members().items()}
    return json.dumps(members | {_KEY: sample.image_key}).encode()


class Listing:
    """A stand-in for `ShardReader`, whose samples have captions, labels and keys, but no image."""

    def __init__(self, shards: Sequence[Shard]) -> None:
        self.shards = shards
        self._root = files.cache_dir(KIND)
        self._mapped = lru_cache(_MAX_OPEN_FILES)(self._map)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.shards,)

    def path(self, shard: int, row: int) -> Path:
        """Return the file that holds a row."""
        return self._root / f"{self.shards[shard].identity}-{row - row % _FILE_ROWS}.v{VERSION}"

    def is_complete(self) -> bool:
        """Whether every stretch has its file."""
        return all(self.path(shard, rows[0]).exists() for shard, rows in stretches(self.shards))

    def write(self, stretch: Stretch, records: Sequence[bytes]) -> None:
        """Write the records of one stretch."""
        offsets = accumulate(map(len, records), initial=_OFFSET.itemsize * (len(records) + 1))
        content = np.fromiter(offsets, _OFFSET).tobytes() + b"".join(records)
        checksums.write(self.path(stretch.shard, stretch.rows[0]), content)
        self._mapped.cache_clear()

    def samples(self, stretch: Stretch) -> list[Sample | BadSample]:
        """Read all of a stretch, whose file must be there."""
        return list(self.read_each((stretch.shard, row) for row in stretch.rows))

    def is_current(self, stretch: Stretch) -> bool:
        """Whether a stretch's file is there, is intact, and lists no sample that had changed.

        A corrupted copy of a shard has the identity of the healthy one, so its file serves one run.
        """
        path = self.path(stretch.shard, stretch.rows[0])
        if not checksums.keep_if_intact(path):
            return False
        with suppress(OSError):
            os.utime(path)  # `vlp cache` takes this for the time of its last use.
        return record_of(CHANGED) not in path.read_bytes()

    def read(self, shard: int, row: int) -> Sample:
        """Read one sample, or raise the `BadSample` that reading it from its shard gave."""
        (sample,) = self.read_each([(shard, row)])
        if isinstance(sample, BadSample):
            raise BadSample(*sample.args)
        return sample

    def read_each(self, places: Iterable[SampleAddress]) -> Iterator[Sample | BadSample]:
        """Yield the sample at each place in turn, or the reason why it cannot be used."""
        for shard, row in places:
            number = row % _FILE_ROWS
            content = self._mapped(shard, row - number)
            start, end = np.frombuffer(content, _OFFSET, 2, _OFFSET.itemsize * number)
            record = json.loads(content[start:end].tobytes())
            if isinstance(record, list):
                yield BadSample(*record)
                continue
            key = record.pop(_KEY)
            members = {role: text.encode("latin-1") for role, text in record.items()}
            sample = Sample.of(members, self.shards[shard].caption_lines)
            sample.image_key = key
            yield sample

    def _map(self, shard: int, first: int) -> np.ndarray:
        return np.asarray(np.memmap(self.path(shard, first), mode="r"))
