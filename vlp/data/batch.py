"""What an objective asks of each sample, and the batch that it gets."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vlp.data.annotators.base import Annotator
from vlp.data.feature_cache import FeatureCache
from vlp.data.images.colour import Colour
from vlp.data.images.jpeg import Jpegs
from vlp.data.order import Integers
from vlp.data.views import View
from vlp.text.tokens import TextForm, Tokens


@dataclass(frozen=True)
class Inputs:
    """What an objective wants of each sample."""

    views: tuple[View, ...] = ()
    texts: tuple[TextForm, ...] = ()  # forms of one caption
    features: FeatureCache | None = None  # stands in for the image
    classes: int = 0  # where it wants labels: how many there are
    annotator: Annotator[Any] | None = None  # gives one view and `targets`, in place of all else


@dataclass(frozen=True)
class Damage:
    shard: int
    row: int
    problem: str


@dataclass(frozen=True)
class Batch:
    positions: Integers  # (batch,) in the stream
    views: list[Tensor] = field(default_factory=list)  # each (batch, size, size, 3) uint8
    crops: list[np.ndarray] = field(default_factory=list)  # each (batch, 5): a `Crop` in a row
    texts: list[Tokens] = field(default_factory=list)
    features: Tensor | None = None  # (batch, width)
    labels: Tensor | None = None  # (batch,)
    damage: list[Damage] = field(default_factory=list)  # one for each replaced sample
    colours: dict[int, tuple[Colour, np.ndarray]] = field(default_factory=dict)  # to do, by view
    targets: dict[str, Tensor] = field(default_factory=dict)  # an annotator's
    cut: int = 0  # texts that lost tokens to a length limit
    jpegs: Jpegs | None = None  # samples whose views are yet to be filled in

    def __len__(self) -> int:
        return len(self.positions)

    @property
    def captions(self) -> Tokens:
        assert self.texts, "the objective's inputs ask for no text"
        return self.texts[0]

    def to(self, device: torch.device) -> "Batch":
        """Any JPEGs are decoded there, and the views' colours are changed there."""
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
            labels=None if self.labels is None else self.labels.to(device, non_blocking=True),
            features=None if self.features is None else self.features.to(device, non_blocking=True),
        )

    def pin_memory(self) -> "Batch":
        return replace(
            self,
            views=[view.pin_memory() for view in self.views],
            targets={name: tensor.pin_memory() for name, tensor in self.targets.items()},
            texts=[tokens.pin_memory() for tokens in self.texts],
            features=None if self.features is None else self.features.pin_memory(),
            labels=None if self.labels is None else self.labels.pin_memory(),
        )

    def tensors(self) -> list[Tensor]:
        """Those that `to` moves."""
        texts = [part for each in self.texts for part in (each.ids, each.rows, each.lengths)]
        return [
            t
            for t in (*self.views, *texts, *self.targets.values(), self.features, self.labels)
            if t is not None
        ]
