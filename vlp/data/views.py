"""From a picture to the square of uint8 pixels that a tower sees."""

import math
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from vlp.data.images import Picture

_CROP_TRIES = 10
_LOG_RATIO = math.log(4 / 3)


@dataclass(frozen=True)
class CentreView:
    """Evaluation's view, pixel for pixel what torchvision's Resize and CenterCrop give."""

    size: int
    crop_fraction: float = 1.0
    resize: Literal["shortest", "squash"] = "shortest"
    interpolation: Literal["bicubic", "bilinear"] = "bicubic"
    rounds_down: bool = False  # where the margin is odd, as transformers does

    draws = 0

    @classmethod
    def of(cls, spec: Any) -> "CentreView":
        """The view that a tower's spec asks for."""
        return cls(
            spec.size, spec.crop_fraction, spec.resize, spec.interpolation, spec.library == "hf"
        )

    def __call__(self, picture: Picture, draws: NDArray[np.float64] | None = None) -> Tensor:
        """(size, size, 3)."""
        image = picture.decode()
        side = math.floor(self.size / self.crop_fraction + 1e-6)
        shorter = min(image.size)
        width, height = (
            side if self.resize == "squash" else int(side * length / shorter)
            for length in image.size
        )
        whole = math.floor if self.rounds_down else round
        left, top = (whole((length - self.size) / 2) for length in (width, height))
        box = (left, top, left + self.size, top + self.size)
        method = Image.Resampling[self.interpolation.upper()]
        if max(width, height) > 64 * side:
            # Resizing all of a thin strip could take gigabytes.
            zoom = image.width / width, image.height / height
            source = (box[0] * zoom[0], box[1] * zoom[1], box[2] * zoom[0], box[3] * zoom[1])
            image = image.resize((self.size, self.size), method, source)
        else:
            image = image.resize((width, height), method).crop(box)
        return torch.from_numpy(np.array(image))


@dataclass(frozen=True)
class RandomView:
    """A random resized crop, decided by the numbers that it is given."""

    size: int
    area: tuple[float, float] = (0.9, 1.0)
    flip: bool = False

    draws = 2 * _CROP_TRIES + 3

    def box(self, width: int, height: int, draws: list[float]) -> tuple[int, int, int, int]:
        """Left, top, width and height, distributed as in torchvision's RandomResizedCrop."""
        low, high = self.area
        for attempt in range(_CROP_TRIES):
            area = width * height * (low + (high - low) * draws[3 + 2 * attempt])
            ratio = math.exp(_LOG_RATIO * (2 * draws[4 + 2 * attempt] - 1))
            w, h = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
            if 0 < w <= width and 0 < h <= height:
                return int(draws[0] * (width - w + 1)), int(draws[1] * (height - h + 1)), w, h
        w, h = min(width, round(height * 4 / 3)), min(height, round(width * 4 / 3))
        return (width - w) // 2, (height - h) // 2, w, h

    def __call__(self, picture: Picture, draws: NDArray[np.float64]) -> Tensor:
        """(size, size, 3)."""
        left, top, w, h = self.box(picture.width, picture.height, draws.tolist())
        image = picture.decode(scale=self.size / min(w, h))
        zoom = image.width / picture.width
        x, y = int(left * zoom), int(top * zoom)
        right = min(image.width, x + max(1, round(w * zoom)))
        bottom = min(image.height, y + max(1, round(h * zoom)))
        crop = torch.from_numpy(np.array(image.crop((x, y, right, bottom))))
        # On channels-last uint8, torch's resize is vectorised and Pillow's is not.
        pixels = F.interpolate(
            crop[None].permute(0, 3, 1, 2), (self.size, self.size), mode="bicubic", antialias=True
        )[0].permute(1, 2, 0)
        return pixels.flip(1) if self.flip and draws[2] < 0.5 else pixels


View = CentreView | RandomView
