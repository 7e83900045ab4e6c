"""What an objective asks of each sample, and the batch that it gets."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vlp.data.annotators.base import Annotator
from vlp.data.features.caption_cache import CaptionCache
from vlp.data.features.image_cache import FeatureCache
from vlp.data.held_out import HeldOut
from vlp.data.images.colour import Colour
from vlp.data.images.jpeg import Jpegs
from vlp.data.order import Integers
from vlp.data.views import View
from vlp.text.tokens import TextForm, Tokens


@dataclass(frozen=True)
class Inputs:
    """The parts of each sample that an objective needs: views, forms of its caption, a label."""

    views: tuple[View, ...] = ()
    texts: tuple[TextForm, ...] = ()  # Each is a form of the same caption.
    features: FeatureCache | None = None  # Cached features take the image's place.
    classes: int = 0  # The number of classes, or 0 if no labels are wanted.
    # An annotator gives one view and `targets`, and the other fields are then unused.
    annotator: Annotator[Any] | None = None
    # Further cached features, of the image or of the caption, which arrive in `targets`.
    cached: Mapping[str, FeatureCache | CaptionCache] = field(default_factory=dict)
    held_out: HeldOut | None = None  # Other samples take the place of these images.
    needs_caption: bool = True  # Without this, a sample that has no caption gets an empty one.
    group_field: str | None = None  # With it, `targets["group"]` is equal within a group.
    # The form of the hard negatives. `targets["has_negative"]` says which samples have one.
    negatives: TextForm | None = None


@dataclass(frozen=True)
class Damage:
    """A damaged sample that was replaced: its shard's number, its row, and the problem."""

    shard: int
    row: int
    problem: str


@dataclass(frozen=True)
class Batch:
    """One micro-batch, with the parts of its samples that `Inputs` asked for."""

    positions: Integers  # (batch,) in the stream
    views: list[Tensor] = field(default_factory=list)  # Each is (batch, size, size, 3) uint8.
    # Each is (batch, 5), with a `Crop` in each row.
    crops: list[np.ndarray] = field(default_factory=list)
    texts: list[Tokens] = field(default_factory=list)
    features: Tensor | None = None  # (batch, width)
    labels: Tensor | None = None  # (batch,)
    damage: list[Damage] = field(default_factory=list)  # There is one for each replaced sample.
    # The colour changes that `to` has yet to make, with their random numbers, by view.
    colours: dict[int, tuple[Colour, np.ndarray]] = field(default_factory=dict)
    targets: dict[str, Tensor] = field(default_factory=dict)  # From an annotator or a cache.
    cut: int = 0  # The number of texts that lost tokens to a length limit.
    jpegs: Jpegs | None = None  # The samples whose views `to` has yet to decode.
    negatives: Tokens | None = None  # A wrong caption for each sample.

    def __len__(self) -> int:
        return len(self.positions)

    @property
    def captions(self) -> Tokens:
        """The first form of the captions."""
        assert self.texts, "The batch has no captions. Give the objective's `Inputs` some `texts`."
        return self.texts[0]

    def to(self, device: torch.device) -> "Batch":
        """Move the batch to a device.

        Any JPEGs are decoded there, and colours are changed there.
        """
        views = [view.to(device, non_blocking=True) for view in self.views]
        if self.jpegs:
            self.jpegs.fill_in(views, self.crops)
        for index, (colour, drawn) in self.colours.items():
            views[index] = colour(views[index], drawn)
        return replace(
            self,
            views=views,
            colours={},
            jpegs=None,
            targets={name: t.to(device, non_blocking=True) for name, t in self.targets.items()},
            texts=[tokens.to(device) for tokens in self.texts],
            negatives=self.negatives and self.negatives.to(device),
            labels=None if self.labels is None else self.labels.to(device, non_blocking=True),
            features=None if self.features is None else self.features.to(device, non_blocking=True),
        )

    def pin_memory(self) -> "Batch":
        """Return a copy in pinned memory, from which a GPU can copy asynchronously."""
        return replace(
            self,
            views=[view.pin_memory() for view in self.views],
            targets={name: tensor.pin_memory() for name, tensor in self.targets.items()},
            texts=[tokens.pin_memory() for tokens in self.texts],
            negatives=self.negatives and self.negatives.pin_memory(),
            features=None if self.features is None else self.features.pin_memory(),
            labels=None if self.labels is None else self.labels.pin_memory(),
        )

    def tensors(self) -> list[Tensor]:
        """Return the tensors that `to` moves."""
        tokens = filter(None, [*self.texts, self.negatives])
        texts = [part for each in tokens for part in (each.ids, each.rows, each.lengths)]
        return [
            t
            for t in (*self.views, *texts, *self.targets.values(), self.features, self.labels)
            if t is not None
        ]
