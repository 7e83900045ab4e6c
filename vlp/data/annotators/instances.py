"""Detection's samples: large-scale jitter, with each object's class, box and mask."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from vlp.data.annotators.base import Annotator, Collated, source_of
from vlp.data.annotators.placement import Placement
from vlp.data.images.colour import Colour
from vlp.data.images.picture import Picture
from vlp.data.labels import segmentation_maps
from vlp.data.limits import BadSample
from vlp.data.order import Integers
from vlp.data.shards.sample import Sample
from vlp.data.sources.annotations import has_instances

Objects = dict[str, Tensor]

_LEAST_SIDE = 0.5  # An object is dropped if the crop leaves it thinner than this many pixels.


@dataclass(frozen=True)
class Instances(Annotator[Objects]):
    """The annotator of detection and instance segmentation.

    Crowds are not targets, as in Detectron2. An image with no object is all background.
    """

    size: int
    scales: tuple[float, float]
    flip: bool
    colour: Colour
    mean: tuple[float, float, float]
    classes: tuple[str, ...]

    draws = 4

    def sample(self, stored: Sample, draws: np.ndarray) -> Objects:
        """Scale, crop and mirror an image together with its boxes and masks."""
        try:
            return self._sample(Picture(stored.image), stored.metadata(), draws)
        except BadSample as problem:
            detail = f"{source_of(stored)}: {problem.detail}".removesuffix(": ")
            raise BadSample(problem.reason, detail) from problem

    def _sample(self, picture: Picture, metadata: dict, draws: np.ndarray) -> Objects:
        if not has_instances(metadata):
            raise BadSample("no instances")
        objects = [each for each in metadata["instances"] if not each.get("iscrowd")]
        for each in objects:
            if each["category"] not in self.classes:
                raise BadSample("unknown category", str(each["category"]))
        frame = segmentation_maps.frame(metadata, picture)
        scale = (
            self.size
            / max(picture.width, picture.height)
            * np.interp(draws[0], (0, 1), self.scales)
        )
        placed = Placement.scaled(picture, scale, self.size)
        placed = placed.moved(draws[1], draws[2], self.flip and draws[3] < 0.5)
        given = np.array([segmentation_maps.box(each, *frame) for each in objects], float).reshape(
            -1, 4
        )
        boxes = placed.boxes(given, *frame)
        kept = np.flatnonzero((boxes[:, 2:] - boxes[:, :2]).min(1) >= _LEAST_SIDE)
        masks = np.zeros((len(kept), self.size, self.size), np.uint8)
        for mask, index in zip(masks, kept, strict=True):
            mask[:] = placed.labels(segmentation_maps.outline(objects[index], *frame), 0)
        # An object can lie wholly outside the crop while a corner of its box is inside.
        is_cut = ((boxes[kept] == 0) | (boxes[kept] == self.size)).any(1)
        seen = masks.any((1, 2)) | ~is_cut
        labels = [1 + self.classes.index(objects[index]["category"]) for index in kept[seen]]
        return {
            "pixels": placed.pixels(picture, self.mean),
            "boxes": torch.from_numpy(boxes[kept[seen]]).float(),
            "labels": torch.tensor(labels, dtype=torch.int64),
            "masks": torch.from_numpy(masks[seen]),
        }

    def collate(
        self, samples: list[Objects], partners: list[Objects], positions: Integers
    ) -> Collated:
        """Stack the pixels, and concatenate all images' objects, with their `counts`."""
        joined = {k: torch.cat([each[k] for each in samples]) for k in ("boxes", "labels", "masks")}
        counts = torch.tensor([len(each["labels"]) for each in samples])
        return Collated(
            torch.stack([each["pixels"] for each in samples]), joined | {"counts": counts}
        )
