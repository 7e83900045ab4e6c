"""The arguments and the printing of `vlp shards`."""

import argparse
from pathlib import Path
from typing import Any

from vlp.cli.curate import add_audit, add_filter
from vlp.cli.parsing import (
    CommandOutput,
    Options,
    add_source_flags,
    command,
    positive,
    share,
    table,
    with_counts,
)

_SHARDS: dict[str, Any] = {
    "metavar": "SHARDS",
    "help": "a folder, a tar, a glob, a brace pattern or a URL",
}
_FIELD: dict[str, Any] = {"metavar": "NAME", "help": "the JSON field that holds the captions"}


def add_commands(commands: Any) -> None:
    """Add `vlp shards` and its actions to the parser."""
    group = commands.add_parser(
        "shards", help="build, inspect, verify, index, audit and filter webdataset shards"
    )
    actions = group.add_subparsers(metavar="ACTION", required=True)

    parser = command(
        actions,
        "build",
        _build,
        "make shards from a table, a caption file, a folder or shards",
        "Reading the source",
    )
    add = parser.add_argument
    add("source", metavar="SOURCE", help="a table, a caption file, a folder of images, or shards")
    add("--out", metavar="DIR", help="the folder for the shards")
    add("--preview", action="store_true", help="show the first three pairs, and write nothing")
    add("--overwrite", action="store_true", help="replace an earlier build in --out")
    add("--workers", type=positive, metavar="N", help="processes (default: one for each core)")
    add(
        "--max-rejected",
        type=share,
        default=0.5,
        metavar="SHARE",
        help="fail if a larger share of the rows is rejected (default: 0.5)",
    )
    add = add_source_flags(parser).add_argument
    add("--skip-damaged", action="store_true", help="reject shards' samples that fail a checksum")
    add(
        "--rewrites",
        nargs="+",
        action="extend",
        metavar="FILE",
        help="LaCLIP's files of extra captions",
    )
    add = parser.add_argument_group("masks").add_argument
    add("--masks", metavar="DIR", help="a PNG of class numbers for each image, with its name")
    add(
        "--classnames",
        metavar="FILE",
        help="names the masks' classes (default: a classnames.txt near them)",
    )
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
        help="the quality of newly encoded JPEGs (default: 95)",
    )
    add = parser.add_argument_group("samples and shards").add_argument
    add("--drop-duplicates", action="store_true", help="keep one of the images with equal bytes")
    add("--subset", type=positive, metavar="N", help="take a seeded subset of N images")
    add("--val-fraction", type=share, metavar="SHARE", help="write DIR/train and DIR/val")
    add(
        "--group-column",
        metavar="C",
        help="rows with one value show one thing: they match each other, and no split parts them",
    )
    add(
        "--seed",
        type=int,
        default=0,
        metavar="N",
        help="decides the shuffle, the subset and the split (default: 0)",
    )
    add("--no-shuffle", action="store_true", help="keep the source's order")
    add(
        "--shard-samples",
        "--shard-size",
        type=positive,
        default=10_000,
        metavar="N",
        help="the most samples in a shard (default: 10000)",
    )
    add(
        "--shard-megabytes",
        type=positive,
        default=1000,
        metavar="MB",
        help="end a shard at this size (default: 1000)",
    )

    parser = command(
        actions,
        "inspect",
        _inspect,
        "show counts, sizes, captions and duplicates",
        "Opening the shards",
    )
    parser.add_argument("shards", **_SHARDS)
    parser.add_argument("--caption-field", **_FIELD)
    parser.add_argument(
        "--all", action="store_true", help="read every shard, not about 200,000 samples"
    )

    parser = command(
        actions,
        "verify",
        _verify,
        "decode everything, and exit 1 if anything is damaged",
        "Opening the shards",
    )
    parser.add_argument("shards", **_SHARDS)

    parser = command(
        actions,
        "index",
        _index,
        "write the index that lets a run start at once",
        "Opening the shards",
    )
    parser.add_argument("shards", **_SHARDS)
    parser.add_argument(
        "--scan", action="store_true", help="read the tars, not img2dataset's side files"
    )

    add_audit(actions)
    add_filter(actions)

    parser = command(
        actions, "idf", _idf, "count in how many captions each token occurs", "Opening the shards"
    )
    parser.add_argument("shards", **_SHARDS)
    parser.add_argument("--out", required=True, metavar="FILE", help="the JSON file to write")
    parser.add_argument("--caption-field", **_FIELD)
    add = parser.add_argument_group("labels, as the recipe's objective has them").add_argument
    add("--tokenizer", default="clip", metavar="NAME", help="clip (default), hf:NAME, wordnet:FILE")
    add(
        "--context-length",
        default=77,
        type=_context,
        metavar="N",
        help="tokens that count, with start and end; null counts all (default: 77)",
    )
    add("--stop-words", metavar="LANGUAGE", help="leave out nltk's stop words and punctuation")
    add("--markers", action="store_true", help="count start, end and padding")

    parser = command(
        actions,
        "words",
        _words,
        "build a vocabulary of WordNet nouns, as CatLIP does",
        "Opening the shards",
    )
    add = parser.add_argument
    add("shards", **_SHARDS)
    add("--out", required=True, metavar="FILE", help="the JSON file to write")
    add(
        "--size",
        type=positive,
        default=24_320,
        metavar="N",
        help="the most nouns to keep (default: 24320)",
    )
    add(
        "--min-count",
        type=positive,
        default=1,
        metavar="N",
        help="keep a noun that occurs in this many captions (default: 1)",
    )
    add("--caption-field", **_FIELD)


def _context(text: str) -> int | None:
    if text != "null" and positive(text) < 3:
        raise argparse.ArgumentTypeError("it counts start and end, so it must be 3 or more")
    return None if text == "null" else int(text)


