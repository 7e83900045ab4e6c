"""The index on disk: `vlp-index.json` for a folder, and a `.spans` file for each shard.

A `.spans` file is one line of JSON (its shard's `Contents`), then the spans as little-endian int64.
"""

from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path

import numpy as np

from vlp.data.shards import storage
from vlp.data.shards.scan import Contents, Spans, spans_checksum
from vlp.data.shards.storage import File
from vlp.errors import InputError
from vlp.utils import console, files

VERSION = 1
MANIFEST = "vlp-index.json"
SPANS_FOLDER = "vlp-index"
UNFINISHED_BUILD = ".vlp-build"


def read_manifest(folder: str) -> dict[str, Contents]:
    """Return the entries of a folder's `vlp-index.json` by shard name, if it has one."""
    url = f"{folder}/{MANIFEST}"
    text = storage.read_small(url)
    if text is None:
        return {}
    return dict(_parse_manifest(text, url))


@lru_cache(1)  # Finding the shards and opening them both need it, and it can be large.
def _parse_manifest(text: bytes, url: str) -> dict[str, Contents]:
    try:
        document = files.parse_json(text, storage.shown(url), "vlp-index", VERSION)
        return {name: Contents(**entry) for name, entry in document["shards"].items()}
    except files.NewerFormat:
        raise
    except (InputError, KeyError, TypeError, AttributeError):
        console.warn(
            f"{storage.shown(url)} is damaged and is not used; `vlp shards index` mends it."
        )
        return {}


def manifest_text(shards: dict[str, Contents]) -> str:
    """Return the text of the `vlp-index.json` that lists these shards."""
    entries = {name: shards[name]._asdict() for name in sorted(shards)}
    return files.json_text("vlp-index", VERSION, {"shards": entries})


def beside(file: File) -> Path:
    """Return the path of the spans file beside a local shard."""
    return Path(file.url).parent / SPANS_FOLDER / f"{file.name}.spans"


def beside_remote(file: File) -> str:
    """Return the URL of the spans file beside a remote shard."""
    return f"{storage.split(file.url)[0]}/{SPANS_FOLDER}/{file.name}.spans"


def cached(file: File) -> Path:
    """Return the spans' path in the cache. It includes size and stamp, so it cannot go stale."""
    return files.cache_dir("index") / f"{files.digest(file.url, file.size, file.stamp)}.spans"


def write_spans(path: Path, contents: Contents, spans: Spans) -> None:
    """Write a spans file atomically."""
    header = files.json_text("vlp-spans", VERSION, contents._asdict())
    with files.atomic(path) as scratch:
        scratch.write_bytes(header.encode() + spans.astype("<i8").tobytes())


def read_spans(path: Path) -> tuple[Contents, Spans] | None:
    """Read a spans file, or return None if it is absent or damaged."""
    try:
        return _parse_spans(path.read_bytes(), path)
    except OSError:
        return None


def fetch_spans(file: File) -> tuple[Contents, Spans] | None:
    """Download the spans beside a remote shard, or return None if there are no whole ones."""
    url = beside_remote(file)
    data = storage.read_small(url)
    return _parse_spans(data, storage.shown(url)) if data else None


def stored_spans(file: File) -> Iterator[tuple[Contents, Spans]]:
    """Yield the intact spans that were stored for a shard of this size: beside it, then cached."""
    stored = fetch_spans(file) if file.is_remote else read_spans(beside(file))
    for each in (stored, read_spans(cached(file))):
        if each and each[0].size == file.size:
            yield each


def _parse_spans(data: bytes, source: Path | str) -> tuple[Contents, Spans] | None:
    header, _, table = data.partition(b"\n")
    try:
        contents = Contents(**files.parse_json(header, source, "vlp-spans", VERSION))
        if spans_checksum(table) != contents.checksum:
            return None
        return contents, np.frombuffer(table, "<i8").reshape(contents.samples, 3)
    except files.NewerFormat:
        raise
    except (ValueError, TypeError):
        return None
