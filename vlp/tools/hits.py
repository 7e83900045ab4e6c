"""What a search returns, and the page or the table that shows it."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from vlp.data.sources.catalog import Entry
from vlp.errors import InputError, option
from vlp.inference import ImageLike
from vlp.tools import page
from vlp.tools.queries import Match, name_of
from vlp.tools.scan import ScanResult
from vlp.utils import files, tables
from vlp.utils.typed_result import TypedResult

_HEADER = ("query", "rank", "key", "score", "caption", "words")


class SearchHit(TypedResult):
    """One image that a search found."""

    key: str
    """The image's name in its source."""
    score: float
    caption: str | None
    """The image's first caption, or its label if it has no caption."""
    columns: dict[str, Any] | None = None
    """The other columns of the image's row, if its table has any."""
    words: dict[str, float] | None = None
    """The words of the query that the model's head sees in the image, with their probabilities."""


class SearchResult(ScanResult):
    """The best images of a search, from the highest score down."""

    query: str
    """The text, or the path of the query image. It is empty for an image in memory."""
    hits: list[SearchHit]


class SearchResults(ScanResult):
    """The results of several queries, in their order."""

    results: list[SearchResult]


def hit_of(match: Match, key: str, caption: str | None, columns: dict[str, Any]) -> SearchHit:
    """Describe a match, and leave out the fields that are empty."""
    more = {name: each for name, each in {"columns": columns, "words": match.words}.items() if each}
    return SearchHit(key=key, score=match.score, caption=caption, **more)


def hit_of_entry(match: Match, entry: Entry) -> SearchHit:
    """Describe the match of one of a source's entries."""
    columns = {name: value for name, value in entry.extras.items() if value is not None}
    return hit_of(match, entry.name, next(iter(entry.captions), entry.label), columns)


def check_out(out: Path) -> None:
    """Refuse to replace any file but an earlier search's."""
    if out.suffix.lower() in (".parquet", ".npy", ".json", ".xlsx"):
        raise InputError(f"{option('out', out)} must be an HTML page, or end in .csv.")
    files.check_replaceable(out, ",".join(_HEADER) if _is_table(out) else page.MARK)


def _is_table(out: Path) -> bool:
    return out.suffix.lower() == ".csv"


def shows_pictures(out: Path | None) -> bool:
    """Whether this output needs the hits' images."""
    return out is not None and not _is_table(out)


def write(
    out: Path,
    found: Sequence[tuple[ImageLike, Sequence[SearchHit]]],
    entries: Mapping[int, Entry],
    model: str,
    data: str,
) -> None:
    """Write each query's hits as CSV or as a page. `entries` has the images, by each hit's id."""
    if _is_table(out):
        return _write_table(out, found)
    sections = [
        {
            "query": name_of(query) or "the query",
            "url": None if isinstance(query, str) else page.thumbnail(_content(query)),
            "hits": [(h, page.thumbnail(e) if (e := entries.get(id(h))) else None) for h in hits],
        }
        for query, hits in found
    ]
    page.write(out, "search.html", sections=sections, model=model, data=data)


def _content(image: Any) -> Any:
    return Path(image).read_bytes() if isinstance(image, os.PathLike) else image


def _write_table(out: Path, found: Sequence[tuple[ImageLike, Sequence[SearchHit]]]) -> None:
    names = list(dict.fromkeys(name for _, hits in found for h in hits for name in h.columns or ()))
    rows: list[Sequence[object]] = [[*_HEADER, *names]]
    for query, hits in found:
        for rank, hit in enumerate(hits, 1):
            own = [rank, hit.key, round(hit.score, 5), hit.caption, " ".join(hit.words or ())]
            rows.append([name_of(query), *own, *map((hit.columns or {}).get, names)])
        if not hits:
            rows.append([name_of(query), *[None] * (len(rows[0]) - 1)])
    with files.atomic(out) as scratch:
        scratch.write_text(tables.csv_text(rows), "utf-8-sig", "backslashreplace", newline="")
