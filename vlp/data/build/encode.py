"""From a source's image file to the bytes that a shard stores."""

import io
from dataclasses import dataclass

from PIL import Image

from vlp.data.images.picture import Picture
from vlp.data.limits import BadSample

_STORED_AS = {"JPEG": "jpg", "PNG": "png", "WEBP": "webp"}
_LOSSLESS = ("PNG", "BMP", "GIF", "TIFF", "PPM")
_MAX_JPEG_SIDE = 65_500


@dataclass(frozen=True)
class ImageOptions:
    """How a build resizes, filters and encodes images."""

    longest_side: int | None = None  # Shrink an image until no side is longer than this.
    shortest_side: int | None = None  # Shrink an image until its shorter side is no longer.
    min_side: int | None = None  # Reject an image that has a shorter side than this.
    quality: int = 95


def encode_image(data: bytes, options: ImageOptions) -> tuple[str, bytes]:
    """Return the extension and bytes to store. An image that needs no change is copied."""
    picture = Picture(data)
    size = picture.width, picture.height
    if options.min_side and min(size) < options.min_side:
        raise BadSample("image too small", f"{size[0]}x{size[1]}")
    scale = min(
        1.0,
        (options.longest_side or max(size)) / max(size),
        (options.shortest_side or min(size)) / min(size),
    )
    kind = picture.image.format
    if scale == 1 and kind in _STORED_AS and picture.is_plain:
        picture.decode(scale=1 / 8)  # This checks every byte, at a fraction of the cost.
        return _STORED_AS[kind], data
    image = picture.decode(scale)
    target = max(1, round(size[0] * scale)), max(1, round(size[1] * scale))
    if image.size != target:
        image = _resize(image, target)
    image.info.clear()  # No EXIF rotation or transparent colour may be applied twice.
    output = io.BytesIO()
    if (scale == 1 and kind in _LOSSLESS) or max(target) > _MAX_JPEG_SIDE:
        image.save(output, "PNG", compress_level=3)
        return "png", output.getvalue()
    image.save(output, "JPEG", quality=options.quality, subsampling=0 if scale == 1 else 2)
    return "jpg", output.getvalue()


def _resize(image: Image.Image, size: tuple[int, int]) -> Image.Image:
    return image.resize(size, Image.Resampling.BICUBIC, reducing_gap=3.0)
