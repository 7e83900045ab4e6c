"""Views: the crops that turn a picture into the square of uint8 pixels that a tower sees."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from vlp.data.images import jpeg
from vlp.data.images.colour import Colour
from vlp.data.images.picture import Picture
from vlp.data.limits import BadSample
from vlp.utils import rng

_CROP_TRIES = _OVERLAP_TRIES = 10
_CROP_DRAWS = 2 * _CROP_TRIES + 3
_LEAST_OVERLAP = 0.01
_LONGEST_PADDED = 4096
_LOG_RATIO = math.log(4 / 3)


@dataclass(frozen=True)
class CentreView:
    """Evaluation's view, pixel for pixel what torchvision's Resize and CenterCrop give."""

    size: int
    crop_fraction: float = 1.0
    resize: Literal["shortest", "squash"] = "shortest"
    interpolation: Literal["bicubic", "bilinear"] = "bicubic"
    rounds_down: bool = False  # An odd margin is rounded down, as transformers does.

    draws = 0

    @classmethod
    def of(cls, spec: Any) -> "CentreView":
        """Make the view that a tower's spec asks for."""
        return cls(
            spec.size, spec.crop_fraction, spec.resize, spec.interpolation, spec.crop_rounds_down
        )

    def __call__(self, picture: Picture, draws: NDArray[np.float64] | None = None) -> Tensor:
        """Return (size, size, 3) pixels."""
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
class PaddedView:
    """LLaVA 1.5's view: the whole picture in the middle of a square of the mean colour."""

    view: CentreView
    mean: tuple[float, float, float]

    def __call__(self, picture: Picture) -> Tensor:
        image = picture.decode()
        # A thin strip would otherwise take gigabytes once it is padded.
        image.thumbnail((_LONGEST_PADDED, _LONGEST_PADDED))
        side = max(image.size)
        square = Image.new("RGB", (side, side), tuple(int(255 * each) for each in self.mean))
        square.paste(image, ((side - image.width) // 2, (side - image.height) // 2))
        return self.view(Picture(square))


class Crop(NamedTuple):
    """A rectangle of the upright picture, in pixels, and whether it is mirrored."""

    left: int
    top: int
    width: int
    height: int
    flipped: bool

    def overlap(self, other: "Crop") -> float:
        """Return the share of this crop's area that the other holds too."""
        across = min(self.left + self.width, other.left + other.width) - max(self.left, other.left)
        down = min(self.top + self.height, other.top + other.height) - max(self.top, other.top)
        return max(0, across) * max(0, down) / (self.width * self.height)

    def cut(self, pixels: Tensor, zoom: float, size: int) -> Tensor:
        """Cut (size, size, 3) pixels from the picture, decoded at `zoom` times its size."""
        x, y = int(self.left * zoom), int(self.top * zoom)
        width, height = (max(1, round(length * zoom)) for length in (self.width, self.height))
        square = jpeg.resized(pixels[y : y + height, x : x + width], size)
        return square.flip(1) if self.flipped else square


@dataclass(frozen=True)
class RandomView:
    """A random resized crop, decided by the numbers that it is given."""

    size: int
    area: tuple[float, float] = (0.9, 1.0)
    flip: bool = False
    colour: Colour = field(default_factory=Colour)  # It is applied later, on the device.
    overlaps: bool = False  # The crop is drawn again until it overlaps the view before it.

    @property
    def draws(self) -> int:
        """The count of random numbers that one crop needs."""
        return _CROP_DRAWS * (1 + _OVERLAP_TRIES * self.overlaps)

    def box(self, width: int, height: int, draws: list[float]) -> tuple[int, int, int, int]:
        """Return left, top, width and height, distributed as RandomResizedCrop's are."""
        low, high = self.area
        for attempt in range(_CROP_TRIES):
            area = width * height * (low + (high - low) * draws[3 + 2 * attempt])
            ratio = math.exp(_LOG_RATIO * (2 * draws[4 + 2 * attempt] - 1))
            w, h = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
            if 0 < w <= width and 0 < h <= height:
                return int(draws[0] * (width - w + 1)), int(draws[1] * (height - h + 1)), w, h
        w, h = min(width, round(height * 4 / 3)), min(height, round(width * 4 / 3))
        return (width - w) // 2, (height - h) // 2, w, h

    def crop(self, picture: Picture, draws: NDArray[np.float64], before: Crop | None) -> Crop:
        """Choose the crop. Given a crop `before`, try several times to overlap it."""
        flipped = bool(self.flip and draws[2] < 0.5)
        for attempt in draws.reshape(-1, _CROP_DRAWS):
            crop = Crop(*self.box(picture.width, picture.height, attempt.tolist()), flipped)
            if before is None or crop.overlap(before) >= _LEAST_OVERLAP:
                break
        return crop

    def __call__(self, picture: Picture, draws: NDArray[np.float64]) -> Tensor:
        """Return (size, size, 3) pixels."""
        return render(picture, [self], [draws])[0][0]


@dataclass(frozen=True)
class FixedViews:
    """A set of `count` views that never change for an image, so features can be cached.

    The first is the centre crop. The others are random crops that the image's bytes decide.
    """

    centre: CentreView
    others: RandomView
    count: int = 1
    skips_centre: bool = False  # With this, all are random crops.

    draws = 1

    @property
    def size(self) -> int:
        """The side of every view."""
        return self.others.size if self.skips_centre else self.centre.size

    def index(self, draws: NDArray[np.float64]) -> int:
        """Return which view a random number selects."""
        return int(draws[0] * self.count)

    def describe(self, index: int) -> str:
        """Return all that decides one view's pixels, beside the image."""
        number = index + self.skips_centre
        if not number:
            return repr(self.centre)
        return f"{replace(self.others, colour=Colour())!r} crop {number}"

    def view(self, picture: Picture, index: int) -> Tensor:
        """Return the (size, size, 3) pixels of one view."""
        if (index := index + self.skips_centre) == 0:
            return self.centre(picture)
        stream = rng.key("fixed view", picture.checksum())
        return self.others(picture, rng.uniform(stream, [index], self.others.draws)[0])

    def __call__(self, picture: Picture, draws: NDArray[np.float64]) -> Tensor:
        return self.view(picture, self.index(draws))


@dataclass(frozen=True)
class Replayed:
    """A view that gets the random numbers of a sample's first view, and so shows the same crop.

    It keeps its own size throughout, and its colours are never changed.
    """

    view: RandomView | FixedViews

    @property
    def size(self) -> int:
        """The view's side."""
        return self.view.size

    @property
    def draws(self) -> int:
        """The count of random numbers that the view needs."""
        return self.view.draws

    def __call__(self, picture: Picture, draws: NDArray[np.float64]) -> Tensor:
        return self.view(picture, draws)


View = CentreView | RandomView | FixedViews | Replayed


def random_part(view: View) -> RandomView | None:
    """Return the random crop that gives a view its size and its changes of colour, if one does."""
    if isinstance(view, FixedViews) and view.skips_centre:
        return view.others
    return view if isinstance(view, RandomView) else None


def resized(view: View, size: int) -> View:
    """Return a random view at another size. Any other view stays as it is."""
    if isinstance(view, FixedViews) and view.skips_centre:
        return replace(view, others=replace(view.others, size=size))
    return replace(view, size=size) if isinstance(view, RandomView) else view


def crops_of(
    picture: Picture, views: Sequence[View], draws: Sequence[NDArray[np.float64]]
) -> list[Crop]:
    """Choose each view's crop. A view that is not random gets the whole picture."""
    crops: list[Crop] = []
    for view, drawn in zip(views, draws, strict=True):
        if isinstance(view, RandomView):
            crops.append(view.crop(picture, drawn, crops[-1] if view.overlaps else None))
        else:
            crops.append(Crop(0, 0, picture.width, picture.height, False))
    return crops


def render(
    picture: Picture, views: Sequence[View], draws: Sequence[NDArray[np.float64]]
) -> tuple[list[Tensor], list[Crop]]:
    """Return each view's pixels and its crop. The random views share one decoding."""
    crops = crops_of(picture, views, draws)
    scales = [
        view.size / min(crop.width, crop.height) if isinstance(view, RandomView) else 1.0
        for view, crop in zip(views, crops, strict=True)
    ]
    is_cropped = any(isinstance(view, RandomView) for view in views)
    whole = decoded(picture, max(scales)) if is_cropped else torch.empty(0)
    pixels = [
        crop.cut(whole, whole.shape[1] / picture.width, view.size)
        if isinstance(view, RandomView)
        else view(picture, drawn)
        for view, drawn, crop in zip(views, draws, crops, strict=True)
    ]
    return pixels, crops


def decoded(picture: Picture, scale: float = 1.0) -> Tensor:
    """Return what `Picture.decode` gives as a (height, width, 3) tensor, with fewer copies."""
    if scale > 0.5 and (data := picture.plain_jpeg()):
        with suppress(BadSample):  # Pillow decides what counts as damaged.
            return jpeg.decode(data)
    return torch.from_numpy(np.array(picture.decode(scale)))
