"""Training images that a run keeps away from its steps, to calibrate its model on them."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from vlp.data.corpus import Corpus
from vlp.data.limits import BadSample
from vlp.data.shards.reader import SampleAddress, ShardReader
from vlp.data.shards.sample import Sample
from vlp.errors import InputError

MOST_IMAGES = 5000


@dataclass(frozen=True)
class HeldOut:
    """Some captioned samples. The stream knows their images by key, and so skips copies too."""

    places: tuple[SampleAddress, ...]
    keys: frozenset[int]

    @classmethod
    def choose(cls, corpus: Corpus, share: float) -> "HeldOut":
        """Choose a share of the samples. Every seed gets the same, so their scores compare."""
        count = min(MOST_IMAGES, max(2, round(share * corpus.samples)))
        shards, rows = corpus.order(0).locate(np.arange(count))
        drawn = tuple(sorted({*zip(shards.tolist(), rows.tolist(), strict=True)}))
        by_key = {s.image_key: at for at, s, _ in cls(drawn, frozenset())._read(corpus)}
        if not 2 <= len(by_key) < corpus.samples:
            raise InputError(
                f"objective.held_out={share} finds {len(by_key)} captioned images among "
                f"{corpus.samples:,}, and needs 2 and some to train on. Add data, or set it to 0."
            )
        return cls(tuple(by_key.values()), frozenset(by_key))

    def samples(self, corpus: Corpus) -> Iterator[tuple[Sample, list[str]]]:
        """Yield each sample with its captions."""
        return ((sample, captions) for _, sample, captions in self._read(corpus))

    def _read(self, corpus: Corpus) -> Iterator[tuple[SampleAddress, Sample, list[str]]]:
        reader = ShardReader(corpus.shards)
        for place in self.places:
            with suppress(BadSample):  # The stream counts a damaged one when its turn comes.
                sample = reader.read(*place)
                if captions := corpus.settings.caption_choice.every(sample):
                    yield place, sample, captions
