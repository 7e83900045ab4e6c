"""Scale a picture, cut a square from it, pad that and mirror it; and its labels likewise."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from vlp.data.images import jpeg
from vlp.data.images.picture import Picture
from vlp.data.labels import segmentation_maps
from vlp.data.views import decoded


@dataclass(frozen=True)
class Placement:
    """A geometric augmentation that applies alike to pixels, label maps and boxes."""

    height: int  # Height and width are the scaled picture's.
    width: int
    size: int  # This is the side of the square, which is padded below and on the right.
    top: int = 0  # Top and left place the square in the scaled picture, after any mirroring.
    left: int = 0
    flipped: bool = False

    @classmethod
    def scaled(cls, picture: Picture, scale: float, size: int) -> "Placement":
        """Make the placement that scales a picture and takes its top left corner."""
        height, width = (max(1, round(n * scale)) for n in (picture.height, picture.width))
        return cls(height, width, size)

    def moved(self, down: float, across: float, flipped: bool) -> "Placement":
        """Return the placement with its square at a place that two numbers in [0, 1) give."""
        top = int(down * (max(0, self.height - self.size) + 1))
        left = int(across * (max(0, self.width - self.size) + 1))
        return Placement(self.height, self.width, self.size, top, left, flipped)

    def whole(self, picture: Picture) -> Tensor:
        """Return all of the scaled picture, as (height, width, 3) pixels."""
        return jpeg.resized(decoded(picture, self.width / picture.width), self.height, self.width)

    def pixels(self, picture: Picture, mean: tuple[float, ...]) -> Tensor:
        """Return the square's pixels, padded with the mean colour."""
        return torch.from_numpy(
            self._cut(self.whole(picture).numpy(), np.rint(255 * np.array(mean)))
        )

    def labels(self, values: np.ndarray, fill: int) -> np.ndarray:
        """Return the square of a label map, padded with `fill`."""
        return self._cut(segmentation_maps.resized(values, self.height, self.width), fill)

    def boxes(self, boxes: np.ndarray, height: int, width: int) -> np.ndarray:
        """Turn (count, 4) COCO boxes of a frame of this size into corners in the square."""
        corners = np.concatenate([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]], 1)
        corners = corners * ([self.width / width, self.height / height] * 2)
        if self.flipped:
            corners[:, [0, 2]] = self.width - corners[:, [2, 0]]
        limits = [min(self.size, self.width), min(self.size, self.height)] * 2
        return (corners - [self.left, self.top] * 2).clip(0, limits)

    def _cut(self, scaled: np.ndarray, fill: np.ndarray | int) -> np.ndarray:
        part = (scaled[:, ::-1] if self.flipped else scaled)[self.top :, self.left :]
        part = part[: self.size, : self.size]
        square = np.empty((self.size, self.size, *scaled.shape[2:]), scaled.dtype)
        square[:] = fill
        square[: part.shape[0], : part.shape[1]] = part
        return square


def fitted(picture: Picture, size: int) -> float:
    """Return the scale that takes the shorter side to `size`, and the longer to at most 4x that."""
    return min(
        size / min(picture.width, picture.height), 4 * size / max(picture.width, picture.height)
    )
