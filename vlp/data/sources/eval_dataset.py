"""A data set read in place, for evaluation: any source, with no shards built first."""

import hashlib
import json
import os
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from functools import cache, cached_property
from itertools import islice
from pathlib import Path

import numpy as np

from vlp.data.shards.locate import looks_like_shards
from vlp.data.sources import Rejected, SourceOptions, open_source
from vlp.data.sources.catalog import Catalog, Entry
from vlp.errors import InputError, abbreviated, option
from vlp.utils.arithmetic import ceil_div

MAX_REJECTED = 0.5
_BLOCK_ENTRIES = 32_768


class Block:
    """Some entries of one source, with the rows that were rejected.

    `scratch` is the folder that holds any images that the source embeds.
    """

    def __init__(
        self, source: str, entries: list[Entry], rejections: list[Rejected], scratch: str
    ) -> None:
        self.source = source
        self.entries = entries
        self.rejections = rejections
        self._scratch = scratch

    def check(self, rejections: list[Rejected], total: int) -> None:
        """Refuse data of which over half is rejected, since a score on the rest would mislead."""
        if len(rejections) > MAX_REJECTED * total or not total:
            reasons = Counter(row.reason for row in rejections)
            hint = (
                f"Check {option('images', 'DIR')}."
                if "missing image" in reasons
                else "Check the files."
            )
            raise InputError(
                f"{len(rejections):,} of {total:,} rows of {self.source} cannot be used: "
                f"{abbreviated(f'{row.source} ({row.reason})' for row in rejections)}. {hint}"
            )

    @cached_property
    def keys(self) -> np.ndarray:
        """For each image, a number that changes when its file does. No file is read for it."""
        status = cache(os.stat)
        keys = np.zeros(len(self.entries), np.int64)
        for index, image in enumerate(entry.image for entry in self.entries):
            if image.path.startswith(self._scratch):
                identity = image.read()
            else:
                details = status(image.path)
                identity = json.dumps([*image, details.st_mtime_ns, details.st_ctime_ns]).encode()
            digest = hashlib.blake2b(identity, digest_size=8).digest()
            keys[index] = int.from_bytes(digest, "little", signed=True)
        return keys


class Blocks:
    """A source of any size, a block at a time, as often as it is iterated."""

    def __init__(self, source: str, options: SourceOptions | None = None) -> None:
        self.source = source
        self.opened = open_source(source, options)
        self.scratch = tempfile.TemporaryDirectory(prefix="vlp-")
        self.catalog = Catalog(self.opened, Path(self.scratch.name))
        self.rejections = list(self.catalog.rejections())
        self._block([]).check(self.rejections, self.catalog.rows)

    def _block(self, entries: list[Entry]) -> Block:
        return Block(self.source, entries, [], self.scratch.name)

    def __len__(self) -> int:
        return len(self.catalog)

    def __iter__(self) -> Iterator[Block]:
        # Equal blocks, so that no short last one can be mostly damaged by chance.
        entries = self.catalog.entries()
        count = ceil_div(len(self), _BLOCK_ENTRIES)
        while block := list(islice(entries, ceil_div(len(self), count))):
            yield self._block(block)


class EvalDataset(Block):
    """A whole data set's entries in memory. `limit` keeps a seeded subset."""

    def __init__(
        self, source: str, options: SourceOptions | None = None, limit: int | None = None
    ) -> None:
        self._options = options
        self._blocks = blocks = Blocks(source, options)  # Its folder holds any embedded images.
        with closing(blocks.catalog) as catalog:
            self.available = len(catalog)
            entries = list(catalog.entries())
            self.used_classes = {entry.label for entry in entries if entry.label}
            if limit:
                catalog.keep(limit)
                entries = list(catalog.entries())
        super().__init__(source, entries, blocks.rejections, blocks.scratch.name)
        self.classes = catalog.classes
        self.listed_classes = blocks.opened.classes
        self.fingerprint = catalog.fingerprint
        if (self.folder / "nshards.txt").is_file():
            self._complete_benchmark_layout(len(blocks.opened.files))

    def unlimited(self) -> "EvalDataset":
        """Return the same data set without its `limit`."""
        is_whole = len(self.entries) == self.available
        return self if is_whole else EvalDataset(self.source, self._options)

    @property
    def folder(self) -> Path:
        """The folder in which files that describe the data would stand."""
        path = Path(self.source).expanduser().absolute()
        return path if path.is_dir() else path.parent

    def beside(self, name: str) -> Path | None:
        """Find a file in that folder, or one folder up, where CLIP_benchmark keeps it."""
        return next(
            (p for f in (self.folder, self.folder.parent) if (p := f / name).is_file()), None
        )

    def _complete_benchmark_layout(self, shards: int) -> None:
        """Check CLIP_benchmark's count of shards, and split its captions, one on each line."""
        expected = (self.folder / "nshards.txt").read_text("utf-8-sig", "replace").strip()
        is_folder = Path(self.source).expanduser().is_dir()
        if is_folder and expected.isdecimal() and int(expected) != shards:
            raise InputError(
                f"{self.source} has {shards:,} shards, and its nshards.txt says {expected}. "
                "Fetch the rest."
            )
        self.entries = [
            replace(e, captions=[c for text in e.captions for c in text.splitlines() if c.strip()])
            for e in self.entries
        ]


def is_table(source: str) -> bool:
    """Return whether a source is a table or an annotation file, which has columns or splits."""
    if not (path := Path(source).expanduser()).is_dir():
        return not looks_like_shards(source)
    names = [name.lower() for name in os.listdir(path)]
    has_parquet = any(name.endswith(".parquet") for name in names)
    return any(name.startswith("metadata.") for name in names) or (
        has_parquet and not looks_like_shards(source)
    )


def benchmark_split(source: str, *splits: str) -> str | None:
    """Return the first of these splits, if `source` is the root of CLIP_benchmark's layout."""
    root = Path(source).expanduser()
    if not root.is_dir() or looks_like_shards(source):
        return None
    return next((str(root / s) for s in splits if (root / s / "nshards.txt").is_file()), None)
