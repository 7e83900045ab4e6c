"""`search`: find the images that best fit a text, or that are most like an image."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Unpack

from vlp.data.sources import SourceOptions
from vlp.data.sources.catalog import Entry
from vlp.data.sources.eval_dataset import Blocks
from vlp.errors import InputError, VlpError, first_line, option
from vlp.inference import ImageLike, Model, ModelLike, as_model
from vlp.tools import embedding_files, hits
from vlp.tools.hits import SearchHit, SearchResult, SearchResults, hit_of_entry
from vlp.tools.index import Index
from vlp.tools.queries import Match, Query, WordRules, asked_for, name_of, scanned
from vlp.tools.scan import Scan, ScanOptions, predicting, split_options, with_scan
from vlp.utils import console, host, text_io
from vlp.utils.arguments import as_strings, check_count

_Path = str | os.PathLike[str]


class SearchOptions(ScanOptions, total=False):
    """The keyword arguments of a search, beside those that load the model and read the data."""

    require: str | Iterable[str]
    exclude: str | Iterable[str]
    threshold: float
    approximate: bool


@host.library_call()
def search(
    model: ModelLike,
    data: _Path,
    text: str | None = None,
    *,
    image: ImageLike | None = None,
    top: int = 10,
    out: _Path | None = None,
    **options: Unpack[SearchOptions],
) -> SearchResult:
    """Find the images of a source that best fit a text, or that are most like an image.

    Args:
        model: A loaded model, or anything that `vlp.load` takes.
        data: A file that `embed` wrote, shards, or any source that `build_shards` reads.
        text: What to look for. The name of an image file is taken as `image`.
        image: A path, bytes or a PIL image to look for in place of a text.
        top: How many hits to return.
        out: An HTML or CSV file that shows the hits.
        options: `require` and `exclude` name words that the model's head must see in a hit, or must
            not, from a probability of `threshold`. `approximate` is as in `open_index`. The others
            are the keywords of `vlp.load`, and those that say how to read `data`.
    """
    return _search(model, data, [asked_for(text, image)], top, out, dict(options)).results[0]


@host.library_call()
def search_many(
    model: ModelLike,
    data: _Path,
    queries: _Path | Iterable[str],
    *,
    top: int = 10,
    out: _Path | None = None,
    **options: Unpack[SearchOptions],
) -> SearchResults:
    """Do what `search` does for several texts, or for each line of a file, in one pass.

    A text of which a head knows no word gets no hits, with a warning.
    """
    if isinstance(queries, str | os.PathLike):
        if not (path := Path(queries).expanduser()).is_file():
            raise InputError(f"{option('queries', path)} is no file. Give one query on each line.")
        queries = text_io.read_text(path).splitlines()
    if not (texts := [text.strip() for text in as_strings("queries", queries) if text.strip()]):
        raise InputError(f"{option('queries')} holds no query. Give one on each line.")
    return _search(model, data, [asked_for(text, None) for text in texts], top, out, dict(options))


def _search(
    model: ModelLike,
    data: _Path,
    asked: list[ImageLike],
    top: int,
    out: _Path | None,
    options: dict[str, Any],
) -> SearchResults:
    by_words = {
        key: options.pop(key) for key in ("require", "exclude", "threshold") if key in options
    }
    approximate = options.pop("approximate", False)
    loading, reading = split_options(options)
    check_count("top", top)
    if out_file := Path(out).expanduser() if out else None:
        hits.check_out(out_file)
    if is_index := embedding_files.is_one(path := Path(data).expanduser()):
        _check_index(path, reading)
    elif approximate:
        raise InputError(f"{option('approximate')} is for a file that `vlp embed` wrote.")
    loaded = as_model(model, **loading)

    def finish(found: Sequence[list[SearchHit]], counts: Any, entries: Any) -> SearchResults:
        every = iter(found)
        pairs = [(a, next(every) if q else []) for a, q in zip(asked, queries, strict=True)]
        if out_file:
            hits.write(out_file, pairs, entries, loaded.name, os.fspath(data))
        results = [SearchResult(query=name_of(a), hits=each, **counts) for a, each in pairs]
        return SearchResults(results=results, **counts)

    with predicting(loaded):
        rules = WordRules(loaded, **by_words)
        queries = [_encoded(loaded, each, is_alone=len(asked) == 1) for each in asked]
        usable = [query for query in queries if query]
        if not is_index:
            return with_scan(
                loaded, data, reading, lambda s: finish(*_in_scan(s, usable, top, rules))
            )
        index = Index(loaded, path, approximate)
        found = [index.hits(query, top, rules) for query in usable]
        if not hits.shows_pictures(out_file):
            return finish(found, index.counts(), {})
        with _pictures(index, found) as entries:
            return finish(found, index.counts(), entries)


def _check_index(path: Path, reading: SourceOptions) -> None:
    embedding_files.about_of(path)
    if given := [name for name, value in vars(reading).items() if value]:
        raise InputError(
            f"{path} is an index, so {option(given[0])} would have no effect. Give it to "
            "`vlp embed`."
        )


def _encoded(model: Model, asked: ImageLike, is_alone: bool) -> Query | None:
    if isinstance(asked, str):
        _ = model.matcher  # A model that scores no text is refused, and not each of its queries.
    try:
        return Query.of(model, asked)
    except InputError as error:
        if is_alone:
            raise
        console.warn(f"A query gets no hits. {error}")
        return None


def _in_scan(
    scan: Scan, queries: list[Query], top: int, rules: WordRules
) -> tuple[list[list[SearchHit]], dict[str, Any], dict[int, Entry]]:
    """Return each query's hits, the scan's counts, and each hit's entry by the hit's id."""
    best: list[list[tuple[Match, Entry]]] = [[] for _ in queries]
    for entries, _, vectors in scanned(scan):
        for kept, query in zip(best, queries, strict=True):
            kept += [(match, entries[match.row]) for match in query.best(vectors, top, rules)]
            kept[:] = sorted(kept, key=lambda pair: -pair[0].score)[:top]
    found = [[(hit_of_entry(match, entry), entry) for match, entry in kept] for kept in best]
    by_hit = {id(hit): entry for pairs in found for hit, entry in pairs}
    return [[hit for hit, _ in pairs] for pairs in found], scan.counts(), by_hit


@contextmanager
def _pictures(index: Index, found: list[list[SearchHit]]) -> Iterator[dict[int, Entry]]:
    """Yield each hit's entry by the hit's id, if the data that was embedded is still there."""
    try:
        if not (source := index.about.get("source")):
            raise InputError("the index does not record its source")
        blocks = Blocks(source["data"], SourceOptions(**source["reading"]))
    except (VlpError, OSError) as error:
        console.warn(f"The page has no pictures: {first_line(error)}.")
        yield {}
        return
    with blocks:
        keys = {hit.key for each in found for hit in each}
        entries = {each.name: each for each in blocks.catalog.entries() if each.name in keys}
        yield {id(hit): entries[hit.key] for each in found for hit in each if hit.key in entries}
