"""Colour jitter, grey, blur and solarisation on a whole batch, on its device.

Each sample has draws of its own. They stay on the host, so choosing samples never waits for a GPU.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from vlp.utils import devices

Jitter = tuple[float, float, float, float]  # brightness, contrast, saturation, hue

_SIGMAS = (0.1, 2.0)
_BLUR_RADIUS = 6  # This is three times the largest sigma.


@dataclass(frozen=True)
class Colour:
    """The colour augmentation of a view.

    Each `_share` is the chance that a sample gets that change.
    """

    jitter: Jitter = (0.0, 0.0, 0.0, 0.0)
    jitter_share: float = 0.8
    grey_share: float = 0.0
    blur_share: float = 0.0
    solarise_share: float = 0.0

    draws = 13

    def __bool__(self) -> bool:
        jitters = any(self.jitter) and self.jitter_share
        return bool(jitters or self.grey_share or self.blur_share or self.solarise_share)

    def __call__(self, images: Tensor, draws: NDArray[np.float64]) -> Tensor:
        """Augment (batch, size, size, 3) uint8 images, given (batch, draws) numbers in [0, 1)."""
        x = images.permute(0, 3, 1, 2).to(torch.float32, memory_format=torch.contiguous_format)
        chances = draws[:, :4]
        amounts = draws[:, 4:8]
        order = draws[:, 8:12]
        sigma = draws[:, 12]
        shares = (self.jitter_share, self.grey_share, self.blur_share, self.solarise_share)
        jittered, greyed, blurred, solarised = (chances < shares).T

        def change(chosen: np.ndarray, how: Callable[..., Tensor], by: np.ndarray) -> None:
            if chosen.any():
                rows, values = (
                    devices.to_device_async(each, x.device)
                    for each in (np.flatnonzero(chosen), by[chosen].astype(np.float32))
                )
                x.index_copy_(0, rows, how(x.index_select(0, rows), values.view(-1, 1, 1, 1)))

        # As in torchvision, each sample takes the four changes in an order of its own.
        for turn in order.argsort(1).T:
            for index, (how, strength) in enumerate(zip(JITTERS, self.jitter, strict=True)):
                low, high = (
                    (-strength, strength) if how is hue else (max(0, 1 - strength), 1 + strength)
                )
                if strength:
                    change(jittered & (turn == index), how, low + (high - low) * amounts[:, index])
        change(greyed, saturation, np.zeros(len(x)))
        change(blurred, blur, _SIGMAS[0] + (_SIGMAS[1] - _SIGMAS[0]) * sigma)
        change(solarised, solarise, np.full(len(x), 127.5))
        return x.round_().permute(0, 2, 3, 1).to(torch.uint8, memory_format=torch.contiguous_format)


# Each takes (batch, 3, height, width) values from 0 to 255, and a (batch, 1, 1, 1) amount.


def _grey(x: Tensor) -> Tensor:
    red, green, blue = x.split(1, dim=1)
    return 0.299 * red + 0.587 * green + 0.114 * blue


def brightness(x: Tensor, factor: Tensor) -> Tensor:
    """Multiply every value by `factor`."""
    return (x * factor).clamp_(0, 255)


def contrast(x: Tensor, factor: Tensor) -> Tensor:
    """Scale each value's distance from the image's mean grey by `factor`."""
    # The sum is in integers, so that its order, and with it the batch, cannot change a pixel.
    mean = _grey(x).round_().int().sum((1, 2, 3), keepdim=True) / x[0, 0].numel()
    return (x * factor).add_(mean * (1 - factor)).clamp_(0, 255)


def saturation(x: Tensor, factor: Tensor) -> Tensor:
    """Scale each value's distance from its pixel's grey by `factor`."""
    return (x * factor).add_(_grey(x) * (1 - factor)).clamp_(0, 255)


def hue(x: Tensor, turns: Tensor) -> Tensor:
    """Rotate the hue by a fraction of the colour circle."""
    red, green, blue = x.split(1, dim=1)
    value = x.amax(1, keepdim=True)
    chroma = value - x.amin(1, keepdim=True)
    rest = torch.where(value == green, blue - red + 2 * chroma, red - green + 4 * chroma)
    sixths = torch.where(value == red, green - blue, rest) / chroma.clamp_min(1e-6) + 6 * turns
    place = sixths + torch.arange(5, 0, -2, device=x.device).view(3, 1, 1)
    place -= 6 * (place / 6).floor_()
    return value - chroma * torch.minimum(place, 4 - place).clamp_(0, 1)


def blur(x: Tensor, sigma: Tensor) -> Tensor:
    """Apply a Gaussian blur, as two one-dimensional convolutions with reflected edges."""
    radius = min(_BLUR_RADIUS, x.shape[-1] - 1)
    taps = (-0.5 * (torch.arange(-radius, radius + 1, device=x.device) / sigma) ** 2).softmax(-1)
    taps = taps.repeat_interleave(3, dim=0)
    planes = F.pad(x, [radius] * 4, mode="reflect").flatten(0, 1)[None]
    for kernel in (taps, taps.mT):
        planes = F.conv2d(planes, kernel, groups=len(taps))
    return planes.view_as(x)


def solarise(x: Tensor, threshold: Tensor) -> Tensor:
    """Invert the values that reach `threshold`."""
    return torch.where(x >= threshold, 255 - x, x)


JITTERS = (brightness, contrast, saturation, hue)
