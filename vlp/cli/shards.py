"""`vlp shards ...`"""

import argparse
from pathlib import Path
from typing import Any

from vlp.cli.parsing import (
    CommandOutput,
    Options,
    add_source_flags,
    command,
    positive,
    share,
    source_options,
    table,
    with_counts,
)
from vlp.cli.use import add_filter
from vlp.errors import InputError

_SHARDS: dict[str, Any] = {
    "metavar": "SHARDS",
    "help": "a folder, a tar, a glob, a brace pattern or a URL",
}
_FIELD: dict[str, Any] = {"metavar": "NAME", "help": "the JSON field that holds the captions"}


def add_commands(commands: Any) -> None:
    group = commands.add_parser(
        "shards", help="build, inspect, verify, index and filter webdataset shards"
    )
    actions = group.add_subparsers(metavar="ACTION", required=True)

    parser = command(
        actions, "build", _build, "make shards from a table, a caption file, a folder or shards"
    )
    add = parser.add_argument
    add("source", metavar="SOURCE", help="its kind is recognised")
    add("--out", required=True, metavar="DIR", help="the folder for the shards")
    add("--overwrite", action="store_true", help="replace an earlier build in --out")
    add("--workers", type=positive, metavar="N", help="processes (default: one for each core)")
    add(
        "--max-rejected",
        type=share,
        default=0.5,
        metavar="SHARE",
        help="fail above it (default: 0.5)",
    )
    add = add_source_flags(parser).add_argument
    add(
        "--rewrites",
        nargs="+",
        action="extend",
        metavar="FILE",
        help="LaCLIP's files of extra captions",
    )
    add = parser.add_argument_group("masks").add_argument
    add("--masks", metavar="DIR", help="a PNG of class numbers for each image, with its name")
    add("--classnames", metavar="FILE", help="of the masks (default: a classnames.txt near them)")
    add("--ignore", type=int, nargs="+", metavar="N", help="void values, beside 255")
    add = parser.add_argument_group("images").add_argument
    add(
        "--longest-side",
        "--max-side",
        type=positive,
        metavar="PX",
        help="shrink to this longest side",
    )
    add(
        "--shortest-side",
        "--smallest-side",
        type=positive,
        metavar="PX",
        help="shrink to this shorter side",
    )
    add("--min-side", type=positive, metavar="PX", help="reject an image with a shorter side")
    add(
        "--quality",
        type=int,
        choices=range(1, 101),
        default=95,
        metavar="Q",
        help="of new JPEGs (default: 95)",
    )
    add = parser.add_argument_group("samples and shards").add_argument
    add("--drop-duplicates", action="store_true", help="keep one of the images with equal bytes")
    add("--subset", type=positive, metavar="N", help="take a seeded subset of N images")
    add("--val-fraction", type=share, metavar="SHARE", help="write DIR/train and DIR/val")
    add("--group-column", metavar="C", help="keep rows that share this value on one side")
    add(
        "--seed",
        type=int,
        default=0,
        metavar="N",
        help="of the shuffle, subset and split (default: 0)",
    )
    add("--no-shuffle", action="store_true", help="keep the source's order")
    add(
        "--shard-samples",
        "--shard-size",
        type=positive,
        default=10_000,
        metavar="N",
        help="(default: 10000)",
    )
    add("--shard-megabytes", type=positive, default=1000, metavar="MB", help="(default: 1000)")

    parser = command(actions, "inspect", _inspect, "show counts, sizes, captions and duplicates")
    parser.add_argument("shards", **_SHARDS)
    parser.add_argument("--caption-field", **_FIELD)
    parser.add_argument(
        "--all", action="store_true", help="read every shard, not about 200,000 samples"
    )

    parser = command(
        actions, "verify", _verify, "decode everything, and exit 1 if anything is damaged"
    )
    parser.add_argument("shards", **_SHARDS)

    parser = command(actions, "index", _index, "write the index that lets a run start at once")
    parser.add_argument("shards", **_SHARDS)
    parser.add_argument(
        "--scan", action="store_true", help="read the tars, not img2dataset's side files"
    )

    add_filter(actions)

    parser = command(actions, "idf", _idf, "count in how many captions each token occurs")
    parser.add_argument("shards", **_SHARDS)
    parser.add_argument("--out", required=True, metavar="FILE", help="the JSON file to write")
    parser.add_argument("--caption-field", **_FIELD)
    add = parser.add_argument_group("labels, as the recipe's objective has them").add_argument
    add("--tokenizer", default="clip", metavar="NAME", help="clip (default), hf:NAME, wordnet:FILE")
    add("--context-length", default=77, type=_context, metavar="N", help="or null (default: 77)")
    add("--stop-words", metavar="LANGUAGE", help="leave out nltk's stop words and punctuation")
    add("--markers", action="store_true", help="count start, end and padding")

    parser = command(
        actions, "words", _words, "build a vocabulary of WordNet nouns, as CatLIP does"
    )
    add = parser.add_argument
    add("shards", **_SHARDS)
    add("--out", required=True, metavar="FILE", help="the JSON file to write")
    add("--size", type=positive, default=24_320, metavar="N", help="at most (default: 24320)")
    add("--min-count", type=positive, default=1, metavar="N", help="of captions (default: 1)")
    add("--caption-field", **_FIELD)


