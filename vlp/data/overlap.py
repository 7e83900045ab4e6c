"""Resample two crops' feature maps onto the part of the image that both show."""

import numpy as np
import torch
from torch import Tensor


class Overlap:
    """The region that two crops of each image share, and the resampling onto it.

    It gives what RoIAlign and a flip give, as a matrix product that needs no atomic adds.
    """

    def __init__(self, crops: list[np.ndarray], side: int, device: torch.device) -> None:
        both = np.stack(crops).astype(np.float64)  # (2, batch, 5)
        starts = both[..., :2]
        sizes = both[..., 2:4]
        flipped = both[..., 4] > 0
        low, high = starts.max(0), (starts + sizes).min(0)
        points = low[..., None] + (high - low)[..., None] * (np.arange(side) + 0.5) / side
        fractions = (points - starts[..., None]) / sizes[..., None]  # (2, batch, x and y, side)
        fractions[flipped, 0] = 1 - fractions[flipped, 0]
        cells = (fractions * side - 0.5).clip(0, side - 1)
        weights = (1 - np.abs(cells[..., None] - np.arange(side))).clip(0).astype(np.float32)
        across, down = torch.from_numpy(weights).to(device, non_blocking=True).unbind(2)
        with torch.autocast(device.type, enabled=False):
            products = torch.einsum("vbyi,vbxj->vbyxij", down, across)
        self._matrices = products.flatten(4).flatten(2, 3)
        self.exists = torch.from_numpy((high > low).all(1)).to(device, non_blocking=True)
        """(batch,) false where the crops miss each other, and the aligned maps mean nothing."""

    def align(self, maps: Tensor) -> Tensor:
        """Resample (2, batch, cells, channels) maps so that equal cells show the same point."""
        with torch.autocast(maps.device.type, enabled=False):
            return self._matrices @ maps.float()
