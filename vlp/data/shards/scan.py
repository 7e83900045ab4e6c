"""One pass over a shard: what it holds, and where each sample lies."""

import hashlib
import zlib
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from vlp.data.images import picture
from vlp.data.limits import BadSample
from vlp.data.shards import tar
from vlp.data.shards.sample import Sample, texts

Spans = NDArray[np.int64]
"""(samples, 3): the first byte, the length and the CRC-32 of each sample's run of members."""

_PROBES = 8
_PROBE_BYTES = 32 * 1024
_MAX_FIELDS = 64


class Contents(NamedTuple):
    """What the index says of one shard. It is a tuple, since there may be 100,000 of them."""

    size: int
    samples: int
    captioned: int
    labelled: int
    imageless: int  # Groups of members that have no image are not samples.
    text_fields: dict[str, int]  # For each JSON field, how many samples have text in it.
    probe: str = ""  # A digest of a few pieces of the file. It is empty if the file was not read.
    checksum: str = ""  # A digest of all spans, which is likewise empty.

    def captioned_in(self, field: str | None) -> int:
        """Return how many samples have captions, in the JSON field `field` if one is given."""
        return self.captioned if field is None else self.text_fields.get(field, 0)


def probe(read: Callable[[int, int], bytes], size: int) -> str:
    """Return a digest of evenly spaced pieces, which cheaply reveals a replaced shard."""
    last = max(0, size - _PROBE_BYTES)
    starts = sorted({last * index // (_PROBES - 1) for index in range(_PROBES)})
    pieces = b"".join(read(start, start + _PROBE_BYTES) for start in starts)
    return hashlib.sha256(pieces).hexdigest()[:16]


def scan(buffer: tar.Buffer, size: int) -> tuple[Contents, Spans]:
    """Read a whole tar, and return its contents and its samples' spans.

    `size` is the stored file's, which differs from the buffer's where that file is compressed.
    """
    spans = []
    captioned = 0
    labelled = 0
    fields: Counter[str] = Counter()
    with_image = set[str]()
    without_image = list[str]()
    for group in tar.groups(tar.members(buffer)):
        sample = Sample(buffer, group)
        base = sample.key.rpartition("/")[2]
        if "image" not in sample.roles:
            without_image.append(base)
            continue
        _refuse_merged_samples(group, sample)
        with_image.add(base)
        start, stop = group[0].header, group[-1].start + group[-1].size
        spans.append((start, stop - start, _crc(buffer, start, stop)))
        labelled += "cls" in sample.roles
        try:
            captioned += bool(sample.captions())
            fields.update(_text_fields(sample.metadata()))
        except BadSample:
            # The caption is damaged and not absent, so the stream will count and replace it.
            captioned += 1
    if apart := with_image.intersection(without_image):
        raise NeedsRebuild(f"keeps images apart from their captions (such as '{min(apart)}')")
    table = np.array(spans, dtype="<i8").reshape(-1, 3)
    contents = Contents(
        size=size,
        samples=len(table),
        captioned=captioned,
        labelled=labelled,
        imageless=len(without_image),
        text_fields=dict(fields.most_common(_MAX_FIELDS)),
        probe=probe(lambda start, stop: buffer[start:stop], len(buffer)),
        checksum=spans_checksum(table.tobytes()),
    )
    return contents, table


def spans_checksum(table: bytes) -> str:
    """Return the digest of a shard's spans, which stands for its whole content."""
    return hashlib.sha256(table).hexdigest()[:16]


def changed_rows(buffer: tar.Buffer, spans: Spans) -> list[int]:
    """Return the samples whose bytes no longer have their checksum."""
    return [
        row
        for row, (start, length, checksum) in enumerate(spans.tolist())
        if _crc(buffer, start, start + length) != checksum
    ]


def is_damage(changed: list[int], spans: Spans) -> bool:
    """Return whether a shard that kept its size has been damaged, as opposed to replaced."""
    return 0 < len(changed) < max(2, len(spans))


class NeedsRebuild(tar.DamagedTar):
    """A sound tar that is not laid out as webdataset needs."""


def _refuse_merged_samples(group: list[tar.Member], sample: Sample) -> None:
    """Refuse `a.1.jpg` beside `a.2.jpg`: they share the key `a`, so a reader would lose one."""
    pictures = [member.name for member in group if member.extension in picture.EXTENSIONS]
    if len(pictures) > 1:
        captioned = {member.name[:-4] for member in group if member.extension == "txt"}
        captioned &= {name.rpartition(".")[0] for name in pictures}
        if len(captioned) > 1 or sample.roles["image"].name.count(".") > sample.key.count(".") + 1:
            raise NeedsRebuild(f"has several images under one key ({pictures[0]}, {pictures[1]})")


def _crc(buffer: tar.Buffer, start: int, stop: int) -> int:
    with memoryview(buffer) as view:
        return zlib.crc32(view[start:stop])


def _text_fields(metadata: dict[str, object], prefix: str = "") -> list[str]:
    names = []
    for name, value in metadata.items():
        if isinstance(value, dict):
            names += _text_fields(value, f"{prefix}{name}.")
        elif texts(value):
            names.append(prefix + name)
    return names
