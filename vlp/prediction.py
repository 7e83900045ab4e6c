"""Run a fine-tuned network on one picture, for semantic segmentation or object detection."""

import math
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from vlp.data.annotators.placement import Placement, fitted
from vlp.data.images.picture import Picture
from vlp.models.network import Network

_WINDOWS_AT_ONCE = 4
_LOGITS_AT_ONCE = 2**24


class Detections(NamedTuple):
    """The objects in one picture, with the highest score first."""

    names: list[str]
    scores: Tensor  # (count,)
    boxes: Tensor  # (count, 4). Each row is left, top, right and bottom.
    shapes: Tensor  # (count, 28, 28). These are mask probabilities over the unclipped box.
    unclipped: Tensor  # (count, 4). These boxes may reach past the picture.
    frame: tuple[int, int]  # This is the height and the width that the boxes refer to.

    def mask(self, index: int) -> Tensor:
        """Return one object's mask as (height, width) booleans."""
        from torchvision.models.detection.roi_heads import paste_masks_in_image

        row = slice(index, index + 1)
        pasted = paste_masks_in_image(self.shapes[row, None], self.unclipped[row], self.frame)
        return pasted[0, 0] > 0.5


def window_starts(length: int, window: int) -> list[int]:
    """Place sliding windows two thirds of a window apart, with the last one at the edge."""
    return [*range(0, length - window, max(1, window * 2 // 3)), max(0, length - window)]


def segment(
    network: Network, picture: Picture, shape: tuple[int, ...], device: torch.device
) -> np.ndarray:
    """Return a class number for each pixel of `shape`, from a sliding window's mean logits."""
    assert network.segmenter is not None
    spec = network.image.spec
    classes = len(network.segmenter.spec.values)
    size = spec.size
    scaled = Placement.scaled(picture, fitted(picture, size), size)
    height, width = max(size, scaled.height), max(size, scaled.width)
    canvas = (255 * torch.tensor(spec.mean)).round().byte().repeat(height, width, 1)
    canvas[: scaled.height, : scaled.width] = scaled.whole(picture)
    windows = [
        (slice(top, top + size), slice(left, left + size))
        for top in window_starts(height, size)
        for left in window_starts(width, size)
    ]
    sums = torch.zeros(classes + 1, height, width, device=device)  # The last counts the windows.
    for start in range(0, len(windows), _WINDOWS_AT_ONCE):
        some = windows[start : start + _WINDOWS_AT_ONCE]
        (logits,) = network.segmenter(
            network.image, torch.stack([canvas[w] for w in some]).to(device)
        )
        for (rows, columns), each in zip(some, logits, strict=True):
            sums[:, rows, columns] += F.pad(each.float(), (0, 0, 0, 0, 0, 1), value=1)
    return upsampled_best((sums[:-1] / sums[-1])[:, : scaled.height, : scaled.width], shape)


def upsampled_best(scores: Tensor, shape: tuple[int, ...]) -> np.ndarray:
    """Resize (classes, rows, columns) scores, and return the best class at each pixel.

    It takes a few classes at a time to save memory.
    """
    highest = scores.new_full(shape, -torch.inf)
    step = max(1, _LOGITS_AT_ONCE // math.prod(shape))
    best = torch.zeros_like(highest, dtype=torch.int64)
    for start in range(0, len(scores), step):
        top = F.interpolate(scores[None, start : start + step], shape, mode="bilinear")[0].max(0)
        best = best.where(highest >= top.values, start + top.indices)
        highest = highest.maximum(top.values)
    return best.cpu().numpy()


def detect(
    network: Network, picture: Picture, frame: tuple[int, int], device: torch.device
) -> Detections:
    """Detect objects, with the picture's longer side scaled to the tower's size.

    The boxes refer to a `frame` of that height and width.
    """
    assert network.detector is not None
    spec = network.image.spec
    height, width = frame
    placed = Placement.scaled(picture, spec.size / max(picture.width, picture.height), spec.size)
    (objects,) = network.detector(network.image, placed.pixels(picture, spec.mean)[None].to(device))
    zoom = torch.tensor([width / placed.width, height / placed.height] * 2)
    unclipped = objects["boxes"].cpu() * zoom
    boxes = unclipped.minimum(torch.tensor([width, height] * 2))
    inside = (boxes[:, 2:] > boxes[:, :2]).all(1)  # The other boxes lie in the padding.
    scores, labels, masks = (objects[key].cpu()[inside] for key in ("scores", "labels", "masks"))
    names = [network.detector.spec.classes[label - 1] for label in labels.tolist()]
    return Detections(names, scores, boxes[inside], masks[:, 0], unclipped[inside], frame)
