"""One self-contained HTML file. It has no script, and its policy forbids every request."""

import base64
import io
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from PIL import Image

from vlp import __version__
from vlp.data.images.picture import Picture
from vlp.data.limits import BadSample
from vlp.data.sources.catalog import Entry
from vlp.tools.searching import Hit
from vlp.utils import files

MARK = "vlp-page 1"
SIDE, GAP = 256, 8


def check_out(out: Path) -> None:
    files.check_replaceable(out, MARK)


def data_url(content: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def picture_url(image: Image.Image) -> str:
    image.convert("RGB").save(buffer := io.BytesIO(), "JPEG", quality=88, subsampling=0)
    return data_url(buffer.getvalue(), "jpeg")


def pair(left: Image.Image, right: Image.Image) -> Image.Image:
    """Two pictures of one size, side by side."""
    both = Image.new("RGB", (2 * left.width + GAP, left.height), "white")
    both.paste(left)
    both.paste(right, (left.width + GAP, 0))
    return both


def pair_url(left: Image.Image, right: Image.Image) -> str:
    return picture_url(pair(left, right))


def thumbnail(source: Entry | bytes) -> str | None:
    try:
        picture = Picture(source if isinstance(source, bytes) else source.image.read())
        image = picture.decode(SIDE / max(picture.width, picture.height))
    except BadSample:
        return None
    image.thumbnail((SIDE, SIDE))
    return picture_url(image)


def write(out: Path, template: str, **values: Any) -> None:
    loader = PackageLoader("vlp.report")
    pages = Environment(loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    pages.filters["percent"] = "{:.1%}".format
    pages.filters["count"] = "{:,}".format
    text = pages.get_template(template).render(mark=MARK, version=__version__, **values)
    files.write_text(out, text.encode(errors="backslashreplace").decode())


def write_hits(out: Path, query: str | Path, hits: list[Hit], model: str, data: str) -> None:
    shown = [{"score": score, "entry": entry, "url": thumbnail(entry)} for score, entry in hits]
    like = thumbnail(query.read_bytes()) if isinstance(query, Path) else None
    write(out, "search.html", query=str(query), like=like, hits=shown, model=model, data=data)