def _context(text: str) -> int | None:
    if text != "null" and positive(text) < 3:
        raise argparse.ArgumentTypeError("it counts start and end, so it must be 3 or more")
    return None if text == "null" else int(text)


def _build(options: Options) -> CommandOutput:
    from vlp.data.build.build import BuildOptions, build_shards
    from vlp.data.build.encode import ImageOptions
    from vlp.data.sources.with_masks import MaskOptions

    if not options.masks and (options.classnames or options.ignore):
        raise InputError("--classnames and --ignore describe masks. Add --masks DIR.")
    ignore = options.ignore and tuple(options.ignore)
    image = ImageOptions(
        options.longest_side, options.shortest_side, options.min_side, options.quality
    )
    summary = build_shards(
        options.source,
        options.out,
        BuildOptions(
            image=image,
            shard_samples=options.shard_samples,
            shard_megabytes=options.shard_megabytes,
            seed=options.seed,
            shuffle=not options.no_shuffle,
            drop_duplicates=options.drop_duplicates,
            subset=options.subset,
            val_fraction=options.val_fraction or None,
            group_column=options.group_column,
        ),
        source_options(options),
        workers=options.workers,
        max_rejected=options.max_rejected,
        overwrite=options.overwrite,
        masks=MaskOptions(options.masks, options.classnames, ignore) if options.masks else None,
    )
    return CommandOutput(summary, build_text(summary, options.out))


def build_text(summary: dict[str, Any], out: str | Path) -> str:
    text = f"{_counts(summary)} in {out}"
    if "splits" in summary:
        text += " (" + ", ".join(f"{part}: {n:,}" for part, n in summary["splits"].items()) + ")"
    if summary["rejected"]:
        reasons = ", ".join(f"{name}: {n:,}" for name, n in summary["rejected_by_reason"].items())
        listed = Path(out, "rejected.jsonl")
        text += f"\nRejected rows: {summary['rejected']:,} ({reasons}), listed in {listed}"
    return text


def _counts(summary: dict[str, Any]) -> str:
    samples, shards = summary["samples"], summary["shards"]
    return f"{samples:,} sample{'s' * (samples != 1)} in {shards:,} shard{'s' * (shards != 1)}"


def _inspect(options: Options) -> CommandOutput:
    from vlp.data.build.statistics import inspect
    from vlp.utils.console import size_text

    found = inspect(options.shards, options.caption_field, everything=options.all)

    def spread(name: str) -> str:
        return ", ".join(f"{which} {value:,}" for which, value in found[name].items())

    rows = [
        ("samples", f"{_counts(found)}, {size_text(found['bytes'])}"),
        ("in a shard", spread("samples_per_shard")),
        ("captioned", f"{found['captioned']:,}"),
        ("labelled", f"{found['labelled']:,}"),
        ("rejected by the build", f"{found['rejected']:,}"),
        ("read for the rest", f"{found['samples_read']:,}"),
        ("damaged", f"{found['damaged']:,}"),
        ("duplicate images", f"{found['duplicates']:,}"),
        ("shorter side", spread("shorter_side")),
    ]
    if found["captions"]:
        rows += [
            ("captions", f"{found['captions']:,}"),
            ("tokens in a caption", spread("caption_tokens")),
            ("cut by the tokenizer", f"{found['share_cut']:.2%}"),
            ("commonest tokens", " ".join(each["token"] for each in found["commonest_tokens"])),
        ]
    return CommandOutput(found, table(rows, left=2))


def _verify(options: Options) -> CommandOutput:
    from vlp.data.build.verify import verify

    found = verify(options.shards)
    lines = [
        f"{each['shard']}: sample {each['sample']}: {each['problem']}"
        if each["sample"]
        else f"{each['shard']} {each['problem']}"
        for each in found["damage"]
    ]
    verdict = f"problems: {len(lines):,}" if lines else "no damage"
    return CommandOutput(
        found, "\n".join([*lines, f"{_counts(found)}, {verdict}"]), 1 if lines else 0
    )


def _index(options: Options) -> CommandOutput:
    from vlp.data.shards.index import write_index

    found = write_index(options.shards, options.scan)
    return CommandOutput(found, f"{_counts(found)}, indexed in {', '.join(found['index'])}")


def _idf(options: Options) -> CommandOutput:
    from vlp.data.build.label_tables import write_idf
    from vlp.text import tokenizers
    from vlp.text.stop_words import StopWords
    from vlp.text.tokens import TextForm

    removed = StopWords.from_nltk(options.stop_words) if options.stop_words else None
    tokenizer = tokenizers.describe(options.tokenizer)
    form = TextForm("bag", options.context_length, removed, tokenizer, options.markers)
    found = write_idf(options.shards, Path(options.out), options.caption_field, form)
    text = f"{found['tokens']:,} distinct tokens in {found['captions']:,} captions: {found['out']}"
    return with_counts(found, text, cut="Cut captions", damaged="Damaged samples")


def _words(options: Options) -> CommandOutput:
    from vlp.data.build.label_tables import write_words_of

    found = write_words_of(
        options.shards, Path(options.out), options.caption_field, options.size, options.min_count
    )
    return with_counts(
        found,
        f"{found['words']:,} nouns in {found['captions']:,} captions: {found['out']}",
        left_out="Rarer nouns left out",
        without_a_noun="Captions without a noun",
        damaged="Damaged samples",
    )
