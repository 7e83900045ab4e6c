"""Compute a data set's features once, and count the images that cannot be read."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from vlp.data.features import store
from vlp.data.features.store import FeatureStore, Rows
from vlp.data.images.file_slice import FileSlice
from vlp.data.images.picture import Picture
from vlp.data.limits import BadSample
from vlp.data.sources import Rejected
from vlp.data.sources.catalog import Entry
from vlp.data.sources.eval_dataset import Block
from vlp.data.views import CentreView
from vlp.errors import InputError, abbreviated
from vlp.evaluate.features.distributed import DistributedExtractor, EncodeJob
from vlp.inference import Model
from vlp.models.image.readout import POOLED, Readout
from vlp.utils import checksums, console, files, scratch

T = TypeVar("T")

_HALF_MAX = torch.finfo(torch.float16).max


class Selection:
    """The entries of a data set that a task uses, with the reason why each other one is not."""

    def __init__(self, examples: Block) -> None:
        self.examples = examples
        self.rejections = list(examples.rejections)
        self.indices = np.arange(len(examples.entries))

    def __len__(self) -> int:
        return len(self.indices)

    @property
    def entries(self) -> list[Entry]:
        """The selected entries, in order."""
        return [self.examples.entries[index] for index in self.indices]

    def only(self, places: np.ndarray) -> "Selection":
        """Return the selection of the entries at these positions."""
        chosen = Selection(self.examples)
        chosen.indices = self.indices[places]
        chosen.rejections = self.rejections
        return chosen

    def without(self, problems: dict[int, BadSample]) -> "Selection":
        """Return the selection with these entries rejected. `problems` is keyed by position."""
        entries = self.entries
        places = np.arange(len(self))
        lost = [
            Rejected(entries[place].lines[0], entries[place].name, each.reason, each.detail)
            for place, each in sorted(problems.items())
        ]
        self.examples.check(lost, len(self))
        rest = self.only(places[~np.isin(places, list(problems))])
        rest.rejections = self.rejections + lost
        return rest

    def having(self, field: str) -> "Selection":
        """Return the selection of the entries that have a `label`, or that have `captions`."""
        lacking = BadSample(f"no {field.removesuffix('s')}")
        return self.without(
            {i: lacking for i, e in enumerate(self.entries) if getattr(e, field) in (None, [])}
        )

    def counts(self, prefix: str = "") -> dict[str, Any]:
        """Return the counts for a result, and warn about the entries that were rejected."""
        return {
            prefix + k: v
            for k, v in account(self.examples.source, len(self), self.rejections).items()
        }


def account(source: str, samples: int, rejections: list[Rejected]) -> dict[str, Any]:
    """Count the samples and the rejections by reason, and warn about the rejections."""
    if rejections:
        listed = abbreviated(f"{row.source} ({row.reason})" for row in rejections)
        console.warn(f"Left out of {source}, and counted as rejected: {listed}.")
    reasons = Counter(row.reason for row in rejections)
    return {"samples": samples, "rejected": reasons.total(), "rejected_by_reason": dict(reasons)}


@dataclass
class EncodedImages:
    """The features of a selection's readable images."""

    selection: Selection
    """The selection without the images that could not be read."""
    rows: Rows
    kept: np.ndarray
    """The positions of those images in the selection that was encoded."""


