"""A locked tower's features on disk, so that each image is encoded once.

The folder is named by the weights and the preprocessing, and each file by its shard's content,
its rows and its view. A file appears whole and ends in a checksum, so a cache that was cut
short or damaged carries on.
"""

import io
import os
import shutil
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from vlp import distributed
from vlp.data import cached_texts
from vlp.data.images.picture import Picture
from vlp.data.limits import BadSample
from vlp.data.shards.index import Shard
from vlp.data.shards.reader import CHANGED, ShardReader
from vlp.data.views import FixedViews
from vlp.data.workers import reading
from vlp.errors import VlpError
from vlp.utils import checksums, console, files

VERSION = 2
_FILE_ROWS = 2048
_BATCH_ROWS = 64
_MAX_OPEN_FILES = 384
# This marks an image that does not decode. NaN would not do, since a tower can give it.
_UNUSABLE = np.finfo(np.float32).min.item()
_WORKER_TIMEOUT = 600
_TEXT_BYTES = 1000  # This is an allowance for a sample's captions and metadata.

Piece = tuple[int, int, int]  # A piece is one file: a shard, its first row, and a view.


class FeatureCache:
    """The float32 features of every view of every image, in memory-mapped files."""

    def __init__(self, weights_digest: str, views: FixedViews, width: int, precision: str) -> None:
        name = files.digest(VERSION, weights_digest, repr(views.centre), precision)
        self.folder = files.cache_dir("features", name)
        with suppress(OSError):
            os.utime(self.folder)  # `vlp cache` takes this for the time of its last use.
        self.views = views
        self.width = width
        self._open: dict[tuple[str, int, int], np.ndarray] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_open": {}}

    def read(self, shard: Shard, row: int, view: int = 0) -> np.ndarray:
        """Return one view's features. Raises `BadSample` if its image did not decode."""
        first = row - row % _FILE_ROWS
        key = shard.identity, first, view
        if key not in self._open:
            if len(self._open) >= _MAX_OPEN_FILES:
                del self._open[next(iter(self._open))]
            self._open[key] = np.asarray(np.load(self._path(shard, first, view), mmap_mode="r"))
        features = self._open[key][row - first]
        if features[0] == _UNUSABLE:
            raise BadSample("unreadable image")
        return features

    def text_reader(self, shards: Sequence[Shard]) -> cached_texts.CachedTextReader | None:
        """Return a reader of the cached captions, or None if any are missing."""
        has_all = all(self._texts_path(shard, first).exists() for shard, first in _files(shards))
        if not has_all:
            return None
        with_lines = {number for number, shard in enumerate(shards) if shard.caption_lines}
        return cached_texts.CachedTextReader(partial(self._locate, shards), with_lines)

    def _locate(self, shards: Sequence[Shard], shard: int, row: int) -> tuple[Path, int]:
        return self._texts_path(shards[shard], row - row % _FILE_ROWS), row % _FILE_ROWS

    def _texts_path(self, shard: Shard, first: int) -> Path:
        return self.folder / f"{shard.identity}-{first}.texts"

    def missing(self, shards: Sequence[Shard]) -> list[Piece]:
        """List the files that are absent or incomplete."""
        return [
            (index, first, view)
            for index, shard in enumerate(shards)
            for first in range(0, shard.contents.samples, _FILE_ROWS)
            for view in range(self.views.count)
            if not self._is_whole(shard, first, view)
        ]

    def bytes_needed(self, shards: Sequence[Shard]) -> int:
        """Return the disk space that the missing files will take."""
        rows = sum(len(_rows(shards[shard], first)) for shard, first, _ in self.missing(shards))
        return rows * (self.width * 4 + _TEXT_BYTES // self.views.count)

    def bytes_free(self) -> int:
        """Return the free space on the cache's disk."""
        return shutil.disk_usage(self.folder).free

    def fill(
        self, shards: Sequence[Shard], encode: Callable[[Tensor], Tensor], workers: int
    ) -> None:
        """Encode the images whose features are missing or damaged.

        All ranks share the work first. Machines that do not share a cache then finish their own.
        """
        place = distributed.RankInfo.from_environment()
        with distributed.together():
            self._discard_damaged(_files(shards)[place.local_rank :: place.local_world])
        for member, members in ((place.rank, place.world), (place.local_rank, place.local_world)):
            with distributed.together():
                missing = self.missing(shards)
            with distributed.together():
                self._write(
                    shards,
                    missing[distributed.share(len(missing), members, member)],
                    encode,
                    workers,
                )

    def _discard_damaged(self, stretches: list[tuple[Shard, int]]) -> None:
        with console.progress("checking the cache", len(stretches)) as bar:
            for shard, first in stretches:
                checksums.keep_if_intact(self._texts_path(shard, first))
                for view in range(self.views.count):
                    checksums.keep_if_intact(self._path(shard, first, view))
                bar.advance()

    def _write(
        self,
        shards: Sequence[Shard],
        pieces: list[Piece],
        encode: Callable[[Tensor], Tensor],
        workers: int,
    ) -> None:
        if not pieces:
            return
        jobs = [(shard, _rows(shards[shard], first), view) for shard, first, view in pieces]
        parts = [
            (shard, rows[i : i + _BATCH_ROWS], view)
            for shard, rows, view in jobs
            for i in range(0, len(rows), _BATCH_ROWS)
        ]
        decoder = _Decoder(ShardReader(shards), self.views, parts)
        timeout = _WORKER_TIMEOUT if workers else 0
        with (
            reading(DataLoader(decoder, None, num_workers=workers, timeout=timeout)) as batches,
            console.progress("encoding images", sum(len(job[1]) for job in jobs)) as bar,
        ):
            for shard, rows, view in jobs:
                features = []
                records = []
                intact = True
                for _ in range(0, len(rows), _BATCH_ROWS):
                    pixels, usable, as_indexed, texts = next(batches)
                    records += texts
                    features.append(encode(pixels).float().cpu().where(usable[:, None], _UNUSABLE))
                    intact &= as_indexed
                    bar.advance(len(pixels))
                if view == 0:
                    cached_texts.write(self._texts_path(shards[shard], rows[0]), records)
                self._store(self._path(shards[shard], rows[0], view), torch.cat(features), intact)

    @staticmethod
    def _store(path: Path, features: Tensor, intact: bool) -> None:
        """Write one file, and mark it for encoding again unless its samples were `intact`.

        A corrupted copy of a shard has the same identity as a healthy one, so its features must
        serve one run only.
        """
        if not intact:
            path.with_suffix(".again").touch()
        np.save(content := io.BytesIO(), features.numpy())
        checksums.write(path, content.getvalue())
        if intact:
            path.with_suffix(".again").unlink(missing_ok=True)

    def _path(self, shard: Shard, first: int, view: int) -> Path:
        crop = f"-{view}-{files.digest(repr(self.views.others))}" if view else ""
        return self.folder / f"{shard.identity}-{first}{crop}.npy"

    def _is_whole(self, shard: Shard, first: int, view: int) -> bool:
        path = self._path(shard, first, view)
        has_texts = view > 0 or self._texts_path(shard, first).exists()
        return has_texts and path.exists() and not path.with_suffix(".again").exists()


def _files(shards: Sequence[Shard]) -> list[tuple[Shard, int]]:
    """List the shard and the first row of each stretch that has files of its own."""
    return [(s, first) for s in shards for first in range(0, s.contents.samples, _FILE_ROWS)]


def _rows(shard: Shard, first: int) -> range:
    return range(first, min(first + _FILE_ROWS, shard.contents.samples))


class _Decoder(Dataset):
    def __init__(
        self, reader: ShardReader, views: FixedViews, parts: list[tuple[int, range, int]]
    ) -> None:
        self.reader = reader
        self.views = views
        self.parts = parts

    def __len__(self) -> int:
        return len(self.parts)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor, bool, list[bytes]] | Exception:
        """Return pixels, which are usable, whether all bytes matched the index, and the texts."""
        shard, rows, view = self.parts[index]
        pixels = torch.zeros(len(rows), self.views.size, self.views.size, 3, dtype=torch.uint8)
        usable = torch.ones(len(rows), dtype=torch.bool)
        as_indexed = True
        records: list[bytes] = []
        samples = self.reader.read_each((shard, row) for row in rows)
        try:
            for slot, sample in enumerate(samples):
                try:
                    if isinstance(sample, BadSample):
                        raise BadSample(*sample.args)
                    pixels[slot] = self.views.view(Picture(sample.image), view)
                    records.append(cached_texts.record_of(sample))
                except BadSample as problem:
                    usable[slot] = False  # The stream counts and replaces it when its turn comes.
                    as_indexed &= problem.reason != CHANGED.reason
                    records.append(cached_texts.record_of(problem))
        except (VlpError, OSError) as error:
            return error
        return pixels, usable, as_indexed, records
