"""What the tools share: their options, and one pass over the features of a source of any size."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from vlp import distributed
from vlp.data.sources import SourceOptions
from vlp.data.sources.catalog import Entry
from vlp.data.sources.eval_dataset import Blocks
from vlp.errors import refuse_unknown_options
from vlp.evaluate.features.extractor import Extractor, Selection, account
from vlp.evaluate.runner import join_launcher, on_all_ranks
from vlp.inference import LoadOptions, Model, ModelLike, as_model
from vlp.models.image.readout import POOLED
from vlp.utils import host
from vlp.utils.typed_result import TypedResult

T = TypeVar("T")


class SourceKeywords(LoadOptions, total=False):
    """All of `ScanOptions` but `images`, which is the name of another argument in `tag`."""

    image_column: str | int | None
    caption_column: str | int | None
    caption_template: str | None
    label_column: str | int | None
    encoding: str | None
    sheet: str | None
    split: str | None
    delimiter: str | None
    where: str | Sequence[str] | None
    caption_ending: str | None


class ScanOptions(SourceKeywords, total=False):
    """The keyword arguments of `vlp.load`, and those with which `build_shards` reads a source."""

    images: str | os.PathLike[str] | None


class ScanResult(TypedResult):
    """The counts that every pass over a source reports."""

    samples: int
    """How many images were read."""
    rejected: int
    """How many of the source's rows could not be used."""
    rejected_by_reason: dict[str, int]
    encoded_images: int
    """How many images were encoded, and not read from the feature cache."""


class Scan:
    """One pass over a source, a block at a time, that reads and fills the feature cache."""

    def __init__(self, extractor: Extractor, blocks: Blocks) -> None:
        self.extractor = extractor
        self.blocks = blocks
        self.readout = POOLED
        self.samples = 0
        self.rejections = list(blocks.rejections)
        self.numbers = np.zeros(0, np.int64)
        """The places in the source of the entries that were last yielded."""

    def __iter__(self) -> Iterator[tuple[list[Entry], Tensor]]:
        """Yield each block's readable entries with their features, by default the pooled ones."""
        return ((entries, features) for entries, features, _ in self.with_pooled())

    def with_pooled(self) -> Iterator[tuple[list[Entry], Tensor, Tensor]]:
        """Yield those, and the pooled features too, which any pass leaves in the cache."""
        self.samples, self.rejections, first = 0, list(self.blocks.rejections), 0
        for block in self.blocks:
            encoded = self.extractor.encode(Selection(block), self.readout)
            self.samples += len(encoded.selection)
            self.rejections += encoded.selection.rejections
            self.numbers = first + encoded.selection.indices
            first += len(block.entries)
            features = encoded.rows[:]
            is_pooled = self.readout == POOLED
            pooled = features if is_pooled else self.extractor.encode(encoded.selection).rows[:]
            yield encoded.selection.entries, features, pooled

    def counts(self) -> dict[str, Any]:
        """Return the fields of a `ScanResult`, and warn of any rejected rows."""
        counts = account(self.blocks.source, self.samples, self.rejections)
        return counts | {"encoded_images": self.extractor.encoded}


def split_options(options: Mapping[str, Any]) -> tuple[LoadOptions, SourceOptions]:
    """Divide `ScanOptions` into those that load the model and those that read the source."""
    refuse_unknown_options(options, ScanOptions.__annotations__)
    loading: Any = {k: v for k, v in options.items() if k in LoadOptions.__annotations__}
    reading: Any = {k: str(v) for k, v in options.items() if k not in loading and v is not None}
    return loading, SourceOptions(**reading | {"where": options.get("where")})


@contextmanager
def predicting(model: Model) -> Iterator[None]:
    """Run the block in eval mode, with neither gradients nor the caller's autocast.

    Dropout or autocast would otherwise reach the cached features, which later calls trust.
    """
    with ExitStack() as modes, torch.no_grad(), torch.autocast(model.device.type, enabled=False):
        for module in model.network.modules():
            modes.enter_context(host.replaced(module, "training", False))
        yield


def with_scan(
    model: Model, data: str | os.PathLike[str], reading: SourceOptions, work: Callable[[Scan], T]
) -> T:
    """Open a source and call `work` with a scan of it.

    Under a launcher, rank 0 does so while the others encode for it, and all get its result.
    """

    def lead(extractor: Extractor) -> T:
        with Blocks(os.fspath(data), reading) as blocks:
            return work(Scan(extractor, blocks))

    with predicting(model):
        return on_all_ranks(model, lead)


def with_source(
    model: ModelLike | None,
    loading: LoadOptions,
    data: str | os.PathLike[str],
    reading: SourceOptions,
    work: Callable[[Extractor | None, Blocks], T],
) -> T:
    """Do what `with_scan` does for work that may have no model, and then gets no extractor."""
    if model is not None:
        loaded = as_model(model, **loading)
        return with_scan(loaded, data, reading, lambda scan: work(scan.extractor, scan.blocks))

    def alone() -> T:
        with Blocks(os.fspath(data), reading) as blocks:
            return work(None, blocks)

    join_launcher(torch.device("cpu"))
    return distributed.on_leader(alone)