class Extractor:
    """An extractor runs a model on images, and caches the features on disk.

    Without `cached`, the features go to a temporary folder and not to `VLP_CACHE`.
    """

    def __init__(self, team: DistributedExtractor, cached: bool = True) -> None:
        self.team = team
        self.model = team.model
        self.encoded = 0  # This counts the images that were not in the cache.
        self._stores: dict[str, FeatureStore] = {}
        self._scratch = None if cached else scratch.Folder()

    @cached_property
    def tower_digest(self) -> str:
        """The digest of the image encoder's weights, which names its cache."""
        return self.model.network.image.digest()

    def encode(
        self, selection: Selection, readout: Readout = POOLED, view: CentreView | None = None
    ) -> EncodedImages:
        """Return the features of a selection, and compute those that are not cached yet."""
        view = view or self.model.view
        keys = selection.examples.keys[selection.indices]
        cache = self._store(readout, view)
        firsts = np.sort(np.unique(keys, return_index=True)[1])
        missing = firsts[~cache.holds(keys[firsts])]
        entries = selection.entries
        failed = self._fill(keys[missing], [entries[i].image for i in missing], readout, view)
        problems = {i: failed[key] for i, key in enumerate(keys.tolist()) if key in failed}
        kept = np.flatnonzero(~np.isin(keys, list(failed)))
        return EncodedImages(selection.without(problems), cache.rows(keys[kept]), kept)

    def encode_texts(self, texts: Sequence[str]) -> Tensor:
        """Return `Model.text_vectors`. All ranks share the texts that are not cached yet."""
        cache = self._text_store
        keys = np.array([checksums.content_key(t.encode(errors="surrogatepass")) for t in texts])
        firsts = np.sort(np.unique(keys, return_index=True)[1])
        missing = firsts[~cache.holds(keys[firsts])]
        try:
            for start, rows in self.team.map(_text_vectors, [texts[i] for i in missing]):
                cache.add(
                    keys[missing[start : start + len(rows)]], torch.from_numpy(np.stack(rows))
                )
        finally:
            cache.flush()
        return cache.rows(keys)[:]

    @cached_property
    def _text_store(self) -> FeatureStore:
        if self._scratch:
            return FeatureStore(self._scratch.path / "texts")
        digest = self.model.network.digest()
        return FeatureStore(store.folder_of(digest, "", "text vectors", self.model.precision))

    def measure(
        self, job: EncodeJob[T], selection: Selection, entries: list[T]
    ) -> tuple[Selection, list[Any]]:
        """Run a job whose results are not cached. Return the usable entries and their results."""
        results: list[Any] = []
        with console.progress("scoring images", len(entries)) as bar:
            for _, part in self.team.map(job, entries):
                results += part
                bar.advance(len(part))
        self.encoded += len(results)
        problems = {i: each for i, each in enumerate(results) if isinstance(each, BadSample)}
        return selection.without(problems), [r for r in results if not isinstance(r, BadSample)]

    def _fill(
        self, keys: np.ndarray, images: list[FileSlice], readout: Readout, view: CentreView
    ) -> dict[int, BadSample]:
        """Encode these images into the cache, and return the problem of each bad one by key."""
        # The pooled features are always kept too, because the next task may want them.
        stores = {each: self._store(each, view) for each in (readout, POOLED)}
        is_new = {each: ~cache.holds(keys) for each, cache in stores.items()}
        failed: dict[int, BadSample] = {}
        try:
            with console.progress("encoding images", len(images)) as bar:
                for start, results in self.team.map(partial(_encode, readout, view), images):
                    numbered = dict(enumerate(results, start))
                    failed |= {
                        int(keys[i]): r for i, r in numbered.items() if isinstance(r, BadSample)
                    }
                    for each, cache in stores.items():
                        new = [i for i in numbered if is_new[each][i] and keys[i] not in failed]
                        if new:
                            values = torch.from_numpy(np.stack([numbered[i][each] for i in new]))
                            cache.check_room(values[0].nbytes * (len(images) - start))
                            cache.add(keys[new], values)
                    self.encoded += len(results)
                    bar.advance(len(results))
        finally:
            for cache in stores.values():
                cache.flush()
        return failed

    def _store(self, readout: Readout, view: CentreView) -> FeatureStore:
        kind = repr(view), str(readout), self.model.precision
        if (name := files.digest(kind)) not in self._stores:
            # A scratch folder serves one model, so it needs no digest of the weights.
            self._stores[name] = FeatureStore(
                self._scratch.path / name
                if self._scratch
                else store.folder_of(self.tower_digest, *kind)
            )
        return self._stores[name]


def each_or_problem(work: Callable[[Model, T], Any], model: Model, items: Sequence[T]) -> list[Any]:
    """Apply `work` to each item, and return a `BadSample` in place of each result that fails.

    `partial(each_or_problem, work)` is an `EncodeJob`.
    """
    results = []
    for item in items:
        try:
            results.append(work(model, item))
        except BadSample as problem:
            results.append(problem)
    return results


def check_finite(model: Model, *features: Tensor) -> None:
    """Refuse a model whose features hold NaN or infinity."""
    if not all(each.isfinite().all() for each in features):
        raise InputError(
            f"{model.name} gives features that are not finite. It has diverged: use an earlier "
            "checkpoint."
        )


def _text_vectors(model: Model, texts: Sequence[str]) -> list[Any]:
    return list(model.text_vectors(texts).numpy())


def _encode(
    readout: Readout, view: CentreView, model: Model, images: Sequence[FileSlice]
) -> list[Any]:
    results: list[Any] = [None] * len(images)

    def pixels(index: int) -> Tensor | None:
        try:
            return view(Picture(images[index].read()))
        except BadSample as problem:
            results[index] = problem
            return None

    rows = []
    for batch in model.decode(range(len(images)), pixels):
        with model.autocast():
            values, pooled = readout(model.network.image, batch.to(model.device))
        values = values.float()
        pooled = pooled.float()
        check_finite(model, values, pooled)
        if values.ndim == 3 and values.abs().max() < _HALF_MAX:  # Patches would fill a disk.
            values = values.half()
        pairs = zip(values.cpu().numpy(), pooled.cpu().numpy(), strict=True)
        rows += [{POOLED: pooled_row, readout: row} for row, pooled_row in pairs]
    in_order = iter(rows)
    return [result or next(in_order) for result in results]
