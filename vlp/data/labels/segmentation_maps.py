"""A label for each pixel: from a folder of PNG masks, a shard's members, or COCO's outlines."""

import io
import os
from collections import Counter, defaultdict
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
from PIL import Image

from vlp.data.images.file_slice import FileSlice
from vlp.data.images.picture import Picture, large_images_allowed
from vlp.data.limits import BadSample
from vlp.errors import InputError, first_line
from vlp.utils.extras import imported

CLASS_MEMBER = "mask.png"
INSTANCE_MEMBER = "instances.png"
CROWD = -1  # This marks a crowd in a map that is drawn from COCO's outlines.
_BOX_SLACK = 1.5  # A box may stick out by this many pixels, since tools round or count from 1.


class MaskFolder:
    """A folder of PNG masks. An image's mask has the same path, or else just the same stem."""

    def __init__(self, folder: str, flag: str) -> None:
        root = Path(folder).expanduser()
        if not root.is_dir():
            raise InputError(f"{flag} {folder} is not a folder. Check the path.")
        self._by_path: dict[str, str] = {}
        self._by_stem: dict[str, list[str]] = defaultdict(list)
        for below, _, names in os.walk(root, followlinks=True):
            for path in (Path(below, n) for n in names if n.lower().endswith(".png")):
                self._by_path[path.relative_to(root).with_suffix("").as_posix()] = str(path)
                self._by_stem[path.stem].append(str(path))
        if not self._by_path:
            raise InputError(f"{flag} {folder} holds no PNG files. Check the path.")

    def paths(self) -> list[Path]:
        """Return every mask's path, sorted."""
        return [Path(path) for path in sorted(self._by_path.values()) if os.path.isfile(path)]

    def find(self, image_names: list[str]) -> list[FileSlice | None]:
        """Return each image's mask, or None. A stem that two images share matches neither."""
        names = [PurePosixPath(name) for name in image_names]
        stems = Counter(name.stem for name in set(names))
        return [self._find(name, stems[name.stem] == 1) for name in names]

    def _find(self, name: PurePosixPath, by_stem: bool) -> FileSlice | None:
        exact = self._by_path.get(name.with_suffix("").as_posix())
        paths = [exact] if exact else self._by_stem.get(name.stem, []) if by_stem else []
        if len(paths) != 1 or not os.path.isfile(paths[0]):
            return None
        return FileSlice(os.path.abspath(paths[0]), 0, os.path.getsize(paths[0]))


def decode(data: bytes) -> np.ndarray:
    """Decode a PNG to (height, width) values: a palette's indices, or grey levels."""
    try:
        with large_images_allowed:
            image = Image.open(io.BytesIO(data), formats=["PNG"])
        stored_as = image.tile[0].args
        values = np.asarray(image)
    except Exception as error:  # Decoders raise nearly every kind of error on damaged bytes.
        raise BadSample("unreadable mask", first_line(error).partition(" <")[0]) from error
    if stored_as in ("L;2", "L;4"):  # Pillow stretches these values to 255.
        values = values // (255 // (2 ** int(str(stored_as)[-1]) - 1))
    if values.ndim == 3:
        if image.mode.startswith("RGB") and (values[..., 1:3] != values[..., :1]).any():
            raise BadSample("coloured mask", "store class numbers, as a palette or a grey PNG")
        values = values[..., 0]
    return values.astype(np.int32)


def decode_for(picture: Picture, data: bytes) -> np.ndarray:
    """Decode a mask, and check that its shape fits the picture."""
    check_shape((values := decode(data)).shape, picture)
    return values


def check_shape(shape: tuple[int, ...], picture: Picture) -> None:
    """Raise `BadSample` unless the aspect ratios agree. The image may have been shrunk."""
    height, width = shape
    if abs(width * picture.height - height * picture.width) > max(*shape, *picture.image.size):
        sizes = f"{width}x{height} for an image of {picture.width}x{picture.height}"
        raise BadSample("mask of another shape", sizes)


def resized(values: np.ndarray, height: int, width: int | None = None) -> np.ndarray:
    """Resize a label map by the nearest pixel, by default to a square."""
    rows, columns = (
        ((np.arange(new) + 0.5) * old / new).astype(int)
        for old, new in zip(values.shape, (height, width or height), strict=True)
    )
    return values[rows[:, None], columns]


def frame(told: dict[str, Any], picture: Picture) -> tuple[int, int]:
    """Return the height and width that the boxes and outlines in an image's metadata refer to."""
    shape = told.get("height", picture.height), told.get("width", picture.width)
    if not all(isinstance(n, int | float) and n > 0 and n % 1 == 0 for n in shape):
        raise BadSample("bad outline", "the image's width and height must be whole numbers")
    check_shape(shape, picture)
    return int(shape[0]), int(shape[1])


def box(instance: dict[str, Any], height: int, width: int) -> list[float]:
    """Return an object's left, top, width and height: as given, or else around its outline."""
    if (given := instance.get("bbox")) is None:
        rows, columns = outline(instance, height, width).nonzero()
        if not len(rows):
            return [0.0] * 4
        low, high = np.array([[columns.min(), rows.min()], [columns.max() + 1, rows.max() + 1]])
        return [float(each) for each in (*low, *(high - low))]
    if not (isinstance(given, list) and [isinstance(n, int | float) for n in given] == [True] * 4):
        raise BadSample("bad box", f"{str(given)[:80]} is not four numbers")
    left, top, across, down = given
    room = (left, top, width - left - across, height - top - down)
    if not (all(each >= -_BOX_SLACK for each in room) and across >= 0 and down >= 0):
        raise BadSample("box outside its image", f"{given} in {width}x{height}")
    return given


def coco_masks() -> Any:
    """Import pycocotools' mask module, or say how to install it."""
    return imported("pycocotools.mask", "Reading COCO's outlines", "coco")


def outline(instance: dict[str, Any], height: int, width: int) -> np.ndarray:
    """Return an object's (height, width) boolean mask, from polygons or run lengths."""
    coco = coco_masks()
    shape = instance.get("segmentation")
    try:
        if isinstance(shape, list):
            polygons = [polygon for polygon in shape if len(polygon) >= 6]
            if not polygons:
                raise ValueError("it has no polygon")
            shape = coco.merge(coco.frPyObjects(polygons, height, width))
        elif not isinstance(shape, dict) or list(shape["size"]) != [height, width]:
            raise ValueError("it has no outline of the image's size")
        elif isinstance(shape["counts"], list):
            shape = coco.frPyObjects(shape, height, width)
        return coco.decode(shape).astype(bool)
    except (ValueError, TypeError, KeyError) as error:
        raise BadSample("bad outline", first_line(error)) from error
