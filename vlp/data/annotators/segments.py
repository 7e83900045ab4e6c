"""Semantic segmentation's samples: a scaled crop and the class of each of its pixels."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from vlp.data.annotators.base import Annotator, Collated, source_of
from vlp.data.annotators.placement import Placement, fitted
from vlp.data.images.colour import Colour
from vlp.data.images.picture import Picture
from vlp.data.labels import segmentation_maps
from vlp.data.labels.legend import Legend, values_in
from vlp.data.limits import BadSample
from vlp.data.order import Integers
from vlp.data.shards.sample import Sample

Segmented = tuple[Tensor, Tensor]

_CROP_TRIES = 10
_LARGEST_SHARE = 0.75


@dataclass(frozen=True)
class Segments(Annotator[Segmented]):
    """The annotator of semantic segmentation."""

    size: int
    scales: tuple[float, float]
    flip: bool
    colour: Colour
    mean: tuple[float, float, float]
    legend: Legend

    draws = 2 + 2 * _CROP_TRIES

    def sample(self, stored: Sample, draws: np.ndarray) -> Segmented:
        """Scale, crop and mirror an image with its mask, avoiding crops that one class fills."""
        picture = Picture(stored.image)
        void = len(self.legend)
        if (data := stored.member(segmentation_maps.CLASS_MEMBER)) is None:
            raise BadSample("missing mask", source_of(stored))
        mask = segmentation_maps.decode_for(picture, data)
        for value in self.legend.strays(values_in(mask)):
            raise BadSample("mask value of no class", f"that of {source_of(stored)} holds {value}")
        scale = fitted(picture, self.size) * np.interp(draws[0], (0, 1), self.scales)
        scaled = Placement.scaled(picture, scale, self.size)
        mask = self.legend.numbers(segmentation_maps.resized(mask, scaled.height, scaled.width))
        for down, across in draws[2:].reshape(-1, 2):
            placed = scaled.moved(down, across, self.flip and draws[1] < 0.5)
            labels = placed.labels(mask, void)
            counts = np.bincount(labels.ravel(), minlength=void)[:void]
            if counts.max() < _LARGEST_SHARE * counts.sum():
                break
        return placed.pixels(picture, self.mean), torch.from_numpy(labels)

    def collate(
        self, samples: list[Segmented], partners: list[Segmented], positions: Integers
    ) -> Collated:
        """Stack the pixels and the label maps."""
        pixels, labels = (torch.stack(each) for each in zip(*samples, strict=True))
        return Collated(pixels, {"labels": labels})
