"""JPEGs straight to tensors, by torchvision: libjpeg-turbo on a CPU, and nvJPEG on a GPU."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from vlp.data.limits import Unusable
from vlp.errors import first_line


def decode(files: Sequence[Tensor], device: torch.device | str = "cpu") -> list[Tensor]:
    """Each (3, height, width) uint8."""
    from torchvision.io import ImageReadMode, decode_jpeg

    try:
        return decode_jpeg(list(files), ImageReadMode.RGB, device)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise Unusable("unreadable image", first_line(error)) from None


def as_tensor(data: bytes) -> Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def resized(pixels: Tensor, height: int, width: int | None = None) -> Tensor:
    """From uint8 with its channels first to (height, width, 3); by default to a square."""
    # On channels-last uint8, torch's resize is vectorised and Pillow's is not. A GPU has none.
    source = pixels[None] if pixels.is_cpu else pixels[None].float()
    square = F.interpolate(source, (height, width or height), mode="bicubic", antialias=True)[
        0
    ].permute(1, 2, 0)
    return square if pixels.is_cpu else square.round_().clamp_(0, 255).byte()


@dataclass(frozen=True)
class Jpegs:
    """Some of a batch's samples, still encoded."""

    rows: list[int]
    sizes: list[int]
    data: Tensor  # end to end, so that a worker hands over one piece of memory

    @classmethod
    def of(cls, files: list[bytes | None]) -> "Jpegs | None":
        if not (found := {row: data for row, data in enumerate(files) if data}):
            return None
        return cls(list(found), list(map(len, found.values())), as_tensor(b"".join(found.values())))

    def fill_in(self, views: list[Tensor], crops: list[np.ndarray]) -> None:
        """Raises Unusable if any of them does not decode."""
        device = views[0].device if views[0].is_cuda else "cpu"
        for row, pixels in zip(self.rows, decode(self.data.split(self.sizes), device), strict=True):
            for view, boxes in zip(views, crops, strict=True):
                left, top, width, height, flipped = boxes[row].tolist()
                square = resized(pixels[:, top : top + height, left : left + width], view.shape[1])
                view[row] = square.flip(1) if flipped else square
