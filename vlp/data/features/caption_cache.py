"""A frozen text encoder's features of a run's captions, made once by all ranks together."""

from collections.abc import Callable, Sequence
from contextlib import suppress

import numpy as np
from torch import Tensor

from vlp import distributed
from vlp.data.captions import CaptionChoice
from vlp.data.features import exchange, listing, store
from vlp.data.features.listing import Listing, Stretch
from vlp.data.features.store import FeatureStore
from vlp.data.features.table import FeatureTable
from vlp.data.limits import BadSample
from vlp.data.shards.index import Shard
from vlp.data.shards.reader import ShardReader
from vlp.data.shards.sample import Sample
from vlp.text.tokens import TextForm, Tokens
from vlp.utils import checksums, console

_BATCH_CAPTIONS = 128


def _key(caption: str) -> int:
    return checksums.content_key(caption.encode(errors="surrogatepass"))


class CaptionCache:
    """The float32 features of every caption that a run can draw, found by the caption's text."""

    def __init__(self, weights_digest: str, form: TextForm, precision: str) -> None:
        self.form = form
        self.folder = store.folder_of(weights_digest, repr(form.identity()), "text", precision)
        self._table = FeatureTable([])

    def features(self, caption: str) -> np.ndarray:
        """Return a caption's features. Raises `BadSample` if its sample could not be read."""
        if (features := self._table.get(_key(caption))) is None:
            raise BadSample("unreadable caption")
        return features

    def fill(
        self, shards: Sequence[Shard], choice: CaptionChoice, encode: Callable[[Tokens], Tensor]
    ) -> None:
        """Encode the captions whose features are missing or damaged. Every rank calls this."""
        cached = FeatureStore(self.folder)
        stretches = listing.own_stretches(shards)
        all_keys = [np.zeros(0, np.int64)]
        total = sum(len(stretch.rows) for stretch in stretches)
        with distributed.together(), console.progress("encoding captions", total) as bar:
            try:
                for stretch in stretches:
                    captions = _captions(shards, stretch, choice)
                    all_keys.append(keys := np.array([*map(_key, captions)], np.int64))
                    new = np.flatnonzero(~cached.held(keys))
                    rows = self.form.content([captions[index] for index in new])
                    # Captions of one length need no padding.
                    order = np.argsort([len(row) for row in rows], kind="stable")
                    for start in range(0, len(order), _BATCH_CAPTIONS):
                        part = order[start : start + _BATCH_CAPTIONS]
                        tokens = self.form.shaped([rows[index] for index in part])
                        cached.add(keys[new[part]], encode(tokens).float().cpu())
                    bar.advance(len(stretch.rows))
            finally:
                cached.flush()
            paths = cached.paths(np.concatenate(all_keys))
        self._table = FeatureTable(exchange.pooled(self.folder, paths))


def _captions(shards: Sequence[Shard], stretch: Stretch, choice: CaptionChoice) -> list[str]:
    """Return a stretch's distinct captions. Its listing spares the next run the shard."""
    listed = Listing(shards)
    if not listed.is_current(stretch):
        samples = ShardReader(shards).read_each((stretch.shard, row) for row in stretch.rows)
        listed.write(stretch, [*map(listing.record_of, samples)])
    captions = []
    for sample in listed.samples(stretch):
        with suppress(BadSample):  # The stream counts and replaces it when its turn comes.
            captions += choice.every(sample) if isinstance(sample, Sample) else []
    return list(dict.fromkeys(captions))
