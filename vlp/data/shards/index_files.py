"""The index on disk: `vlp-index.json` for a folder, and a `.spans` file for each shard.

A `.spans` file is one line of JSON (its shard's `Contents`), then the spans as little-endian int64.
"""

import json
from functools import lru_cache
from pathlib import Path

import numpy as np

from vlp.data.shards import storage
from vlp.data.shards.scan import Contents, Spans
from vlp.data.shards.storage import File
from vlp.errors import InputError
from vlp.utils import console, files

VERSION = 1
MANIFEST = "vlp-index.json"
SPANS_FOLDER = "vlp-index"
UNFINISHED_BUILD = ".vlp-build"


def read_manifest(folder: str) -> dict[str, Contents]:
    url = f"{folder}/{MANIFEST}"
    text = storage.read_small(url)
    if text is None:
        return {}
    return dict(_parse_manifest(text, url))


@lru_cache(1)  # finding the shards and opening them both need it, and it can be large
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
    entries = {name: shards[name]._asdict() for name in sorted(shards)}
    return json.dumps({"format": "vlp-index", "version": VERSION, "shards": entries}) + "\n"


def beside(file: File) -> Path:
    return Path(file.url).parent / SPANS_FOLDER / f"{file.name}.spans"


def beside_remote(file: File) -> str:
    return f"{storage.split(file.url)[0]}/{SPANS_FOLDER}/{file.name}.spans"


def cached(file: File) -> Path:
    """Named by the file's size and stamp, so it cannot go stale."""
    return files.cache_dir("index") / f"{files.digest(file.url, file.size, file.stamp)}.spans"


def write_spans(path: Path, contents: Contents, spans: Spans) -> None:
    header = json.dumps({"format": "vlp-spans", "version": VERSION, **contents._asdict()})
    with files.atomic(path) as scratch:
        scratch.write_bytes(header.encode() + b"\n" + spans.astype("<i8").tobytes())


def read_spans(path: Path) -> tuple[Contents, Spans] | None:
    """None where the file is absent or damaged: a scan makes it again."""
    try:
        return _parse_spans(path.read_bytes(), path)
    except OSError:
        return None


def fetch_spans(file: File) -> tuple[Contents, Spans] | None:
    """The spans beside a remote shard, or None where the server does not give whole ones."""
    url = beside_remote(file)
    try:
        data = storage.read_small(url)
    except InputError:
        return None
    return _parse_spans(data, storage.shown(url)) if data else None


def _parse_spans(data: bytes, source: Path | str) -> tuple[Contents, Spans] | None:
    header, _, table = data.partition(b"\n")
    try:
        contents = Contents(**files.parse_json(header, source, "vlp-spans", VERSION))
        return contents, np.frombuffer(table, "<i8").reshape(contents.samples, 3)
    except files.NewerFormat:
        raise
    except (ValueError, TypeError):
        return None
