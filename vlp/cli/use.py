"""The commands that use a trained model: export, tag and report."""

from pathlib import Path
from typing import Any

from vlp.cli import search
from vlp.cli.parsing import (
    ANY_SOURCE,
    CommandOutput,
    Options,
    add_model,
    add_source_flags,
    command,
    load_options,
    positive,
    scan_options,
    some_share,
    with_counts,
)


def add_commands(commands: Any) -> None:
    """Add `vlp export`, `embed`, `search`, `tag` and `report` to the parser's commands."""
    parser = command(
        commands,
        "export",
        _export,
        "write a model for ONNX Runtime, open_clip, timm or transformers",
        "Loading the model",
    )
    add_model(parser, device=False)
    add = parser.add_argument
    add(
        "--format",
        required=True,
        choices=("onnx", "open_clip", "timm", "transformers"),
        metavar="F",
        help="%(choices)s",
    )
    add("--out", required=True, type=Path, metavar="DIR", help="a new folder, or an earlier export")
    add(
        "--image-only",
        action="store_true",
        help="export only the image tower, with its pooled features",
    )
    add("--int8", action="store_true", help="for onnx, quantise the towers' matrices to int8")
    add(
        "--crop-fraction",
        type=some_share,
        metavar="SHARE",
        help="the share of the shorter side that the centre crop keeps (default: the model's own)",
    )

    search.add_commands(commands)

    parser = command(
        commands,
        "tag",
        _tag,
        "list the words that a SuperClass head sees in images",
        "Loading the model",
    )
    add_model(parser)
    add = parser.add_argument
    add("files", nargs="+", metavar="DATA", help=f"image files, {ANY_SOURCE}")
    add(
        "--top",
        type=positive,
        metavar="N",
        help="the most words for an image (default: 10, or with a threshold all)",
    )
    add("--words", metavar="FILE", help="score only the words of this file, one on each line")
    add("--threshold", type=some_share, metavar="P", help="list the words of this probability up")
    add(
        "--precision",
        type=some_share,
        metavar="SHARE",
        help="take the threshold at which this share of the held-out images' tags was right",
    )
    add("--function-words", action="store_true", help="also list words such as 'the' and 'with'")
    add("--out", type=Path, metavar="FILE", help="write the tags to NAME.csv or NAME.parquet")
    add_source_flags(parser)

    parser = command(
        commands,
        "report",
        _report,
        "write runs' scores, curves and pictures as one page",
        "Reading the runs",
    )
    add = parser.add_argument
    add(
        "runs",
        nargs="+",
        type=Path,
        metavar="RUN",
        help="a run's folder; the run may still be training",
    )
    add("--out", required=True, type=Path, metavar="FILE", help="the HTML file to write")
    add(
        "--word",
        nargs="+",
        action="extend",
        metavar="WORD",
        help="the words of the heat maps (default: words of the captions)",
    )
    add("--data", metavar="SHARDS", help="the runs' training shards, if they have moved")
    add("--no-pictures", action="store_true", help="leave out the pictures, and load no model")
    add(
        "--allow-import",
        action="append",
        default=[],
        metavar="MODULE",
        help="a Python module that may be imported for a run's own code (repeatable)",
    )


def _export(options: Options) -> CommandOutput:
    from vlp.export import export

    result = export(
        options.model,
        options.format,
        options.out,
        options.image_only,
        options.crop_fraction,
        int8=options.int8,
        **load_options(options),
    )
    cosine = min(result.least_cosine.values())
    loads = "runs by" if result.library == "onnx" else f"loads in {result.library} as"
    text = f"{result.out} {loads} {result.loads_as}, and matches the model"
    return CommandOutput(result, f"{text} (cosine {cosine:.5f}). Its README.md has the code.")


def _tag(options: Options) -> CommandOutput:
    from vlp.tools import tag
    from vlp.utils.console import note

    keywords = scan_options(options)
    result = tag(
        options.model,
        options.files[0] if len(options.files) == 1 else options.files,
        top=options.top,
        words=options.words,
        threshold=options.threshold,
        precision=options.precision,
        function_words=options.function_words,
        out=options.out,
        folder=keywords.pop("images"),
        **keywords,
    )
    lines = [f"The tags of {result.samples:,} images: {result.out}"] if result.out else []
    shown = "probability" if result.calibrated or result.threshold is not None else "score"
    if shown == "score" and result.images:
        note("The model has no calibration, so these are scores and not probabilities.")
    for tagged in result.images:
        words = ", ".join(f"{each.word} {each[shown]:.3f}" for each in tagged.tags)
        lines.append(f"{tagged.image}: {words or '(none)'}")
    return with_counts(result, "\n".join(lines), rejected="Rejected")


def _report(options: Options) -> CommandOutput:
    from vlp.report import write_report
    from vlp.utils.console import size_text

    result = write_report(
        options.runs,
        options.out,
        words=options.word or (),
        data=options.data,
        with_pictures=not options.no_pictures,
        allow_import=options.allow_import,
    )
    return CommandOutput(result, f"{result.out} ({size_text(result.bytes)})")
