"""The members of a tar, read in place.

Training parses one sample's headers for every image that it reads, where `tarfile` would cost
nearly as much as decoding a small JPEG. Nothing here extracts a file, so no name is ever a path.
"""

import mmap
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from vlp.data.limits import MAX_FILE_BYTES, file_too_large
from vlp.utils.arithmetic import ceil_div

BLOCK = 512
_END = bytes(BLOCK)
_REGULAR = b"07\0"
_MAX_HEADER_BYTES = 2**20

Buffer = bytes | mmap.mmap


class DamagedTar(Exception):
    """The error for an unreadable tar. Its message is meant to follow the shard's name."""


class Member(NamedTuple):
    """One file in a tar, with the offsets of its header and of its content."""

    name: str
    header: int  # A long name adds a header, and this is the first one's offset.
    start: int
    size: int

    @property
    def key(self) -> str:
        """Webdataset's key: the name up to the first dot of its last part."""
        folder, slash, base = self.name.rpartition("/")
        return folder + slash + base.partition(".")[0]

    @property
    def extension(self) -> str:
        """The name's last suffix, in lower case."""
        return self.name.rpartition(".")[2].lower()

    def read(self, buffer: Buffer) -> bytes:
        """Return the member's content from the tar's buffer."""
        if self.size > MAX_FILE_BYTES:
            raise file_too_large()
        return buffer[self.start : self.start + self.size]


@contextmanager
def mapped(path: Path) -> Iterator[Buffer]:
    """Map a file into memory, read-only, for the block."""
    with path.open("rb") as file:
        if os.fstat(file.fileno()).st_size == 0:
            yield b""
        else:
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as buffer:
                yield buffer


def members(buffer: Buffer, whole: bool = True) -> Iterator[Member]:
    """Yield the files of a `whole` tar, which is checked, or of a piece that starts on a header."""
    header = offset = 0
    long_name = None
    while whole or offset < len(buffer):
        block = buffer[offset : offset + BLOCK]
        if len(block) < BLOCK:
            raise DamagedTar("is cut off" if len(buffer) else "is an empty file")
        if block == _END:
            # Zeros with data after them are a hole, as an interrupted parallel download leaves.
            if whole and _has_data(buffer, offset):
                raise DamagedTar(f"has a hole of zeros at byte {offset:,}")
            return
        size = _size(block, offset, whole)
        kind = block[156]
        start = offset + BLOCK
        if start + size > len(buffer):
            raise DamagedTar("is cut off")
        offset = start + ceil_div(size, BLOCK) * BLOCK
        if kind in b"xL":
            extra = buffer[start : start + min(size, _MAX_HEADER_BYTES)]
            long_name = (_pax_path(extra) if kind == ord("x") else extra.rstrip(b"\0")) or long_name
            continue
        if kind in _REGULAR:
            name = (long_name or _short_name(block)).decode(errors="replace")
            # macOS adds a hidden twin of each file.
            if not name.rpartition("/")[2].startswith(".") and "__MACOSX/" not in name:
                yield Member(name, header, start, size)
        header = offset
        long_name = None


def _has_data(buffer: Buffer, start: int) -> bool:
    return any(buffer[at : at + 2**20].strip(b"\0") for at in range(start, len(buffer), 2**20))


def _size(block: bytes, offset: int, check: bool) -> int:
    try:
        size = int(block[124:136].strip(b" \0") or b"0", 8)
        # The checksum is taken with its own eight bytes read as spaces.
        field = block[148:156]
        if size < 0 or (check and int(field.strip(b" \0"), 8) != sum(block) - sum(field) + 256):
            raise ValueError
    except ValueError as error:
        problem = f"has a damaged header at byte {offset:,}" if offset else "is not a tar file"
        raise DamagedTar(problem) from error
    return size


def _short_name(block: bytes) -> bytes:
    name = block[:100].partition(b"\0")[0]
    if block[345] and block[257:263] == b"ustar\0":
        return block[345:500].partition(b"\0")[0] + b"/" + name
    return name


def _pax_path(records: bytes) -> bytes | None:
    _, marker, rest = records.partition(b" path=")
    return rest.partition(b"\n")[0] if marker else None


def groups(found: Iterable[Member]) -> Iterator[list[Member]]:
    """Yield the runs of neighbouring members that share a key. A repeated name starts a new run."""
    group: list[Member] = []
    key = None
    names = set[str]()
    for member in found:
        if member.key != key or member.name in names:
            if group:
                yield group
            group = []
            key = member.key
            names = set()
        group.append(member)
        names.add(member.name)
    if group:
        yield group
