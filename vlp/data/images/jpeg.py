"""JPEGs straight to tensors: by libjpeg-turbo on a CPU, and by nvJPEG on a GPU."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import simplejpeg
import torch
import torch.nn.functional as F
from torch import Tensor

from vlp.data.limits import BadSample
from vlp.errors import first_line


def decode(data: Any) -> Tensor:
    """Decode any buffer to (height, width, 3) uint8. Even libjpeg's warnings are errors."""
    try:
        return torch.from_numpy(simplejpeg.decode_jpeg(data, "RGB"))
    except ValueError as error:
        raise BadSample("unreadable image", first_line(error)) from error


def _decode_all(files: list[Tensor], device: torch.device) -> list[Tensor]:
    if device.type != "cuda":
        return [decode(each.numpy()) for each in files]
    from torchvision.io import ImageReadMode, decode_jpeg

    # nvJPEG writes without waiting for this stream, into freed memory that queued kernels may
    # still read. Its hardware decoder ignores events, so the host waits (pytorch/vision#9606).
    torch.get_device_module(device).current_stream(device).synchronize()
    try:
        return [each.permute(1, 2, 0) for each in decode_jpeg(files, ImageReadMode.RGB, device)]
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise BadSample("unreadable image", first_line(error)) from error


def resized(pixels: Tensor, height: int, width: int | None = None) -> Tensor:
    """Resize (rows, columns, 3) uint8 pixels with bicubic antialiasing, by default to a square."""
    # On dense channels-last uint8, torch's resize is vectorised and Pillow's is not.
    source = pixels.contiguous() if pixels.is_cpu else pixels.float()
    size = (height, width or height)
    planes = source[None].permute(0, 3, 1, 2)
    scaled = F.interpolate(planes, size, mode="bicubic", antialias=True)[0].permute(1, 2, 0)
    return scaled if pixels.is_cpu else scaled.round_().clamp_(0, 255).byte()


@dataclass(frozen=True)
class Jpegs:
    """Some of a batch's samples, still encoded."""

    rows: list[int]
    sizes: list[int]
    data: Tensor  # The files lie end to end, so that a worker hands over one piece of memory.

    @classmethod
    def of(cls, files: list[bytes | None]) -> "Jpegs | None":
        """Pack the rows that have a file, or return None if none has."""
        if not (by_row := {row: data for row, data in enumerate(files) if data}):
            return None
        joined = torch.frombuffer(bytearray().join(by_row.values()), dtype=torch.uint8)
        return cls(list(by_row), list(map(len, by_row.values())), joined)

    def fill_in(self, views: list[Tensor], crops: list[np.ndarray]) -> None:
        """Decode the files and write their crops into the views. A failure raises `BadSample`."""
        pictures = _decode_all(list(self.data.split(self.sizes)), views[0].device)
        for row, pixels in zip(self.rows, pictures, strict=True):
            for view, boxes in zip(views, crops, strict=True):
                left, top, width, height, flipped = boxes[row].tolist()
                square = resized(pixels[top : top + height, left : left + width], view.shape[1])
                view[row] = square.flip(1) if flipped else square
