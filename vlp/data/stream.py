"""The training stream, which turns positions into batches. Only the seed decides what they give."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from vlp.data.annotators.base import Annotator
from vlp.data.batch import Batch, Damage, Inputs
from vlp.data.corpus import Corpus
from vlp.data.features.caption_cache import CaptionCache
from vlp.data.features.listing import Listing
from vlp.data.images.colour import Colour
from vlp.data.images.jpeg import Jpegs
from vlp.data.images.picture import Picture
from vlp.data.limits import BadSample
from vlp.data.order import Integers
from vlp.data.shards.reader import ShardReader
from vlp.data.shards.sample import Sample
from vlp.data.sources.groups import group_in, group_number
from vlp.data.views import Crop, RandomView, Replayed, crops_of, random_part, render, resized
from vlp.errors import InputError
from vlp.utils import rng

__all__ = ["Batch", "Damage", "Inputs", "Stream"]  # Users' objectives may import them here.

T = TypeVar("T")

_REPLACEMENT_TRIES = 100


class _IsHeldOut(BadSample):
    """The sample is sound, and the run must not train on it."""


class _Stored(NamedTuple):
    """What the reader gave for one place in a shard."""

    shard: int
    row: int
    result: Sample | BadSample

    @property
    def sample(self) -> Sample:
        if isinstance(self.result, BadSample):
            # Raising the stored one would form a cycle that keeps the whole batch in memory.
            raise BadSample(*self.result.args)
        return self.result


@dataclass
class _Sample:
    views: list[Tensor]
    crops: list[Crop]
    caption: str
    features: np.ndarray | None
    label: int | None
    cached: dict[str, np.ndarray]
    group: str | None
    negatives: list[str]
    jpeg: bytes | None = None  # This takes the views' place where the device decodes.


def _empty_pixels(count: int, size: int) -> Tensor:
    """Allocate a view's pixels. A worker uses shared memory, so handing them over is free."""
    shape = (count, size, size, 3)
    if torch.utils.data.get_worker_info() is None:
        return torch.empty(shape, dtype=torch.uint8)
    shared = torch.UntypedStorage._new_shared(math.prod(shape))
    return torch.empty(0, dtype=torch.uint8).set_(shared).view(shape)


