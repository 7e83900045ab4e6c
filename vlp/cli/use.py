"""`vlp export`, `embed`, `search`, `tag`, `report` and `shards filter`."""

import argparse
from contextlib import suppress
from pathlib import Path
from typing import Any

from vlp.cli.parsing import (
    CommandOutput,
    Options,
    add_model,
    add_source_flags,
    command,
    load_model,
    load_options,
    positive,
    source_options,
    table,
    with_counts,
)
from vlp.errors import InputError

_DATA: dict[str, Any] = {
    "metavar": "DATA",
    "help": "shards, or anything that `vlp shards build` reads",
}


def _some_share(text: str) -> float:
    with suppress(ValueError):
        if 0 < float(text) <= 1:
            return float(text)
    raise argparse.ArgumentTypeError(f"'{text}' is not a share above 0 and up to 1, such as 0.8")


def add_commands(commands: Any) -> None:
    parser = command(
        commands, "export", _export, "write a model for open_clip, timm or transformers"
    )
    add_model(parser, device=False)
    add = parser.add_argument
    add(
        "--format",
        required=True,
        choices=("open_clip", "timm", "transformers"),
        metavar="F",
        help="%(choices)s",
    )
    add("--out", required=True, type=Path, metavar="DIR", help="a new folder, or an earlier export")
    add("--image-only", action="store_true", help="the tower alone, with its pooled features")
    add("--crop-fraction", type=_some_share, metavar="SHARE", help="in place of the model's own")

    parser = command(commands, "embed", _embed, "write each image's features with its key")
    add_model(parser)
    parser.add_argument("data", **_DATA)
    parser.add_argument(
        "--out", required=True, type=Path, metavar="FILE", help="NAME.parquet or NAME.npy"
    )
    parser.add_argument("--pooled", action="store_true", help="the features before any projection")
    add_source_flags(parser)

    parser = command(commands, "search", _search, "find the best images for a text or an image")
    add_model(parser)
    add = parser.add_argument
    add("data", **_DATA)
    add("text", nargs="?", metavar="TEXT", help="what to look for")
    add("--image", type=Path, metavar="FILE", help="in place of TEXT: find images like this one")
    add("--top", type=positive, default=10, metavar="N", help="(default: 10)")
    add("--out", type=Path, metavar="FILE", help="also write the hits as an HTML page")
    add_source_flags(parser)

    parser = command(commands, "tag", _tag, "list the words that a SuperClass head sees in images")
    add_model(parser)
    add = parser.add_argument
    add("files", nargs="+", metavar="IMAGE", help="one or more files")
    add("--top", type=positive, default=10, metavar="N", help="at most (default: 10)")
    add("--words", metavar="FILE", help="score these, one on each line")

    parser = command(
        commands, "report", _report, "write runs' curves, scores and pictures as one page"
    )
    add = parser.add_argument
    add("runs", nargs="+", type=Path, metavar="RUN", help="finished, or still going")
    add("--out", required=True, type=Path, metavar="FILE", help="the HTML file to write")
    add(
        "--word",
        nargs="+",
        action="extend",
        metavar="WORD",
        help="for the heat maps (default: the captions')",
    )
    add("--data", metavar="SHARDS", help="for the pictures, where the runs' shards have moved")
    add("--no-pictures", action="store_true", help="curves and scores alone; it loads no model")


def add_filter(actions: Any) -> None:
    parser = command(
        actions, "filter", _filter, "keep the samples whose captions best fit their images"
    )
    add = parser.add_argument
    add("shards", metavar="SHARDS", help="they are never changed")
    add_model(parser, "--model", required=True)
    add(
        "--keep",
        required=True,
        type=_some_share,
        metavar="FRACTION",
        help="of the readable samples",
    )
    add("--out", required=True, type=Path, metavar="DIR", help="for the new shards and scores.csv")
    add("--overwrite", action="store_true", help="replace an earlier build in --out")
    more: dict[str, Any] = {"nargs": "+", "action": "extend", "default": []}
    add("--drop-text", **more, metavar="TEXT", help="drop samples that match any of these")
    add(
        "--drop-above",
        type=_some_share,
        default=0.95,
        metavar="SHARE",
        help="that match (default: 0.95)",
    )
    add("--drop-near", **more, metavar="DATA", help="drop near-duplicates of these evaluation sets")
    add("--near-above", type=_some_share, default=0.95, metavar="COSINE", help="(default: 0.95)")
    add_source_flags(parser)


def _export(options: Options) -> CommandOutput:
    from vlp.export import export

    found = export(
        options.model,
        options.format,
        options.out,
        options.image_only,
        options.crop_fraction,
        **load_options(options),
    )
    cosine = min(found["least_cosine"].values())
    text = f"{found['out']} loads in {options.format} as {found['loads_as']}, and matches the model"
    return CommandOutput(found, f"{text} (cosine {cosine:.5f}). Its README.md has the code.")


