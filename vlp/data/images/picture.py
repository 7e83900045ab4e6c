"""The one place where bytes become an upright 8-bit RGB picture."""

import io
import math
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np
from PIL import Image, UnidentifiedImageError

from vlp.data.limits import MAX_PIXELS, BadSample, RaisedLimit
from vlp.errors import first_line

EXTENSIONS = frozenset(
    {"jpg", "jpeg", "jpe", "jfif", "mpo", "png", "webp", "avif", "tif", "tiff", "bmp", "gif", "ppm"}
)
UNSUPPORTED = (".heic", ".heif", ".jxl", ".jp2", ".dng", ".svg", ".psd")
# Content decides the format. Pillow knows more, some of which run outside programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "TIFF", "BMP", "GIF", "PPM")
_ORIENTATION_TAG = 0x0112
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_SIDEWAYS = (5, 6, 7, 8)

# Pillow's own limit would refuse a 200-megapixel phone photo.
large_images_allowed = RaisedLimit(
    lambda: Image.MAX_IMAGE_PIXELS, partial(setattr, Image, "MAX_IMAGE_PIXELS"), MAX_PIXELS
)


def is_image_name(name: str) -> bool:
    """Return whether a file name has the extension of a supported image format."""
    stem, _, extension = name.rpartition(".")
    return bool(stem) and extension.lower() in EXTENSIONS


@contextmanager
def _decoder_errors() -> Iterator[None]:
    try:
        with large_images_allowed:
            yield
    except Image.DecompressionBombError as error:
        raise BadSample("too many pixels", f"the limit is {MAX_PIXELS:,}") from error
    except UnidentifiedImageError as error:
        raise BadSample("unreadable image", "not a known image format") from error
    except (BadSample, MemoryError):
        raise
    except Exception as error:  # Decoders raise nearly every kind of error on damaged bytes.
        raise BadSample("unreadable image", first_line(error)) from error


class Picture:
    """An image whose header has been read. Its upright size is known before any pixel is."""

    def __init__(self, image: bytes | Image.Image) -> None:
        self._data = image if isinstance(image, bytes) else b""
        self._decoded_at: float | None = None
        with _decoder_errors():
            late_exif = isinstance(image, bytes) and image[1:4] == b"PNG" and b"eXIf" in image
            if isinstance(image, bytes):
                image = Image.open(io.BytesIO(image), formats=_FORMATS)
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            if late_exif and "exif" not in image.info:
                image.load()  # A PNG may keep its EXIF after the pixels.
            self.image = image
            self.orientation = _orientation(image)
        sideways = self.orientation in _SIDEWAYS
        self.width, self.height = image.size[::-1] if sideways else image.size

    @property
    def is_plain(self) -> bool:
        """Whether any reader's `convert("RGB")` gives the same picture as `decode`."""
        image = self.image
        return (
            image.mode in ("RGB", "L", "P", "1")
            and self.orientation not in _UPRIGHT
            and not image.has_transparency_data
            and not getattr(image, "is_animated", False)
        )

    def plain_jpeg(self) -> bytes | None:
        """Return the file's bytes if any JPEG decoder would give what `decode` gives."""
        is_whole = self.image.format == "JPEG" and self._data.endswith(b"\xff\xd9")
        return self._data if is_whole and self.is_plain else None

    def checksum(self) -> int:
        """Return the CRC-32 of the bytes that the picture was opened from."""
        return zlib.crc32(self._data)

    def decode(self, scale: float = 1.0) -> Image.Image:
        """Decode the first frame to upright RGB.

        A JPEG may come out smaller, which is faster, but no smaller than `scale` times its size.
        """
        scale = scale if scale <= 0.5 else 1.0
        is_jpeg = self._data and self.image.format in ("JPEG", "MPO")
        with _decoder_errors():
            # Pillow keeps the size of its first decoding, which must not decide a later one's.
            if is_jpeg and self._decoded_at not in (None, scale):
                self.image = Image.open(io.BytesIO(self._data), formats=_FORMATS)
            self._decoded_at = scale
            image = self.image
            if scale < 1:
                image.draft(None, (math.ceil(image.width * scale), math.ceil(image.height * scale)))
            image = _rgb(image)
            if self.orientation in _UPRIGHT:
                image = image.transpose(_UPRIGHT[self.orientation])
        return image


def _orientation(image: Image.Image) -> int:
    if image.format == "TIFF":
        image.load()  # Pillow rotates a TIFF as it loads it.
        return 1
    if not {"exif", "xmp", "Raw profile type exif"} & image.info.keys():
        return 1
    try:
        return int(image.getexif().get(_ORIENTATION_TAG, 1))
    except (SyntaxError, ValueError, TypeError, OSError):
        return 1  # Damaged EXIF beside good pixels is common on the web.


def _rgb(image: Image.Image) -> Image.Image:
    tile = getattr(image, "tile", None)
    stored_as = tile[0].args if tile else None
    image.load()
    if image.mode == "F" or image.mode.startswith("I"):
        image = _eight_bit(image)
    elif stored_as == "RGB;16B" and "transparency" in image.info:
        # Pillow keeps each sample's high byte, but leaves the transparent colour at 16 bits.
        image.info["transparency"] = tuple(value >> 8 for value in image.info["transparency"])
    elif stored_as in ("L;2", "L;4") and "transparency" in image.info:
        levels = 2 ** int(stored_as[-1]) - 1
        if image.info["transparency"] <= levels:
            image.info["transparency"] *= 255 // levels
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _eight_bit(image: Image.Image) -> Image.Image:
    values = np.nan_to_num(np.asarray(image, dtype=np.float32))
    ranges = (1.0, 255.0, 65535.0) if image.mode == "F" else (65535.0,)
    highest = float(values.max())
    white = next((top for top in ranges if highest <= top), highest)
    grey = np.rint(values.clip(0) * (255 / white)).astype(np.uint8)
    if "transparency" in image.info:
        grey[values == image.info["transparency"]] = 255
    return Image.fromarray(grey)
