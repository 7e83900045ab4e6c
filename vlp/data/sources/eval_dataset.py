"""A data set read in place, for evaluation: any source, with no shards built first."""

import json
import os
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import replace
from functools import cache, cached_property
from itertools import islice
from pathlib import Path
from typing import Self

import numpy as np

from vlp.data.labels.class_names import read_text_list
from vlp.data.labels.legend import Legend
from vlp.data.limits import BadSample
from vlp.data.shards import benchmark, side_files, storage
from vlp.data.shards.locate import find_shards, looks_like_shards
from vlp.data.sources import Record, Rejected, SourceOptions, open_source
from vlp.data.sources.catalog import Catalog, Entry
from vlp.data.sources.records import Rows
from vlp.data.sources.repositories import columnar_files, is_table_name
from vlp.errors import InputError, abbreviated, option
from vlp.utils import checksums, scratch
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
        """For each image, a number that changes when its file does.

        An image inside a shard or a table is known by its bytes, as in training. No other is read.
        """
        status = cache(os.stat)
        keys = np.zeros(len(self.entries), np.int64)
        for index, image in enumerate(entry.image for entry in self.entries):
            details = status(image.path)
            identity = json.dumps([*image, details.st_mtime_ns, details.st_ctime_ns]).encode()
            if image.start or image.path.startswith(self._scratch):
                with suppress(BadSample):  # It is rejected when it is encoded.
                    identity = image.read()
            keys[index] = checksums.content_key(identity)
        return keys


def _kept_apart(rows: Rows) -> Rows:
    """Make each row that embeds an image a sample of its own, even if its bytes are repeated.

    Rows that have only captions still join, since that is how a table gives an image several.
    """
    for number, row in enumerate(rows):
        if isinstance(row, Record) and isinstance(row.image, bytes) and not row.identity:
            is_labelled = row.label is not None or "labels" in row.extras
            row.identity = f"row {number}" if is_labelled or not row.captions else None
        yield row


class Blocks:
    """A source of any size, a block at a time, as often as it is iterated."""

    def __init__(self, source: str, options: SourceOptions | None = None) -> None:
        self.source, self.options = source, options or SourceOptions()
        self.opened = open_source(source, options)
        self.opened.rows = _kept_apart(self.opened.rows)
        self.scratch = scratch.Folder()
        self.catalog = Catalog(self.opened, self.scratch.path)
        self.rejections = list(self.catalog.rejections())
        self._block([]).check(self.rejections, self.catalog.rows)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self.scratch:
            self.catalog.close()

    def _block(self, entries: list[Entry]) -> Block:
        return Block(self.source, entries, [], self.scratch.name)

    def group_column(self) -> str | None:
        """Return the column by which the build of these shards kept groups together."""
        urls = self.opened.files
        return side_files.group_column(storage.split(urls[0])[0]) if urls else None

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
        _refuse_incomplete_split(source)
        self._options = options
        self._blocks = blocks = Blocks(source, options)  # Its folder holds any embedded images.
        with closing(blocks.catalog) as catalog:
            self.available = len(catalog)
            entries = list(catalog.entries())
            self.used_classes = {entry.label for entry in entries if entry.label is not None}
            if limit:
                catalog.keep(limit)
                entries = list(catalog.entries())
        super().__init__(source, entries, blocks.rejections, blocks.scratch.name)
        self.classes = catalog.classes
        self.listed_classes = blocks.opened.classes
        self.fingerprint = catalog.fingerprint
        self.shard_urls = blocks.opened.files
        self.encoding = options.encoding if options else None

    def unlimited(self) -> "EvalDataset":
        """Return the same data set without its `limit`."""
        is_whole = len(self.entries) == self.available
        return self if is_whole else EvalDataset(self.source, self._options)

    @property
    def folder(self) -> Path:
        """The folder in which files that describe the data would stand."""
        path = Path(self.source).expanduser().absolute()
        return path if path.is_dir() else path.parent

    def beside(self, name: str, above: bool = True) -> Path | None:
        """Find a file in that folder or, with `above`, one folder up, as in CLIP_benchmark.

        One that lies beside remote shards is fetched.
        """
        folder = storage.split(self.shard_urls[0])[0] if self.shard_urls else str(self.folder)
        if not storage.is_remote(folder):
            folders = [Path(folder), Path(folder).parent][: 1 + above]
            return next((path for each in folders if (path := each / name).is_file()), None)
        if found := side_files.read(folder, name, above):
            (copy := self._blocks.scratch.path / name).write_bytes(found[1])
            return copy
        return None

    def group_column(self) -> str | None:
        """Return the column by which the build of these shards kept groups together."""
        return self._blocks.group_column()

    def templates(self) -> list[str] | None:
        """Return the prompt templates that the data brings, as in CLIP_benchmark's layout."""
        if self.shard_urls:
            lines = (self._blocks.opened.templates or "").splitlines()
            return [line.strip() for line in lines if line.strip()] or None
        file = self.beside(benchmark.TEMPLATES_FILE)
        return read_text_list(file, "The file", self.encoding) if file else None

    def legend(self) -> Legend | None:
        """Return the legend that a build stored with the shards' masks."""
        text = self._blocks.opened.legend
        return (
            Legend.parse(text, f"The {side_files.LEGEND_FILE} of {self.source}") if text else None
        )


def _refuse_incomplete_split(source: str) -> None:
    """Check CLIP_benchmark's count of shards, since a score on some of them would mislead."""
    folder = benchmark.as_folder(source)
    if folder and (expected := benchmark.shard_count(folder)) is not None:
        shards = len(find_shards(source))
        if shards != expected:
            raise InputError(
                f"{storage.shown(source)} has {shards:,} shards, and its {benchmark.COUNT_FILE} "
                f"says {expected}. Fetch the rest."
            )


def is_table(source: str) -> bool:
    """Return whether a source is a table or an annotation file, which has columns or splits."""
    if not (path := Path(source).expanduser()).is_dir():
        return is_table_name(source) or not looks_like_shards(source)
    names = [name.lower() for name in os.listdir(path)]
    return any(name.startswith("metadata.") for name in names) or (
        not looks_like_shards(source) and bool(columnar_files(path))
    )


def benchmark_split(source: str, *splits: str) -> str | None:
    """Return the first of these splits, if `source` is the root of CLIP_benchmark's layout."""
    if not storage.is_remote(source) and looks_like_shards(source):
        return None
    return benchmark.split_folder(source, *splits)


def with_split(source: str, options: SourceOptions, *usual: str) -> tuple[str, SourceOptions]:
    """Return what to open, and how. For a benchmark's root, that is a split's own folder.

    The split is the one that the options name, or else the first of the `usual` ones.
    """
    folder = benchmark_split(source, *([options.split] if options.split else usual))
    return (folder, replace(options, split=None)) if folder else (source, options)
