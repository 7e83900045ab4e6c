"""The commands `vlp compare` and `vlp blend`, which set two models side by side."""

from argparse import ArgumentParser
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vlp.cli.evaluate import add_task_flags, task_options
from vlp.cli.parsing import (
    ANY_SOURCE,
    CommandOutput,
    Options,
    add_loading_flags,
    command,
    load_options,
    some_share,
    table,
)

if TYPE_CHECKING:
    from vlp.studies import Comparison


def add_commands(commands: Any) -> None:
    """Add `vlp compare` and `vlp blend` to the parser."""
    about = "compare two models on the same data, or two results class by class"
    parser = command(commands, "compare", _compare, about, "Opening both")
    add = parser.add_argument
    add("first", metavar="FIRST", help="a model, or without DATA a result of `vlp eval --out`")
    add("second", metavar="SECOND", help="the model or the result to compare it with")
    add("data", nargs="?", metavar="DATA", help=ANY_SOURCE)
    add("--task", default="retrieval", help="retrieval (the default), discovery or a classifier's")
    add(
        "--metric",
        metavar="NAME",
        help="for the verdict (default: mean_recall, top1 or miou)",
    )
    add_loading_flags(parser)
    add_task_flags(parser, for_all_tasks=False)

    about = "mix a fine-tuned model with its start, and score the mixes"
    parser = command(commands, "blend", _blend, about, "Loading both models")
    add = parser.add_argument
    add("start", metavar="START", help="the model that the run began from")
    add("tuned", metavar="TUNED", help="the run, whose `eval` section scores and chooses the mixes")
    add(
        "overrides",
        nargs="*",
        default=[],
        metavar="eval.key=value",
        help="changes to that section, given before --mixes",
    )
    add(
        "--mixes",
        nargs="+",
        type=some_share,
        metavar="SHARE",
        help="the tuned model's shares (default: 0.25 0.5 0.75); a single one is kept",
    )
    add("--out", type=Path, metavar="DIR", help="write the chosen mix as a model folder")
    add_loading_flags(parser)


def add_compare_arguments(parser: ArgumentParser) -> None:
    """Add the two results that are compared."""
    about = "a result that `vlp eval --out` or `vlp suite` wrote"
    parser.add_argument("first", type=Path, metavar="FIRST", help=about)
    parser.add_argument("second", type=Path, metavar="SECOND", help="the result to compare it with")


def run_compare(options: Options) -> CommandOutput:
    """Call `compare` on two results."""
    from vlp.studies import compare

    result = compare(options.first, options.second)
    return CommandOutput(result, _by_class(result))


def _compare(options: Options) -> CommandOutput:
    from vlp.studies import compare

    flags: dict[str, Any] = task_options(options) | load_options(options)
    # Two results take no flag, so a default must not pass for one that was given.
    given = {k: v for k, v in flags.items() if v != options.parser.get_default(k)}
    result = compare(options.first, options.second, metric=options.metric, **given)
    if options.data is None:
        return CommandOutput(result, _by_class(result))
    rows = [("", "first", "second", "gap", "95% interval")]
    for name, each in result.differences.items():
        gap, low, high = (f"{100 * points:+.1f}" for points in (each["gap"], *each["interval"]))
        rows.append(
            (name, f"{each['first']:.1%}", f"{each['second']:.1%}", gap, f"{low} to {high}")
        )
    counts = f"{result.samples:,} images" + f", {result.rejected:,} rejected" * bool(
        result.rejected
    )
    title = f"{result.first} against {result.second}: {result.task} on {counts}"
    return CommandOutput(result, "\n".join([title, table(rows), result.verdict]))


def _by_class(result: "Comparison") -> str:
    from vlp.utils import tables

    rows = [["class", result.first, result.second, "gap"]]
    for row in result.largest_gaps:
        scores = (f"{row[model]:.1%}" for model in ("first", "second"))
        rows.append([row["class"], *scores, f"{100 * row['gap']:+.1f}"])
    summary = "{first} against {second}: {wins} wins, {losses} losses, {ties} ties".format(**result)
    return f"{summary}\n\n{tables.markdown(rows)}".rstrip()


def _blend(options: Options) -> CommandOutput:
    from vlp.studies import blend

    result = blend(
        options.start,
        options.tuned,
        options.overrides,
        out=options.out,
        mixes=options.mixes,
        **load_options(options),
    )
    lines = []
    if mixes := result.mixes:
        rows = [["the tuned model's share", *(f"{each['mix']:g}" for each in mixes)]]
        for name in mixes[0]["metrics"]:
            cells = (f"{m['metrics'][name]:.1%}" + "!" * (name in m["fallen"]) for m in mixes)
            rows.append([name, *cells])
        lines.append(table(rows))
    if any(each["fallen"] for each in mixes):
        lines.append("A score with ! has fallen further than eval.keep_within allows.")
    where = f": {result.out}" if result.out else ". --out DIR writes it."
    return CommandOutput(result, "\n".join([*lines, f"The mix {result.mix:g} is chosen{where}"]))
