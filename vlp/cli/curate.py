"""The commands `vlp shards audit` and `vlp shards filter`."""

from pathlib import Path
from typing import Any

from vlp.cli.parsing import (
    ANY_SOURCE,
    CommandOutput,
    Options,
    Parser,
    add_model,
    add_source_flags,
    command,
    positive,
    scan_options,
    some_share,
    table,
    with_counts,
)

_SEVERAL: dict[str, Any] = {"nargs": "+", "action": "extend", "default": []}


def _add_common(parser: Parser) -> None:
    parser.add_argument("shards", metavar="SHARDS", help=f"{ANY_SOURCE}; it is never changed")
    add_model(parser, "--model")


def _add_judging(add: Any) -> None:
    add(
        "--folds",
        type=int,
        metavar="N",
        help="score by N heads fitted on the model's tower, or with 0 by the model itself "
        "(default: 5 for a bare tower, and for a frozen head that trained on this data)",
    )
    add(
        "--similar-above",
        type=some_share,
        metavar="COSINE",
        help="the cosine of near copies (default: found from altered copies of the data)",
    )


def add_audit(actions: Any) -> None:
    """Add `audit` to the actions of `vlp shards`."""
    about = "find junk captions, bad images, near copies and captions that do not fit"
    parser = command(actions, "audit", _audit, about, "Reading the source")
    _add_common(parser)
    add = parser.add_argument
    add("--out", required=True, type=Path, metavar="DIR", help="for audit.html and audit.parquet")
    add(
        "--against",
        metavar="DATA",
        help="find what this set shares (default: a split's other half)",
    )
    _add_judging(add)
    add_source_flags(parser)


def add_filter(actions: Any) -> None:
    """Add `filter` to the actions of `vlp shards`."""
    about = "keep the samples that pass some rules, as new shards or as a selection"
    parser = command(actions, "filter", _filter, about, "Reading the source")
    _add_common(parser)
    add = parser.add_argument
    add("--out", type=Path, metavar="DIR", help="the folder for the new shards and scores.csv")
    add(
        "--selection",
        type=Path,
        metavar="FILE",
        help="only list the kept samples: NAME.parquet, NAME.txt of keys, or NAME.npy of uids",
    )
    add("--overwrite", action="store_true", help="replace an earlier build in --out")
    add(
        "--val-fraction",
        type=some_share,
        metavar="SHARE",
        help="split the new shards; with a model, near copies stay on one side",
    )

    add = parser.add_argument_group("rules on keys and fields").add_argument
    listed = "of this file: lines of keys or uids, DataComp's .npy, or Parquet"
    add("--keys", metavar="FILE", help=f"keep only the samples {listed}")
    add("--drop-keys", metavar="FILE", help="drop the samples of such a file")
    add(
        "--rule",
        action="append",
        default=[],
        metavar="RULE",
        help="keep only samples whose field meets it, as in 'similarity>=0.28' (repeatable)",
    )

    add = parser.add_argument_group("rules on captions").add_argument
    add(
        "--drop-junk",
        nargs="*",
        action="extend",
        metavar="KIND",
        help="drop captions of these kinds, or of all: file-name, url, markup, boilerplate",
    )
    add("--min-words", type=positive, metavar="N", help="drop shorter captions")
    add("--max-words", type=positive, metavar="N", help="drop longer captions")
    add("--max-repeats", type=positive, metavar="N", help="drop captions that occur more often")
    add("--scripts", **_SEVERAL, metavar="NAME", help="keep only captions in these, such as Latin")
    add(
        "--drop-text",
        **_SEVERAL,
        metavar="TEXT",
        help="drop samples whose caption has this as whole words, or whose image fits it",
    )
    add(
        "--balance",
        nargs="?",
        const=True,
        type=some_share,
        metavar="SHARE",
        help="thin out samples whose words are all common; the rarest SHARE is safe (default: 0.1)",
    )

    add = parser.add_argument_group("rules on images").add_argument
    add("--min-side", type=positive, metavar="N", help="drop images with a shorter side")
    add("--max-aspect", type=float, metavar="RATIO", help="drop images of a more extreme shape")
    add("--drop-unreadable", action="store_true", help="drop images that do not decode")
    add("--drop-blank", action="store_true", help="drop images of one colour")
    add("--drop-identical", action="store_true", help="keep one sample of each image file")
    add("--drop-shared", **_SEVERAL, metavar="DATA", help="drop the files that these sets have too")

    add = parser.add_argument_group("rules that need a model").add_argument
    add(
        "--keep",
        type=some_share,
        metavar="FRACTION",
        help="the share of the readable samples to keep, by how well their captions fit",
    )
    add("--by-caption", action="store_true", help="rank each caption alone, and keep that share")
    add("--drop-similar", action="store_true", help="keep one image of each group of near copies")
    _add_judging(add)
    add(
        "--drop-above",
        type=some_share,
        default=0.95,
        metavar="SHARE",
        help="an image fits a text that outscores this share of the captions (default: 0.95)",
    )
    add("--drop-near", **_SEVERAL, metavar="DATA", help="drop near copies of these evaluation sets")
    add(
        "--near-above",
        type=lambda text: text if text == "auto" else some_share(text),
        metavar="COSINE",
        help="their cosine, or auto to find them as --drop-similar does (default: 0.95, which "
        "misses most altered copies)",
    )
    add_source_flags(parser)


def _audit(options: Options) -> CommandOutput:
    from vlp.tools import audit

    keywords = {
        name: getattr(options, name) for name in ("model", "against", "folds", "similar_above")
    }
    result = audit(options.shards, options.out, **keywords, **scan_options(options))
    rows = [
        (each["title"], f"{each['count']:,}", each["flag"] or "")
        for each in result.findings
        if each["count"]
    ]
    lines = [table(rows, left=3) if rows else "Nothing was found."]
    if result.similar_above:
        lines.append(f"Near copies have a cosine of {result.similar_above:g} or more.")
    lines.append(f"Samples: {result.samples:,}. The details: {result.page} and {result.table}")
    return with_counts(result, "\n".join(lines), rejected="Rejected")


def _filter(options: Options) -> CommandOutput:
    from vlp.tools import filter_shards

    keywords = {
        k: v for k, v in vars(options).items() if k not in ("run", "parser", "doing", "json")
    }
    keywords["drop_junk"] = options.drop_junk or options.drop_junk is not None
    result = filter_shards(**keywords)
    lines = [f"Kept {result.kept:,} of {result.samples:,} samples. Scores: {result.scores}"]
    lines += [f"Dropped, {reason}: {count:,}" for reason, count in result.dropped.items()]
    lines += [
        f"Further captions dropped, {why}: {n:,}" for why, n in result.dropped_captions.items()
    ]
    lines += [f"{part}: {count:,}" for part, count in (result.splits or {}).items()]
    if result.similar_above:
        lines.append(f"Near copies have a cosine of {result.similar_above:g} or more.")
    if result.selection:
        lines.append(f"To train on them, add data.selection={result.selection}")
    unknown = "Captions that score 0, as the model knows none of their words"
    return with_counts(result, "\n".join(lines), rejected="Rejected", unknown_captions=unknown)
