"""Checksums for cached data, which are fast enough to test at every use."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from vlp.utils import console, files

TRAILER_BYTES = 32


def checksum(buffers: Iterable[Any]) -> str:
    """Return the XXH3 of bytes or contiguous arrays, as 32 hexadecimal digits."""
    state = xxhash.xxh3_128()
    for buffer in buffers:
        state.update(buffer)
    return state.hexdigest()


def content_key(content: bytes) -> int:
    """Return the signed 64-bit hash by which the cache knows an image or a caption."""
    return int.from_bytes(xxhash.xxh3_64_digest(content), "little", signed=True)


def write(path: Path, content: bytes) -> None:
    """Write a file atomically, with its checksum as a trailer. NumPy's reader ignores that."""
    with files.atomic(path) as scratch:
        scratch.write_bytes(content + checksum([content]).encode())


def keep_if_intact(path: Path) -> bool:
    """Return whether a file that `write` wrote is there and intact. A damaged one is deleted."""
    try:
        content = np.memmap(path, mode="r")
        if checksum([content[:-TRAILER_BYTES]]).encode() == content[-TRAILER_BYTES:].tobytes():
            return True
    except FileNotFoundError:
        return False
    except ValueError:  # An empty file cannot be mapped.
        pass
    discard(path)
    return False


def discard(path: Path) -> None:
    """Delete a damaged file of the cache, and say so."""
    console.warn(f"The cached {path} is damaged, and is made again.", any_rank=True)
    path.unlink(missing_ok=True)
