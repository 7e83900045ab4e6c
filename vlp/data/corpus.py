"""A run's training data: its settings, and the shards that they name."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Annotated

import numpy as np
from pydantic import Field, model_validator

from vlp import console, files
from vlp.data.order import Mixture
from vlp.data.shards.index import Shard, open_shards, require_captions
from vlp.data.shards.statistics import count_tokens, representatives
from vlp.data.views import RandomView
from vlp.errors import InputError
from vlp.settings import Settings
from vlp.text.tokens import TextForm

Share = Annotated[float, Field(gt=0, le=1)]

_COUNTS_VERSION = 1


class DataSettings(Settings):
    train: str | list[str] | None = None
    """Shards: a folder, a tar, a glob, a brace pattern or a URL; or a list of those."""
    weights: list[Annotated[float, Field(gt=0)]] | None = None
    """Each source's share of the samples. Without it, the sources are one data set."""
    caption_field: str | None = None
    """The field of each sample's JSON that holds its caption or captions."""
    crop_area: tuple[Share, Share] = (0.9, 1.0)
    """The least and the most of an image's area that a training crop keeps."""
    flip: bool = False
    """Mirror half of the training crops."""
    workers: int | None = Field(default=None, ge=0)
    """Loader processes for each rank. By default none on a CPU, and the rank's cores on a GPU."""
    lanes: int = Field(default=8, ge=1)
    """Up to this many machines read remote shards without fetching the same one."""
    open_shards: int = Field(default=64, ge=2)
    """How many shards the shuffle draws from at a time."""
    max_damaged: float = Field(default=0.01, ge=0, le=1)
    """The share of damaged samples above which the run stops."""

    @property
    def sources(self) -> list[str]:
        return [self.train] if isinstance(self.train, str) else self.train or []

    @model_validator(mode="after")
    def _consistent(self) -> "DataSettings":
        if self.weights and len(self.weights) != len(self.sources):
            raise ValueError(f"{len(self.weights)} weights for {len(self.sources)} sources")
        if self.crop_area[0] > self.crop_area[1]:
            raise ValueError("crop_area must give the smaller share first")
        return self

    def training_view(self, size: int) -> RandomView:
        return RandomView(size, self.crop_area, self.flip)


@contextmanager
def _collector_paused() -> Iterator[None]:
    """A large index is a million small objects, which the collector would walk again and again."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


@dataclass
class Corpus:
    settings: DataSettings
    sources: list[list[Shard]]

    @classmethod
    def open(cls, settings: DataSettings, needs_captions: bool) -> "Corpus":
        if not all(settings.sources or [""]):
            raise InputError("The recipe names no data. Add data.train=SHARDS.")
        with _collector_paused():
            sources = [open_shards(pattern) for pattern in settings.sources]
        for pattern, shards in zip(settings.sources, sources, strict=True):
            if needs_captions:
                require_captions(shards, pattern, settings.caption_field)
        return cls(settings, sources)

    @property
    def shards(self) -> list[Shard]:
        return [shard for source in self.sources for shard in source]

    @property
    def samples(self) -> int:
        return sum(shard.contents.samples for shard in self.shards)

    def order(self, seed: int) -> Mixture:
        settings = self.settings
        groups = self.sources if settings.weights else [self.shards]
        sizes = [[shard.contents.samples for shard in group] for group in groups]
        return Mixture(sizes, seed, settings.weights or [1.0], settings.lanes, settings.open_shards)

    def token_counts(self, form: TextForm, complete: bool) -> tuple[int, np.ndarray]:
        """How many captions there are, and how many hold each token; remembered in the cache.

        Unless the count must be `complete`, evenly spaced shards stand for a large data set.
        """
        shards = self.shards if complete else representatives(self.shards)
        field = self.settings.caption_field
        removed = sorted(form.stop_words.words) if form.stop_words else None
        identities = [shard.identity for shard in shards]
        name = files.digest(_COUNTS_VERSION, identities, field, form.context_length, removed)
        path = files.cache_dir("token-counts") / f"{name}.npy"
        try:
            stored = np.load(path)
        except (OSError, ValueError, EOFError):
            console.note("Counting the tokens of the captions")
            counts = count_tokens(shards, form, field)
            stored = np.append(counts.frequency, counts.captions)
            with files.atomic(path) as scratch, scratch.open("wb") as file:
                np.save(file, stored)
        if not stored[:-1].any():
            raise InputError(f"The captions of {self.settings.train} hold no tokens.")
        return int(stored[-1]), stored[:-1]
