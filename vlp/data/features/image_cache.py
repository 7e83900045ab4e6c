"""A frozen tower's features of a run's images, made once by all ranks together."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from vlp import distributed
from vlp.data.features import exchange, listing, store
from vlp.data.features.listing import Listing, Stretch
from vlp.data.features.store import FeatureStore
from vlp.data.features.table import FeatureTable
from vlp.data.images.picture import Picture
from vlp.data.limits import BadSample
from vlp.data.shards.index import Shard
from vlp.data.shards.reader import ShardReader
from vlp.data.shards.sample import Sample
from vlp.data.views import FixedViews
from vlp.data.workers import reading
from vlp.errors import VlpError
from vlp.utils import console, files

VERSION = store.VERSION
_BATCH_ROWS = 64
_WORKER_TIMEOUT = 600
_LISTING_BYTES = 1000  # This is an allowance for a sample's captions and metadata.

Piece = tuple[int, int, int]  # A piece is a shard, the first row of a stretch, and a view.


class _Work(NamedTuple):
    """The rows of a stretch that some views lack. Without its listing, those are all rows."""

    stretch: Stretch
    rows: Sequence[int]
    views: list[int]
    is_listed: bool


class _Decoded(NamedTuple):
    records: list[bytes]
    keys: list[int]  # These are the keys of the images that `pixels` holds.
    pixels: Tensor  # (views, images, size, size, 3)
    unreadable: list[int]


class FeatureCache:
    """The float32 features of every view of every image, found by the image's bytes.

    The centre view's features are those that evaluation keeps, and finds, for the same tower.
    """

    def __init__(self, weights_digest: str, views: FixedViews, width: int, precision: str) -> None:
        self.views = views
        self.width = width
        self._folders = [
            store.folder_of(weights_digest, views.describe(index), "pooled", precision)
            for index in range(views.count)
        ]
        self.folder = self._folders[0]
        self._tables: list[FeatureTable] = []

    def features(self, sample: Sample, view: int = 0) -> np.ndarray:
        """Return one view's features. Raises `BadSample` if its image did not decode."""
        if not self._tables:
            self._tables = [FeatureTable(FeatureStore(f).paths()) for f in self._folders]
        if (features := self._tables[view].get(sample.image_key)) is None:
            raise BadSample("unreadable image")
        return features

    def read(self, shard: Shard, row: int, view: int = 0) -> np.ndarray:
        """Return the `features` of a shard's row."""
        return self.features(Listing([shard]).read(0, row), view)

    def missing(self, shards: Sequence[Shard]) -> list[Piece]:
        """List the pieces of this rank's share that have images left to encode."""
        work = _Filling(self, shards).work()
        return [(w.stretch.shard, w.stretch.rows[0], view) for w in work for view in w.views]

    def bytes_needed(self, shards: Sequence[Shard]) -> int:
        """Return the disk space that the missing features of this rank's share will take."""
        return sum(
            len(work.rows) * (4 * self.width * len(work.views) + _LISTING_BYTES)
            for work in _Filling(self, shards).work()
        )

    def bytes_free(self) -> int:
        """Return the free space on the cache's disk."""
        return store.bytes_free()

    def fill(
        self, shards: Sequence[Shard], encode: Callable[[Tensor], Tensor], workers: int
    ) -> None:
        """Encode the images whose features are missing or damaged. Every rank calls this."""
        filling = _Filling(self, shards)
        with distributed.together():
            filling.encode(filling.work(), encode, workers)
            keys = filling.keys()
            held = [each.paths(keys) for each in filling.stores]
        listed = [filling.listing.path(shard, rows[0]) for shard, rows in filling.stretches]
        exchange.pooled(files.cache_dir(listing.KIND), listed)
        self._tables = [
            FeatureTable(exchange.pooled(folder, paths))
            for folder, paths in zip(self._folders, held, strict=True)
        ]


