"""Search by any function of images' features, for programs that bring a ranking of their own."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from vlp.data.sources.catalog import Entry
from vlp.inference import ImageLike, Model
from vlp.tools.hits import hit_of_entry, write
from vlp.tools.queries import ImageVectors, Match, Query
from vlp.tools.scan import Scan

Scorer = Callable[[Tensor], Tensor]
"""A function from images' pooled features to their scores."""


class Hit(NamedTuple):
    """An entry of the source with its score."""

    score: float
    entry: Entry


def by_text(model: Model, text: str) -> Scorer:
    """Return a scorer of how well images fit a text."""
    query = Query.of(model, text)
    return lambda features: query.scores(ImageVectors.of(model, features))


def by_image(model: Model, image: ImageLike) -> Scorer:
    """Return a scorer of images' cosines to this image."""
    query = Query.of(model, Path(image) if isinstance(image, str) else image)
    return lambda features: query.scores(ImageVectors.of(model, features))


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
    found = [hit_of_entry(Match(0, score, {}), entry) for score, entry in hits]
    entries = {id(hit): entry for hit, (_, entry) in zip(found, hits, strict=True)}
    write(out, [(query, found)], entries, model, data)
