"""A locked tower's features on disk, so that each image is encoded once.

The folder is named by the weights and the preprocessing, and each file by its shard's content,
its rows and its view. A file appears whole, so a cache that was cut short carries on.
"""

import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from vlp import distributed
from vlp.data.images.picture import Picture
from vlp.data.limits import BadSample
from vlp.data.shards.index import Shard
from vlp.data.shards.reader import CHANGED, ShardReader
from vlp.data.views import FixedViews
from vlp.data.workers import reading
from vlp.errors import VlpError
from vlp.utils import console, files

VERSION = 1
_FILE_ROWS, _BATCH_ROWS = 2048, 64
_MAX_OPEN_FILES = 384
_UNUSABLE = np.finfo(np.float32).min.item()  # not NaN, which a tower can give by itself
_WORKER_TIMEOUT = 600

Piece = tuple[int, int, int]  # one file: a shard, its first row, and a view


class FeatureCache:
    def __init__(self, weights_digest: str, views: FixedViews, width: int, precision: str) -> None:
        name = files.digest(VERSION, weights_digest, repr(views.centre), precision)
        self.folder = files.cache_dir("features", name)
        self.views, self.width = views, width
        self._open: dict[tuple[str, int, int], np.ndarray] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_open": {}}

    def read(self, shard: Shard, row: int, view: int = 0) -> np.ndarray:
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

    def missing(self, shards: Sequence[Shard]) -> list[Piece]:
        return [
            (index, first, view)
            for index, shard in enumerate(shards)
            for first in range(0, shard.contents.samples, _FILE_ROWS)
            for view in range(self.views.count)
            if not self._is_whole(shard, first, view)
        ]

    def bytes_needed(self, shards: Sequence[Shard]) -> int:
        rows = sum(len(_rows(shards[shard], first)) for shard, first, _ in self.missing(shards))
        return rows * self.width * 4

    def bytes_free(self) -> int:
        return shutil.disk_usage(self.folder).free

    def fill(
        self, shards: Sequence[Shard], encode: Callable[[Tensor], Tensor], workers: int
    ) -> None:
        """All ranks share the work; machines with caches of their own then finish theirs."""
        place = distributed.RankInfo.from_environment()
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
                features, intact = [], True
                for _ in range(0, len(rows), _BATCH_ROWS):
                    pixels, usable, as_indexed = next(batches)
                    features.append(encode(pixels).float().cpu().where(usable[:, None], _UNUSABLE))
                    intact &= as_indexed
                    bar.advance(len(pixels))
                self._store(self._path(shards[shard], rows[0], view), torch.cat(features), intact)

    @staticmethod
    def _store(path: Path, features: Tensor, intact: bool) -> None:
        """A copy of a shard that has rotted shares its name, so its file serves one run only."""
        if not intact:
            path.with_suffix(".again").touch()
        with files.atomic(path) as scratch, scratch.open("wb") as file:
            np.save(file, features.numpy())
        if intact:
            path.with_suffix(".again").unlink(missing_ok=True)

    def _path(self, shard: Shard, first: int, view: int) -> Path:
        crop = f"-{view}-{files.digest(repr(self.views.others))}" if view else ""
        return self.folder / f"{shard.identity}-{first}{crop}.npy"

    def _is_whole(self, shard: Shard, first: int, view: int) -> bool:
        path = self._path(shard, first, view)
        if not path.exists() or path.with_suffix(".again").exists():
            return False
        return path.stat().st_size > len(_rows(shard, first)) * self.width * 4


def _rows(shard: Shard, first: int) -> range:
    return range(first, min(first + _FILE_ROWS, shard.contents.samples))


class _Decoder(Dataset):
    def __init__(
        self, reader: ShardReader, views: FixedViews, parts: list[tuple[int, range, int]]
    ) -> None:
        self.reader, self.views, self.parts = reader, views, parts

    def __len__(self) -> int:
        return len(self.parts)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor, bool] | Exception:
        """Pixels, which of them are usable, and whether all bytes were those that were indexed."""
        shard, rows, view = self.parts[index]
        pixels = torch.zeros(len(rows), self.views.size, self.views.size, 3, dtype=torch.uint8)
        usable, as_indexed = torch.ones(len(rows), dtype=torch.bool), True
        for slot, row in enumerate(rows):
            try:
                pixels[slot] = self.views.view(Picture(self.reader.read(shard, row).image), view)
            except BadSample as problem:
                usable[slot] = False  # the stream counts and replaces it when its turn comes
                as_indexed &= problem.reason != CHANGED.reason
            except (VlpError, OSError) as error:
                return error
        return pixels, usable, as_indexed
