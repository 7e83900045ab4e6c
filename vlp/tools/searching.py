"""`search`: find the images that best fit a text, or that are most like an image."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, Unpack

import torch.nn.functional as F
from torch import Tensor

from vlp.data.images.picture import is_image_name
from vlp.data.sources.catalog import Entry
from vlp.errors import InputError, abbreviated, option
from vlp.inference import ImageLike, Model, ModelLike, as_model
from vlp.tools import page
from vlp.tools.scan import Scan, ScanOptions, ScanResult, predicting, split_options, with_scan
from vlp.utils import console, host
from vlp.utils.arguments import check_count
from vlp.utils.typed_result import TypedResult

Scorer = Callable[[Tensor], Tensor]
"""A function from images' pooled features to their scores."""


class SearchHit(TypedResult):
    """One image that a search found."""

    key: str
    """The image's name in its source."""
    score: float
    caption: str | None
    """The image's first caption, or its label if it has no caption."""


class SearchResult(ScanResult):
    """The best images of a search, from the highest score down."""

    query: str
    """The text, or the path of the query image. It is empty for an image in memory."""
    hits: list[SearchHit]


class Hit(NamedTuple):
    """An entry of the source with its score."""

    score: float
    entry: Entry


@host.library_call()
def search(
    model: ModelLike,
    data: str | os.PathLike[str],
    text: str | None = None,
    *,
    image: ImageLike | None = None,
    top: int = 10,
    out: str | os.PathLike[str] | None = None,
    **options: Unpack[ScanOptions],
) -> SearchResult:
    """Find the images of a source that best fit a text, or that are most like an image.

    Args:
        model: A loaded model, or anything that `vlp.load` takes.
        data: Shards, or any source that `build_shards` reads.
        text: What to look for. The name of an image file is taken as `image`.
        image: A path, bytes or a PIL image to look for in place of a text.
        top: How many hits to return.
        out: An HTML file that shows the hits.
        options: The keywords of `vlp.load`, and those that say how to read `data`.
    """
    loading, reading = split_options(options)
    query = _query(text, image)
    check_count("top", top)
    out_file = Path(out).expanduser() if out else None
    if out_file:
        page.check_out(out_file)
    loaded = as_model(model, **loading)
    with predicting(loaded):
        scorer = by_text(loaded, query) if isinstance(query, str) else by_image(loaded, query)

    def work(scan: Scan) -> SearchResult:
        best = best_hits(scan, scorer, top)
        if out_file:
            write_hits(out_file, query, best, loaded.name, scan.blocks.source)
        hits = [
            SearchHit(key=entry.name, score=score, caption=next(iter(entry.captions), entry.label))
            for score, entry in best
        ]
        return SearchResult(query=_name_of(query), hits=hits, **scan.counts())

    return with_scan(loaded, data, reading, work)


def _query(text: str | None, image: ImageLike | None) -> ImageLike:
    """Return what to look for. In the result, a string is always a text and never a path."""
    if (text is None) == (image is None):
        raise InputError(f"Give a text or {option('image', 'FILE')}, and not both.")
    if image is not None:
        return Path(image).expanduser() if isinstance(image, str | os.PathLike) else image
    if not isinstance(text, str):
        raise InputError(
            f"The text to search for is a {type(text).__name__}. Give one string, or "
            f"{option('image', 'FILE')}."
        )
    names_a_file = is_image_name(text) and (os.path.isfile(text) or len(text.split()) == 1)
    return Path(text) if names_a_file else text


def _name_of(query: ImageLike) -> str:
    return os.fspath(query) if isinstance(query, str | os.PathLike) else ""


def by_text(model: Model, text: str) -> Scorer:
    """Return a scorer of how well images fit a text."""
    if not text.strip():
        raise InputError(
            f"The text to search for is empty. Give some words, or {option('image', 'FILE')}."
        )
    if not (query := model.text_vectors([text])[0]).any():
        raise InputError(
            f"The head of {model.name} met no word of '{text}' in training. Try others."
        )
    if not model.network.joint:
        words = text.split()
        is_known = model.text_vectors(words).any(1)
        if unknown := [word for word, known in zip(words, is_known, strict=True) if not known]:
            console.warn(
                f"The head has learned nothing of, and leaves out: {abbreviated(unknown)}."
            )
    return lambda features: model.image_vectors(features) @ query


def by_image(model: Model, image: ImageLike) -> Scorer:
    """Return a scorer of images' cosines to this image."""
    query = F.normalize(model.encode_images(image))[0]
    to_unit_vectors = model.embeddings if model.network.joint else F.normalize
    return lambda features: to_unit_vectors(features) @ query


def best_hits(scan: Scan, scorer: Scorer, count: int) -> list[Hit]:
    """Return the `count` entries of a scan that score highest, best first."""
    best: list[Hit] = []
    for entries, features in scan:
        scores, places = scorer(features).topk(min(count, len(entries)))
        best += [Hit(s, entries[i]) for s, i in zip(scores.tolist(), places.tolist(), strict=True)]
        best = sorted(best, key=lambda hit: -hit.score)[:count]
    return best


def write_hits(out: Path, query: ImageLike, hits: list[Hit], model: str, data: str) -> None:
    """Write the hits as an HTML page. A `query` that is a string is a text."""
    query_url = None
    if not isinstance(query, str):
        query_url = page.thumbnail(
            Path(query).read_bytes() if isinstance(query, os.PathLike) else query
        )
    page.write(
        out,
        "search.html",
        query=_name_of(query) or "the query",
        query_url=query_url,
        hits=[
            {"score": score, "entry": entry, "url": page.thumbnail(entry)} for score, entry in hits
        ],
        model=model,
        data=data,
    )
