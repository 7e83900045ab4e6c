"""Shards that a `pipe:` command prints, read through webdataset's opener."""

import hashlib
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

_PIECE_BYTES = 2**20


def output(url: str) -> Iterator[bytes]:
    """Yield what the command prints. Raises `OSError` at the end if it failed."""
    pipe = _open(url)
    try:
        while piece := pipe.stream.read(_PIECE_BYTES):
            yield piece
        if status := pipe.proc.wait():
            raise OSError(f"its command ended with code {status}")
    finally:
        with suppress(OSError):  # A command may well fail when its reader leaves early.
            pipe.close()


def stamp(url: str) -> str:
    """Return a digest of the output's first megabyte, which stands in for a time of change."""
    digest = hashlib.sha256()
    for piece in output(url):
        digest.update(piece)
        if len(piece) == _PIECE_BYTES:
            break
    return digest.hexdigest()[:24]


def _open(url: str) -> Any:
    from webdataset.gopen import gopen_pipe

    return gopen_pipe(url)
