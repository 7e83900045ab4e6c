"""Write one self-contained HTML file. It has no script, and its policy forbids every request."""

import base64
import io
from pathlib import Path
from typing import Any

from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined
from PIL import Image

from vlp import __version__
from vlp.data.images.picture import Picture
from vlp.data.limits import BadSample
from vlp.data.sources.catalog import Entry
from vlp.utils import files

MARK = "vlp-page 1"
SIDE = 256
GAP = 8


def check_out(out: Path) -> None:
    """Refuse to replace any file but an earlier page."""
    files.check_replaceable(out, MARK)


def data_url(content: bytes, kind: str) -> str:
    """Return a URL that holds an image of the MIME subtype `kind`."""
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def picture_url(image: Image.Image) -> str:
    """Return a URL that holds the image as a JPEG."""
    image.convert("RGB").save(buffer := io.BytesIO(), "JPEG", quality=88, subsampling=0)
    return data_url(buffer.getvalue(), "jpeg")


def pair(left: Image.Image, right: Image.Image) -> Image.Image:
    """Put two images of one size side by side."""
    both = Image.new("RGB", (2 * left.width + GAP, left.height), "white")
    both.paste(left)
    both.paste(right, (left.width + GAP, 0))
    return both


def pair_url(left: Image.Image, right: Image.Image) -> str:
    """Return a URL that holds two images side by side."""
    return picture_url(pair(left, right))


def thumbnail(source: Entry | bytes | Image.Image, side: int = SIDE) -> str | None:
    """Return a URL that holds a small copy of an image, or None if the image cannot be read."""
    try:
        picture = Picture(source.image.read() if isinstance(source, Entry) else source)
        image = picture.decode(side / max(picture.width, picture.height))
    except BadSample:
        return None
    image = image.copy()  # Decoding may hand back the caller's own image.
    image.thumbnail((side, side))
    return picture_url(image)


def write(out: Path, template: str, package: str = "vlp.tools", **values: Any) -> None:
    """Fill one of a package's templates with `values`, and write the page atomically."""
    loader = ChoiceLoader([PackageLoader(package), PackageLoader("vlp.tools")])
    pages = Environment(loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    pages.filters["percent"] = "{:.1%}".format
    pages.filters["count"] = "{:,}".format
    text = pages.get_template(template).render(mark=MARK, version=__version__, **values)
    files.write_text(out, text.encode(errors="backslashreplace").decode())