def _embed(options: Options) -> CommandOutput:
    from vlp.data.sources.eval_dataset import Blocks
    from vlp.evaluate.runner import extracting
    from vlp.tools import embedding
    from vlp.tools.scan import Scan

    embedding.check_out(options.out)
    with extracting(load_model(options)) as extractor:
        if extractor is None:
            return CommandOutput({}, "")
        scan = Scan(extractor, Blocks(options.data, source_options(options)))
        found = embedding.embed(scan, options.out, options.pooled)
    written = " and ".join(found[key] for key in ("out", "keys") if key in found)
    return with_counts(
        found, f"{found['samples']:,} x {found['width']:,} features: {written}", rejected="Rejected"
    )


def _search(options: Options) -> CommandOutput:
    from vlp.data.images.picture import is_image_name
    from vlp.data.sources.eval_dataset import Blocks
    from vlp.evaluate.runner import extracting
    from vlp.report import page
    from vlp.tools import searching
    from vlp.tools.scan import Scan

    text, image = options.text, options.image
    if (text is None) == (image is None):
        raise InputError("Give a TEXT or --image FILE, and not both.")
    if text and is_image_name(text) and (Path(text).is_file() or len(text.split()) == 1):
        image = Path(text)
    if options.out:
        page.check_out(options.out)
    model = load_model(options)
    scorer = searching.by_image(model, image) if image else searching.by_text(model, text)
    with extracting(model) as extractor:
        if extractor is None:
            return CommandOutput({}, "")
        scan = Scan(extractor, Blocks(options.data, source_options(options)))
        hits = searching.search(scan, scorer, options.top)
    if options.out:
        page.write_hits(options.out, image or text, hits, model.name, options.data)
    listed: list[dict[str, Any]] = [
        {"key": e.name, "score": score, "caption": next(iter(e.captions), e.label)}
        for score, e in hits
    ]
    rows = [
        (f"{hit['score']:.3f}", hit["key"], " ".join((hit["caption"] or "").split())[:100])
        for hit in listed
    ]
    found = {"query": str(image or text), "hits": listed, **scan.counts()}
    return with_counts(found, table(rows, left=3), rejected="Rejected")


def _tag(options: Options) -> CommandOutput:
    from vlp.data.labels.class_names import read_text_list
    from vlp.tools.tagging import Tagger
    from vlp.utils import console

    words = read_text_list(options.words, "--words") if options.words else None
    tagger = Tagger(model := load_model(options), words)
    if tagger.source == "tokens":
        console.note(
            "The training captions are not at hand, so only words of one token are scored."
        )
    tags = [
        each for batch in model.decoded(options.files) for each in tagger.tags(batch, options.top)
    ]
    pairs = list(zip(options.files, tags, strict=True))
    images = [
        {"image": name, "tags": [{"word": w, "score": s} for w, s in own]} for name, own in pairs
    ]
    lines = [
        f"{name}: {', '.join(f'{word} {score:.3f}' for word, score in own) or '(none)'}"
        for name, own in pairs
    ]
    return CommandOutput({"images": images, "words_from": tagger.source}, "\n".join(lines))


def _filter(options: Options) -> CommandOutput:
    from vlp.data.sources.eval_dataset import Blocks
    from vlp.evaluate.runner import extracting
    from vlp.tools import filtering

    if not all(text.strip() for text in options.drop_text):
        raise InputError("--drop-text is empty. Give some words.")
    chosen = filtering.FilterOptions(
        options.keep,
        tuple(options.drop_text),
        options.drop_above,
        tuple(options.drop_near),
        options.near_above,
        options.overwrite,
    )
    model = load_model(options)
    model.text_vectors([])  # one that cannot score texts says so now
    with extracting(model) as extractor:
        if extractor is None:
            return CommandOutput({}, "")
        blocks = Blocks(options.shards, source_options(options))
        filtering.check_out(options.out, blocks, chosen)
        found = filtering.filter_shards(extractor, blocks, options.out, chosen)
    lines = [f"Kept {found['kept']:,} of {found['samples']:,} samples. Scores: {found['scores']}"]
    lines += [f"Dropped, {reason}: {count:,}" for reason, count in found["dropped"].items()]
    unknown = "Captions that score 0, as the model knows none of their words"
    return with_counts(found, "\n".join(lines), rejected="Rejected", unknown_captions=unknown)


def _report(options: Options) -> CommandOutput:
    from vlp.report.report import write_report
    from vlp.utils.console import size_text

    found = write_report(
        options.runs, options.out, options.word or [], options.data, not options.no_pictures
    )
    return CommandOutput(found, f"{found['out']} ({size_text(found['bytes'])})")