def _build(options: Options) -> CommandOutput:
    from vlp.data import build_shards

    built = build_shards(
        options.source,
        options.out,
        overwrite=options.overwrite,
        workers=options.workers,
        max_rejected=options.max_rejected,
        preview=options.preview,
        images=options.images,
        image_column=options.image_column,
        caption_column=options.caption_column,
        caption_template=options.caption_template,
        label_column=options.label_column,
        encoding=options.encoding,
        sheet=options.sheet,
        split=options.split,
        delimiter=options.delimiter,
        where=options.where,
        caption_ending=options.caption_ending,
        skip_damaged=options.skip_damaged,
        rewrites=options.rewrites or (),
        masks=options.masks,
        classnames=options.classnames,
        ignore=options.ignore,
        longest_side=options.longest_side,
        shortest_side=options.shortest_side,
        min_side=options.min_side,
        quality=options.quality,
        drop_duplicates=options.drop_duplicates,
        subset=options.subset,
        val_fraction=options.val_fraction,
        group_column=options.group_column,
        seed=options.seed,
        shuffle=not options.no_shuffle,
        shard_samples=options.shard_samples,
        shard_megabytes=options.shard_megabytes,
    )
    if built.preview is not None:
        from vlp.data.build.preview import pair_text

        return CommandOutput(built, "\n".join(map(pair_text, built.preview)))
    return CommandOutput(built, build_text(built, options.out))


def build_text(summary: dict[str, Any], out: str | Path) -> str:
    """Describe a build's summary in a few lines."""
    text = f"{_counts(summary)} in {out}"
    if "splits" in summary:
        text += " (" + ", ".join(f"{part}: {n:,}" for part, n in summary["splits"].items()) + ")"
    if summary["rejected"]:
        reasons = ", ".join(f"{name}: {n:,}" for name, n in summary["rejected_by_reason"].items())
        listed = Path(out, "rejected.jsonl")
        text += f"\nRejected rows: {summary['rejected']:,} ({reasons}), listed in {listed}"
    for key, title in (("left_out", "Left out"), ("doubtful_captions", "Doubtful captions")):
        if counts := summary.get(key):
            reasons = ", ".join(f"{name}: {n:,}" for name, n in counts.items())
            text += f"\n{title}: {sum(counts.values()):,} ({reasons})"
    return text


def _counts(summary: dict[str, Any]) -> str:
    samples = summary["samples"]
    shards = summary["shards"]
    return f"{samples:,} sample{'s' * (samples != 1)} in {shards:,} shard{'s' * (shards != 1)}"


def _inspect(options: Options) -> CommandOutput:
    from vlp.data import inspect_shards
    from vlp.utils.console import size_text

    statistics = inspect_shards(
        options.shards, caption_field=options.caption_field, all=options.all
    )

    def spread(name: str) -> str:
        return ", ".join(f"{which} {value:,}" for which, value in statistics[name].items())

    rows = [
        ("samples", f"{_counts(statistics)}, {size_text(statistics['bytes'])}"),
        ("in a shard", spread("samples_per_shard")),
        ("captioned", f"{statistics['captioned']:,}"),
        ("labelled", f"{statistics['labelled']:,}"),
        ("rejected by the build", f"{statistics['rejected']:,}"),
        ("read for the rest", f"{statistics['samples_read']:,}"),
        ("damaged", f"{statistics['damaged']:,}"),
        ("duplicate images", f"{statistics['duplicates']:,}"),
        ("shorter side", spread("shorter_side")),
    ]
    if statistics["captions"]:
        rows += [
            ("captions", f"{statistics['captions']:,}"),
            ("tokens in a caption", spread("caption_tokens")),
            ("cut by the tokenizer", f"{statistics['share_cut']:.2%}"),
            ("commonest words", " ".join(each["word"] for each in statistics["commonest_words"])),
        ]
    return CommandOutput(statistics, table(rows, left=2))


def _verify(options: Options) -> CommandOutput:
    from vlp.data import verify_shards

    verified = verify_shards(options.shards)
    lines = [
        f"{each['shard']}: sample {each['sample']}: {each['problem']}"
        if each["sample"]
        else f"{each['shard']} {each['problem']}"
        for each in verified.damage
    ]
    verdict = "no damage" if verified.ok else f"problems: {len(lines):,}"
    text = "\n".join([*lines, f"{_counts(verified)}, {verdict}"])
    return CommandOutput(verified, text, 0 if verified.ok else 1)


def _index(options: Options) -> CommandOutput:
    from vlp.data import index_shards

    indexed = index_shards(options.shards, scan=options.scan)
    return CommandOutput(indexed, f"{_counts(indexed)}, indexed in {', '.join(indexed.index)}")


def _idf(options: Options) -> CommandOutput:
    from vlp.data import build_idf_table

    counted = build_idf_table(
        options.shards,
        options.out,
        caption_field=options.caption_field,
        tokenizer=options.tokenizer,
        context_length=options.context_length,
        stop_words=options.stop_words,
        markers=options.markers,
    )
    text = f"{counted.tokens:,} distinct tokens in {counted.captions:,} captions: {counted.out}"
    return with_counts(counted, text, cut="Cut captions", damaged="Damaged samples")


def _words(options: Options) -> CommandOutput:
    from vlp.data import build_word_vocabulary

    counted = build_word_vocabulary(
        options.shards,
        options.out,
        size=options.size,
        min_count=options.min_count,
        caption_field=options.caption_field,
    )
    return with_counts(
        counted,
        f"{counted.words:,} nouns in {counted.captions:,} captions: {counted.out}",
        left_out="Rarer nouns left out",
        without_a_noun="Captions without a noun",
        damaged="Damaged samples",
    )
