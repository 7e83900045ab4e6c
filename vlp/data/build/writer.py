"""Turn catalog entries into webdataset samples in worker processes, and write them as shards."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from vlp.data.build.encode import ImageOptions, encode_image
from vlp.data.images.picture import Picture
from vlp.data.labels import segmentation_maps
from vlp.data.limits import BadSample
from vlp.data.shards import index_files, storage, tar
from vlp.data.shards.scan import scan
from vlp.data.sources.annotations import has_instances
from vlp.data.sources.catalog import Entry
from vlp.utils import files, parallel

_CHUNK_ENTRIES = 64
_CHUNK_BYTES = 8 * 2**20


@dataclass(slots=True)
class Prepared:
    """An entry whose files are ready to be written, or the problem that rejects it."""

    name: str
    lines: list[int | None]
    label: str | None
    members: dict[str, bytes]  # The keys are extensions.
    digest: bytes = b""  # This is the digest of the source's image file.
    problem: BadSample | None = None


def prepare_all(
    entries: Iterable[Entry], options: ImageOptions, workers: int | None
) -> Iterator[Prepared]:
    """Encode the entries' images in worker processes, and yield the results in order."""
    for chunk in parallel.ordered_map(partial(_prepare_chunk, options), _chunks(entries), workers):
        yield from chunk


def _chunks(entries: Iterable[Entry]) -> Iterator[list[Entry]]:
    chunk = []
    size = 0
    for entry in entries:
        chunk.append(entry)
        size += entry.image.size
        if len(chunk) == _CHUNK_ENTRIES or size > _CHUNK_BYTES:
            yield chunk
            chunk = []
            size = 0
    if chunk:
        yield chunk


def _prepare_chunk(options: ImageOptions, entries: list[Entry]) -> list[Prepared]:
    return [_prepare(entry, options) for entry in entries]


def _prepare(entry: Entry, options: ImageOptions) -> Prepared:
    prepared = Prepared(entry.name, entry.lines, entry.label, {})
    try:
        data = entry.image.read()
        extension, image = encode_image(data, options)
        prepared.members = {name: where.read() for name, where in entry.members.items()}
        extras = _with_checked_boxes(entry.extras, data)
    except BadSample as problem:
        prepared.problem = problem
        return prepared
    metadata = {"captions": entry.captions, "source": entry.name}
    if entry.label is not None:
        metadata["label"] = entry.label
    for name in sorted(extras):
        metadata[f"{name}_column" if name in metadata else name] = extras[name]
    text = json.dumps(metadata, ensure_ascii=False)
    # A file name that is not UTF-8 comes out as a JSON escape.
    prepared.members |= {extension: image, "json": text.encode(errors="backslashreplace")}
    if entry.captions:
        prepared.members["txt"] = entry.captions[0].encode()
    prepared.digest = hashlib.sha256(data).digest()[:16]
    return prepared


def _with_checked_boxes(extras: dict[str, Any], image: bytes) -> dict[str, Any]:
    """Check any boxes, and add the size that they refer to, as the image may be shrunk."""
    if not has_instances(extras):
        return extras
    height, width = segmentation_maps.frame(extras, Picture(image))
    for instance in extras["instances"]:
        if "bbox" in instance:
            segmentation_maps.box(instance, height, width)
    return extras | {"height": height, "width": width}


def write_shard(
    path: Path, samples: Iterator[dict[str, bytes]], first_key: int, count: int, size: int
) -> int:
    """Write up to `count` samples or about `size` bytes, and their spans. Return how many."""
    from webdataset import TarWriter

    written = 0
    with (
        files.atomic(path) as scratch,
        scratch.open("wb") as file,
        TarWriter(file, encoder=False, mtime=0, compress=False, user="", group="") as writer,
    ):
        for members in islice(samples, count):
            size -= writer.write({"__key__": f"{first_key + written:09d}", **members})
            written += 1
            if size <= 0:
                break
    stored = storage.stat(str(path))
    with tar.mapped(path) as buffer:
        index_files.write_spans(index_files.beside(stored), *scan(buffer, stored.size))
    return written
