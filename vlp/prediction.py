"""What a fine-tuned network finds in one picture: each pixel's class, or its objects."""

import math
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from vlp.data.annotators.placement import Placement, fitted
from vlp.data.images.picture import Picture
from vlp.models.network import Network

_WINDOWS_AT_ONCE, _LOGITS_AT_ONCE = 4, 2**26


class Detections(NamedTuple):
    """The surest first."""

    names: list[str]
    scores: Tensor  # (count,)
    boxes: Tensor  # (count, 4): left, top, right and bottom
    shapes: Tensor  # (count, 28, 28): the chance of each place in the box that is not clipped
    unclipped: Tensor  # (count, 4): those boxes, which may reach past the picture
    frame: tuple[int, int]  # the height and width that the boxes refer to

    def mask(self, index: int) -> Tensor:
        """(height, width) booleans."""
        from torchvision.models.detection.roi_heads import paste_masks_in_image

        own = slice(index, index + 1)
        return (
            paste_masks_in_image(self.shapes[own, None], self.unclipped[own], self.frame)[0, 0]
            > 0.5
        )


def window_starts(length: int, window: int) -> list[int]:
    """Two thirds of a window apart, as 341 is of 512. The last ends at the edge."""
    return [*range(0, length - window, max(1, window * 2 // 3)), max(0, length - window)]


def segment(
    network: Network, picture: Picture, shape: tuple[int, ...], device: torch.device
) -> np.ndarray:
    """A class number for each pixel of `shape`, from the mean logits of a sliding window."""
    assert network.segmenter is not None
    spec, classes = network.image.spec, len(network.segmenter.spec.values)
    scaled, size = Placement.scaled(picture, fitted(picture, spec.size), spec.size), spec.size
    height, width = max(size, scaled.height), max(size, scaled.width)
    canvas = (255 * torch.tensor(spec.mean)).round().byte().repeat(height, width, 1)
    canvas[: scaled.height, : scaled.width] = scaled.whole(picture)
    windows = [
        (slice(top, top + size), slice(left, left + size))
        for top in window_starts(height, size)
        for left in window_starts(width, size)
    ]
    sums = torch.zeros(classes + 1, height, width, device=device)  # the last counts the windows
    for start in range(0, len(windows), _WINDOWS_AT_ONCE):
        some = windows[start : start + _WINDOWS_AT_ONCE]
        (logits,) = network.segmenter(
            network.image, torch.stack([canvas[w] for w in some]).to(device)
        )
        for (rows, columns), each in zip(some, logits, strict=True):
            sums[:, rows, columns] += F.pad(each.float(), (0, 0, 0, 0, 0, 1), value=1)
    return _best((sums[:-1] / sums[-1])[:, : scaled.height, : scaled.width], shape)


def _best(logits: Tensor, shape: tuple[int, ...]) -> np.ndarray:
    """A few classes at a time, since 150 of them at a photo's size would take gigabytes."""
    highest, step = logits.new_full(shape, -torch.inf), max(1, _LOGITS_AT_ONCE // math.prod(shape))
    best = torch.zeros_like(highest, dtype=torch.int64)
    for start in range(0, len(logits), step):
        found = F.interpolate(logits[None, start : start + step], shape, mode="bilinear")[0].max(0)
        best = best.where(highest >= found.values, start + found.indices)
        highest = highest.maximum(found.values)
    return best.cpu().numpy()


def detect(
    network: Network, picture: Picture, frame: tuple[int, int], device: torch.device
) -> Detections:
    """The picture's longer side is scaled to the tower's size."""
    assert network.detector is not None
    spec, (height, width) = network.image.spec, frame
    placed = Placement.scaled(picture, spec.size / max(picture.width, picture.height), spec.size)
    (found,) = network.detector(network.image, placed.pixels(picture, spec.mean)[None].to(device))
    zoom = torch.tensor([width / placed.width, height / placed.height] * 2)
    unclipped = found["boxes"].cpu() * zoom
    boxes = unclipped.minimum(torch.tensor([width, height] * 2))
    inside = (boxes[:, 2:] > boxes[:, :2]).all(1)  # the others lie in the padding
    scores, labels, masks = (found[key].cpu()[inside] for key in ("scores", "labels", "masks"))
    names = [network.detector.spec.classes[label - 1] for label in labels.tolist()]
    return Detections(names, scores, boxes[inside], masks[:, 0], unclipped[inside], frame)