class _Filling:
    """One rank's part in filling a cache."""

    def __init__(self, cache: FeatureCache, shards: Sequence[Shard]) -> None:
        self.views = cache.views
        self.listing = Listing(shards)
        self.stretches = listing.own_stretches(shards)
        self.stores = [FeatureStore(folder) for folder in cache._folders]
        # Without this note, each run would fetch every shard that has a bad image.
        self.unreadable = FeatureStore(cache.folder / "unreadable")

    def keys(self) -> np.ndarray:
        """Return the keys of the share's images, once all of it is listed."""
        return np.concatenate([np.zeros(0, np.int64), *(self._keys(s)[1] for s in self.stretches)])

    def _keys(self, stretch: Stretch) -> np.ndarray:
        """Return a listed stretch's sound rows, and below them their images' keys."""
        samples = zip(stretch.rows, self.listing.samples(stretch), strict=True)
        pairs = [(row, each.image_key) for row, each in samples if isinstance(each, Sample)]
        return np.array(pairs, np.int64).reshape(-1, 2).T

    def work(self) -> list[_Work]:
        """Check what is cached, and list what is not."""
        work = []
        with console.progress("checking the cache", len(self.stretches)) as bar:
            for stretch in self.stretches:
                if not self.listing.is_current(stretch):
                    work.append(_Work(stretch, stretch.rows, [*range(self.views.count)], False))
                else:
                    rows, keys = self._keys(stretch)
                    lacking = ~np.array([each.held(keys) for each in self.stores])
                    lacking &= ~self.unreadable.held(keys)
                    if views := np.flatnonzero(lacking.any(1)).tolist():
                        work.append(_Work(stretch, rows[lacking.any(0)].tolist(), views, True))
                bar.advance()
        return work

    def encode(self, work: list[_Work], encode: Callable[[Tensor], Tensor], workers: int) -> None:
        """Do the work. Whatever ends it, the features that were made are kept."""
        if not work:
            return
        parts = [each._replace(rows=rows) for each in work for rows in _batches(each.rows)]
        decoder = _Decoder(ShardReader(self.listing.shards), self.views, parts)
        timeout = _WORKER_TIMEOUT if workers else 0
        try:
            with (
                reading(DataLoader(decoder, None, num_workers=workers, timeout=timeout)) as batches,
                console.progress("encoding images", sum(len(each.rows) for each in work)) as bar,
            ):
                for each in work:
                    records = []
                    for rows in _batches(each.rows):
                        decoded = next(batches)
                        records += decoded.records
                        self._keep(decoded, each.views, encode)
                        bar.advance(len(rows))
                    if not each.is_listed:
                        self.listing.write(each.stretch, records)
        finally:
            for kept in (*self.stores, self.unreadable):
                kept.flush()

    def _keep(
        self, decoded: _Decoded, views: list[int], encode: Callable[[Tensor], Tensor]
    ) -> None:
        keys = np.array(decoded.keys, np.int64)
        for view, pixels in zip(views, decoded.pixels, strict=True):
            if (is_new := ~self.stores[view].held(keys)).any():
                self.stores[view].add(keys[is_new], encode(pixels[is_new]).float().cpu())
        if count := len(decoded.unreadable):
            self.unreadable.add(np.array(decoded.unreadable, np.int64), torch.zeros(count, 1))


def _batches(rows: Sequence[int]) -> Iterator[Sequence[int]]:
    return (rows[start : start + _BATCH_ROWS] for start in range(0, len(rows), _BATCH_ROWS))


class _Decoder(Dataset):
    def __init__(self, reader: ShardReader, views: FixedViews, parts: list[_Work]) -> None:
        self.reader = reader
        self.views = views
        self.parts = parts

    def __len__(self) -> int:
        return len(self.parts)

    def __getitem__(self, index: int) -> _Decoded | Exception:
        part = self.parts[index]
        size = self.views.size
        pixels = torch.empty(len(part.views), len(part.rows), size, size, 3, dtype=torch.uint8)
        records = []
        keys: list[int] = []
        unreadable = []
        try:
            for sample in self.reader.read_each((part.stretch.shard, row) for row in part.rows):
                records.append(listing.record_of(sample))
                if isinstance(sample, BadSample):
                    continue
                try:
                    picture = Picture(sample.image)
                    for slot, view in enumerate(part.views):
                        pixels[slot, len(keys)] = self.views.view(picture, view)
                    keys.append(sample.image_key)
                except BadSample:  # The stream counts and replaces it when its turn comes.
                    unreadable.append(sample.image_key)
        except (VlpError, OSError) as error:
            return error
        return _Decoded(records, keys, pixels[:, : len(keys)], unreadable)