class Stream:
    """An endless sequence of samples, any of which can be read by its position.

    Each of `first_sizes` is a position and the side that random views have before it.
    """

    def __init__(
        self, corpus: Corpus, inputs: Inputs, seed: int, first_sizes: Sequence[tuple[int, int]] = ()
    ) -> None:
        self.inputs = inputs
        self.seed = seed
        self.first_sizes = first_sizes
        self.order = corpus.order(seed)
        self.shards = corpus.shards
        settings = corpus.settings
        self._decodes_on_device = settings.decode == "device"
        self._captions = settings.caption_choice
        self._negatives_field = settings.negatives_field
        listing = Listing(self.shards) if inputs.features and not inputs.views else None
        cached = listing if listing and listing.is_complete() else None
        self.reads_shards = cached is None
        self.is_remote = self.reads_shards and any(shard.file.is_remote for shard in self.shards)
        keep_open = 2 * settings.open_shards * len(self.order.orders)
        self._reader = cached or ShardReader(self.shards, keep_open)

    def size_at(self, position: int) -> int | None:
        """Return the side that `first_sizes` gives here, or None if the views keep theirs."""
        return next((size for end, size in self.first_sizes if position < end), None)

    def batch(self, positions: Integers, may_defer: bool = False) -> Batch:
        """Read, decode and crop the samples at these positions.

        With `may_defer`, JPEGs are left for the device to decode, if the recipe asks for that.
        """
        inputs = self.inputs
        if inputs.annotator:
            return self._annotated(inputs.annotator, positions)
        if size := self.size_at(int(positions[0])):
            inputs = replace(inputs, views=tuple(resized(view, size) for view in inputs.views))
        defers = may_defer and self._decodes_on_device
        read = partial(self._sample, inputs, defers)
        choices = self._caption_draws(positions)
        crops = [
            self._view_draws(0 if isinstance(view, Replayed) else index, positions, view.draws)
            for index, view in enumerate(inputs.views)
        ]
        # Cached features take the first view's draw, and so choose among fixed views as it would.
        stored_views = self._view_draws(0, positions, 1)
        pixels = [_empty_pixels(len(positions), view.size) for view in inputs.views]
        samples: list[_Sample] = []
        damage: list[Damage] = []
        for index, stored in enumerate(self._read(positions)):
            attempt = partial(
                read, choices[index], stored_views[index], [crop[index] for crop in crops]
            )
            sample = self._or_replacement(attempt, stored, positions[index], damage)
            for whole in pixels if sample.views else ():
                whole[index] = sample.views.pop(0)  # Copy it now, while it is in the CPU's cache.
            samples.append(sample)
        texts = [form([sample.caption for sample in samples]) for form in inputs.texts]
        features = [sample.features for sample in samples if sample.features is not None]
        batch = Batch(
            positions,
            views=pixels,
            crops=[np.array([s.crops[i] for s in samples]) for i in range(len(inputs.views))],
            texts=texts,
            cut=max((tokens.cut for tokens in texts), default=0),
            features=torch.from_numpy(np.stack(features)) if features else None,
            labels=torch.tensor([s.label for s in samples]) if inputs.classes else None,
            targets={
                name: torch.from_numpy(np.stack([sample.cached[name] for sample in samples]))
                for name in inputs.cached
            },
            damage=damage,
            jpegs=Jpegs.of([sample.jpeg for sample in samples]),
            colours={
                index: (view.colour, self._colour_draws(index, positions))
                for index, view in enumerate(map(random_part, inputs.views))
                if view and view.colour
            },
        )
        return self._with_relations(batch, samples)

    def _with_relations(self, batch: Batch, samples: list[_Sample]) -> Batch:
        """Add each sample's group and one of its hard negatives, if the inputs ask for them."""
        if self.inputs.group_field:
            groups = map(group_number, (s.group for s in samples), batch.positions.tolist())
            batch.targets["group"] = torch.tensor([*groups])
        if not (form := self.inputs.negatives):
            return batch
        draws = rng.uniform(rng.key(self.seed, "negative"), batch.positions)[:, 0]
        drawn = zip((sample.negatives or [""] for sample in samples), draws, strict=True)
        batch.targets["has_negative"] = torch.tensor([bool(s.negatives) for s in samples])
        negatives = form([texts[int(draw * len(texts))] for texts, draw in drawn])
        return replace(batch, negatives=negatives, cut=batch.cut + negatives.cut)

    def _annotated(self, annotator: Annotator[Any], positions: Integers) -> Batch:
        partners = annotator.partners(positions, self.order.orders[0].lanes)
        others = [] if partners is None else partners.tolist()
        wanted = np.array(list(dict.fromkeys([*positions.tolist(), *others])))
        numbers = rng.uniform(rng.key(self.seed, "annotator"), wanted, annotator.draws)

        def read(drawn: np.ndarray, stored: _Stored) -> Any:
            return annotator.sample(stored.sample, drawn)

        by_position: dict[int, Any] = {}
        damage: list[Damage] = []
        for position, drawn, stored in zip(
            wanted.tolist(), numbers, self._read(wanted), strict=True
        ):
            # A partner's damage is counted when its own turn comes.
            noted = damage if len(by_position) < len(positions) else []
            by_position[position] = self._or_replacement(
                partial(read, drawn), stored, position, noted
            )
        samples = [by_position[position] for position in positions.tolist()]
        made = annotator.collate(samples, [by_position[position] for position in others], positions)
        colour = annotator.colour
        colours = {0: (colour, self._colour_draws(0, positions))} if colour else {}
        return Batch(
            positions,
            [made.pixels],
            targets=made.targets,
            cut=made.cut,
            damage=damage,
            colours=colours,
        )

    def decode_each(
        self, positions: Integers, decode: Callable[[Sample, float], T], damage: list[Damage]
    ) -> Iterator[T]:
        """Yield `decode(sample, caption_draw)` for each position, for callers with their own views.

        A sample for which `decode` raises `BadSample` is replaced, and is added to `damage`.
        """

        def attempt(caption_draw: float, stored: _Stored) -> T:
            return decode(stored.sample, caption_draw)

        draws = self._caption_draws(positions)
        for position, draw, stored in zip(positions, draws, self._read(positions), strict=True):
            yield self._or_replacement(partial(attempt, draw), stored, position, damage)

    def captions(self, batch: Batch) -> list[str]:
        """Return the captions that a batch drew, or empty ones if any sample was damaged.

        A sample that replaced a held-out one gets an empty caption too.
        """
        if batch.damage or not self.inputs.texts:
            return [""] * len(batch)
        drawn = zip(self._read(batch.positions), self._caption_draws(batch.positions), strict=True)
        return [
            "" if self._is_held_out(stored.sample) else self._caption(stored.sample, choice)
            for stored, choice in drawn
        ]

    def _is_held_out(self, sample: Sample) -> bool:
        held_out = self.inputs.held_out
        return held_out is not None and sample.image_key in held_out.keys

    def _caption(self, sample: Sample, choice: float) -> str:
        may_lack = not (self.inputs.needs_caption or self._captions.kinds(sample))
        return "" if may_lack else self._captions.pick(sample, choice)

    def _read(self, positions: Integers) -> Iterator[_Stored]:
        shards, rows = (each.tolist() for each in self.order.locate(positions))
        return map(_Stored, shards, rows, self._reader.read_each(zip(shards, rows, strict=True)))

    def _caption_draws(self, positions: Integers) -> np.ndarray:
        return rng.uniform(rng.key(self.seed, "caption"), positions)[:, 0]

    def _view_draws(self, view: int, positions: Integers, count: int) -> np.ndarray:
        return rng.uniform(rng.key(self.seed, "view", view), positions, count)

    def _colour_draws(self, view: int, positions: Integers) -> np.ndarray:
        return rng.uniform(rng.key(self.seed, "colour", view), positions, Colour.draws)

    def _sample(
        self,
        inputs: Inputs,
        defers: bool,
        choice: float,
        stored_view: np.ndarray,
        numbers: list[np.ndarray],
        stored: _Stored,
    ) -> _Sample:
        sample = stored.sample
        if self._is_held_out(sample):
            raise _IsHeldOut("held out")
        caption = self._caption(sample, choice) if inputs.texts else ""
        label = sample.class_number(inputs.classes) if inputs.classes else None
        own = inputs.features
        features = own.features(sample, own.views.index(stored_view)) if own else None
        cached = {
            name: cache.features(caption)
            if isinstance(cache, CaptionCache)
            else cache.features(sample, cache.views.index(stored_view))
            for name, cache in inputs.cached.items()
        }
        group = group_in(sample.metadata(), inputs.group_field) if inputs.group_field else None
        negatives = sample.captions(self._negatives_field) if inputs.negatives else []
        rest = caption, features, label, cached, group, negatives
        if not inputs.views:
            return _Sample([], [], *rest)
        picture = Picture(sample.image)
        is_cropped = all(isinstance(view, RandomView) for view in inputs.views)
        if defers and is_cropped and (jpeg := picture.plain_jpeg()):
            return _Sample([], crops_of(picture, inputs.views, numbers), *rest, jpeg)
        pixels, crops = render(picture, inputs.views, numbers)
        return _Sample(pixels, crops, *rest)

    def _or_replacement(
        self, decode: Callable[[_Stored], T], stored: _Stored, position: int, noted: list[Damage]
    ) -> T:
        """Decode a sample, or a deterministic replacement if it is damaged or held out.

        The same shard is tried first, since it is already open.
        """
        try:
            return decode(stored)
        except BadSample as problem:
            damage = Damage(stored.shard, stored.row, str(problem))
            if not isinstance(problem, _IsHeldOut):
                noted.append(damage)
        stream = rng.key(self.seed, "replacement")
        picks = rng.uniform(stream, [position], _REPLACEMENT_TRIES)[0]
        for attempt, pick in enumerate(picks):
            hops = count(damage.shard + attempt // 10)
            shard = next(s for h in hops if self.shards[s := h % len(self.shards)].contents.samples)
            try:
                row = int(pick * self.shards[shard].contents.samples)
                return decode(_Stored(shard, row, self._reader.read(shard, row)))
            except BadSample:
                continue
        raise InputError(
            f"Found no usable sample in {self.shards[damage.shard]} or the shards after it: "
            f"{damage.problem}. Run `vlp shards verify` on them."
        )
