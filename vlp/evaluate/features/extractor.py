"""The features of a data set, each computed once. An unreadable image is counted, never hidden."""

import tempfile
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from vlp.data.images.file_slice import FileSlice
from vlp.data.images.picture import Picture
from vlp.data.limits import BadSample
from vlp.data.sources import Rejected
from vlp.data.sources.catalog import Entry
from vlp.data.sources.eval_dataset import Block
from vlp.data.views import CentreView
from vlp.errors import InputError, abbreviated
from vlp.evaluate.features import store
from vlp.evaluate.features.distributed import DistributedExtractor, EncodeJob
from vlp.evaluate.features.store import FeatureStore, Rows
from vlp.inference import Model
from vlp.models.image.readout import POOLED, Readout
from vlp.utils import console, files

T = TypeVar("T")

_HALF_MAX = torch.finfo(torch.float16).max


class Selection:
    """The entries of a data set that a task uses, and an account of all others."""

    def __init__(self, examples: Block) -> None:
        self.examples, self.rejections = examples, list(examples.rejections)
        self.indices = np.arange(len(examples.entries))

    def __len__(self) -> int:
        return len(self.indices)

    @property
    def entries(self) -> list[Entry]:
        return [self.examples.entries[index] for index in self.indices]

    def only(self, places: np.ndarray) -> "Selection":
        chosen = Selection(self.examples)
        chosen.indices, chosen.rejections = self.indices[places], self.rejections
        return chosen

    def without(self, problems: dict[int, BadSample]) -> "Selection":
        """`problems` are by place in this selection."""
        entries, places = self.entries, np.arange(len(self))
        lost = [
            Rejected(entries[place].lines[0], entries[place].name, each.reason, each.detail)
            for place, each in sorted(problems.items())
        ]
        self.examples.check(lost, len(self))
        rest = self.only(places[~np.isin(places, list(problems))])
        rest.rejections = self.rejections + lost
        return rest

    def having(self, field: str) -> "Selection":
        """Those with a `label`, or with `captions`."""
        lacking = BadSample(f"no {field.removesuffix('s')}")
        return self.without(
            {i: lacking for i, e in enumerate(self.entries) if not getattr(e, field)}
        )

    def counts(self, prefix: str = "") -> dict[str, Any]:
        """For a result. What was left out is also said."""
        return {
            prefix + k: v
            for k, v in account(self.examples.source, len(self), self.rejections).items()
        }


def account(source: str, samples: int, rejections: list[Rejected]) -> dict[str, Any]:
    if rejections:
        listed = abbreviated(f"{row.source} ({row.reason})" for row in rejections)
        console.warn(f"Left out of {source}, and counted as rejected: {listed}.")
    reasons = Counter(row.reason for row in rejections)
    return {"samples": samples, "rejected": reasons.total(), "rejected_by_reason": dict(reasons)}


@dataclass
class Encoded:
    selection: Selection  # without the images that could not be read
    rows: Rows
    kept: np.ndarray  # their places in the selection that was asked for


class Extractor:
    def __init__(self, team: DistributedExtractor, cached: bool = True) -> None:
        self.team, self.model = team, team.model
        self.encoded = 0  # images that were not in the cache
        self._stores: dict[str, FeatureStore] = {}
        self._scratch = None if cached else tempfile.TemporaryDirectory(prefix="vlp-")

    @cached_property
    def tower_digest(self) -> str:
        return self.model.network.image.digest()

    def encode(
        self, selection: Selection, readout: Readout = POOLED, view: CentreView | None = None
    ) -> Encoded:
        view, keys = view or self.model.view, selection.examples.keys[selection.indices]
        wanted = self._store(readout, view)
        _, firsts = np.unique(keys, return_index=True)
        missing = np.sort(firsts[~wanted.holds(keys[firsts])])
        entries = selection.entries
        failed = self._fill(keys[missing], [entries[i].image for i in missing], readout, view)
        problems = {i: failed[key] for i, key in enumerate(keys.tolist()) if key in failed}
        kept = np.flatnonzero(~np.isin(keys, list(failed)))
        return Encoded(selection.without(problems), wanted.rows(keys[kept]), kept)

    def measure(
        self, job: EncodeJob[T], selection: Selection, entries: list[T]
    ) -> tuple[Selection, list[Any]]:
        """For work that no other task can use: the usable entries, and each one's result."""
        results: list[Any] = []
        with console.progress("scoring images", len(entries)) as bar:
            for _, found in self.team.map(job, entries):
                results += found
                bar.advance(len(found))
        self.encoded += len(results)
        problems = {i: each for i, each in enumerate(results) if isinstance(each, BadSample)}
        return selection.without(problems), [r for r in results if not isinstance(r, BadSample)]

    def _fill(
        self, keys: np.ndarray, images: list[FileSlice], readout: Readout, view: CentreView
    ) -> dict[int, BadSample]:
        """Returns the problems by key."""
        # Whatever is asked for, the pooled features are kept too: the next task may want them.
        stores = {each: self._store(each, view) for each in (readout, POOLED)}
        is_new = {each: ~kept.holds(keys) for each, kept in stores.items()}
        failed: dict[int, BadSample] = {}
        try:
            with console.progress("encoding images", len(images)) as bar:
                for start, results in self.team.map(partial(_encode, readout, view), images):
                    numbered = dict(enumerate(results, start))
                    failed |= {
                        int(keys[i]): r for i, r in numbered.items() if isinstance(r, BadSample)
                    }
                    for each, kept in stores.items():
                        new = [i for i in numbered if is_new[each][i] and keys[i] not in failed]
                        if new:
                            values = torch.from_numpy(np.stack([numbered[i][each] for i in new]))
                            kept.check_room(values[0].nbytes * (len(images) - start))
                            kept.add(keys[new], values)
                    self.encoded += len(results)
                    bar.advance(len(results))
        finally:
            for kept in stores.values():
                kept.flush()
        return failed

    def _store(self, readout: Readout, view: CentreView) -> FeatureStore:
        # A scratch folder serves one model, so it needs no digest.
        tower = None if self._scratch else self.tower_digest
        # fp32 adds nothing to the name, so that caches from before there was a choice still serve.
        precision = [] if self.model.precision == "fp32" else [self.model.precision]
        name = files.digest(store.VERSION, tower, repr(view), str(readout), *precision)
        if name not in self._stores:
            root = Path(self._scratch.name) if self._scratch else files.cache_dir("evaluation")
            self._stores[name] = FeatureStore(root / name)
        return self._stores[name]


def each_or_problem(work: Callable[[Model, T], Any], model: Model, items: Sequence[T]) -> list[Any]:
    """With its first argument given, a job that takes one item at a time."""
    results = []
    for item in items:
        try:
            results.append(work(model, item))
        except BadSample as problem:
            results.append(problem)
    return results


def check_finite(model: Model, *features: Tensor) -> None:
    if not all(each.isfinite().all() for each in features):
        raise InputError(
            f"{model.name} gives features that are not finite. It has diverged: use an earlier "
            "checkpoint."
        )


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
        values, pooled = values.float(), pooled.float()
        check_finite(model, values, pooled)
        if values.ndim == 3 and values.abs().max() < _HALF_MAX:  # patches fill disks
            values = values.half()
        pairs = zip(values.cpu().numpy(), pooled.cpu().numpy(), strict=True)
        rows += [{POOLED: own_pooled, readout: own} for own, own_pooled in pairs]
    in_order = iter(rows)
    return [result or next(in_order) for result in results]
