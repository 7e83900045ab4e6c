"""The commands `vlp embed` and `vlp search`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from vlp.cli.parsing import (
    ANY_SOURCE,
    CommandOutput,
    Options,
    add_model,
    add_source_flags,
    command,
    positive,
    scan_options,
    some_share,
    table,
    with_counts,
)
from vlp.errors import InputError

if TYPE_CHECKING:
    from vlp.tools import SearchResult


def add_commands(commands: Any) -> None:
    """Add `vlp embed` and `vlp search` to the parser's commands."""
    about = "write each image's features with its key and its columns"
    parser = command(commands, "embed", _embed, about, "Loading the model")
    add_model(parser)
    add = parser.add_argument
    add("data", metavar="DATA", help=ANY_SOURCE)
    add("--out", required=True, type=Path, metavar="FILE", help="NAME.parquet or NAME.npy")
    add("--pooled", action="store_true", help="write the features before any projection")
    add_source_flags(parser)

    about = "find the best images for a text or an image"
    parser = command(commands, "search", _search, about, "Loading the model")
    add_model(parser)
    add = parser.add_argument
    add("data", metavar="DATA", help=f"an index that `vlp embed` wrote, {ANY_SOURCE}")
    add("text", nargs="?", metavar="TEXT", help="what to look for")
    add("--image", type=Path, metavar="FILE", help="find images like this one, in place of TEXT")
    add("--queries", type=Path, metavar="FILE", help="search for each line, in place of TEXT")
    add("--top", type=positive, default=10, metavar="N", help="the number of hits (default: 10)")
    add("--out", type=Path, metavar="FILE", help="also write the hits as an HTML page, or NAME.csv")
    word: dict[str, Any] = {"action": "append", "default": [], "metavar": "WORD"}
    add("--require", **word, help="the model's head must see this in every hit (repeatable)")
    add("--exclude", **word, help="the head must not see this in any hit (repeatable)")
    add(
        "--threshold",
        type=some_share,
        default=0.25,
        metavar="P",
        help="the probability from which the head sees a word (default: 0.25)",
    )
    add("--approximate", action="store_true", help="narrow an index of millions down with faiss")
    add_source_flags(parser)


def _embed(options: Options) -> CommandOutput:
    from vlp.tools import embed

    result = embed(
        options.model, options.data, options.out, pooled=options.pooled, **scan_options(options)
    )
    written = " and ".join(str(path) for path in (result.out, result.keys_file) if path)
    text = f"{result.samples:,} x {result.width:,} features: {written}"
    return with_counts(result, text, rejected="Rejected")


def _search(options: Options) -> CommandOutput:
    from vlp.tools import search, search_many

    names = ("top", "out", "require", "exclude", "threshold", "approximate")
    keywords = {name: getattr(options, name) for name in names} | scan_options(options)
    if not options.queries:
        result = search(options.model, options.data, options.text, image=options.image, **keywords)
        return with_counts(result, _listed(result), rejected="Rejected")
    if options.text or options.image:
        raise InputError("--queries takes the place of a text and of --image. Give only one.")
    many = search_many(options.model, options.data, options.queries, **keywords)
    text = "\n\n".join(f"{each.query}\n{_listed(each)}" for each in many.results)
    if options.out:
        text = f"The hits of {len(many.results):,} queries: {options.out}"
    return with_counts(many, text, rejected="Rejected")


def _listed(result: "SearchResult") -> str:
    rows = [
        (
            f"{hit.score:.3f}",
            hit.key,
            " ".join((hit.caption or "").split())[:100],
            f"[{', '.join(hit.words)}]" if hit.words else "",
        )
        for hit in result.hits
    ]
    return (
        table(rows, left=4) if rows else "(no hits; if a word is required, try a lower --threshold)"
    )
