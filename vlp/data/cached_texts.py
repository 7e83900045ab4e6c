"""Samples without their images, kept beside cached features so that a step reads no shard.

A file holds the offsets of its records as little-endian int64, and then the records. A record is
JSON: an object with a sample's text members, or a list with the reason why it is unusable.
"""

import json
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np

from vlp.data.limits import BadSample
from vlp.data.shards.reader import SampleAddress
from vlp.data.shards.sample import Sample
from vlp.utils import checksums

_MAX_OPEN_FILES = 192
_OFFSET = np.dtype("<i8")


def record_of(sample: Sample | BadSample) -> bytes:
    """Return the record of a sample, or of its damage."""
    if isinstance(sample, BadSample):
        return json.dumps(sample.args).encode()
    # Latin-1 keeps any bytes, so a bad encoding is still found when the caption is read.
    members = {role: content.decode("latin-1") for role, content in sample.text_members().items()}
    return json.dumps(members).encode()


def write(path: Path, records: Sequence[bytes]) -> None:
    """Write one file of records."""
    offsets = accumulate(map(len, records), initial=_OFFSET.itemsize * (len(records) + 1))
    checksums.write(path, np.fromiter(offsets, _OFFSET).tobytes() + b"".join(records))


class CachedTextReader:
    """A stand-in for `ShardReader`, whose samples have captions and labels but no image.

    `locate` gives the file of a shard's row, and the number of the row's record in it.
    `with_lines` holds the numbers of the shards that have `caption_lines`.
    """

    def __init__(
        self, locate: Callable[[int, int], tuple[Path, int]], with_lines: Collection[int] = ()
    ) -> None:
        self._locate = locate
        self._with_lines = with_lines
        self._mapped = lru_cache(_MAX_OPEN_FILES)(_mapped)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._locate, self._with_lines)

    def read(self, shard: int, row: int) -> Sample:
        """Read one sample, or raise the `BadSample` that reading it from its shard gave."""
        (sample,) = self.read_each([(shard, row)])
        if isinstance(sample, BadSample):
            raise BadSample(*sample.args)
        return sample

    def read_each(self, places: Iterable[SampleAddress]) -> Iterator[Sample | BadSample]:
        """Yield the sample at each place in turn, or the reason why it cannot be used."""
        for place in places:
            path, number = self._locate(*place)
            content = self._mapped(path)
            start, end = np.frombuffer(content, _OFFSET, 2, _OFFSET.itemsize * number)
            record = json.loads(content[start:end].tobytes())
            if isinstance(record, list):
                yield BadSample(*record)
            else:
                members = {role: text.encode("latin-1") for role, text in record.items()}
                yield Sample.of(members, place[0] in self._with_lines)


def _mapped(path: Path) -> np.ndarray:
    return np.asarray(np.memmap(path, mode="r"))
