"""The commands `vlp sweep` and `vlp suite`."""

import os
from argparse import ArgumentParser
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vlp.cli.parsing import CommandOutput, Options, add_device, command, positive
from vlp.studies.paths import built_in

if TYPE_CHECKING:
    from vlp.studies.results import TableResult


def add_commands(commands: Any) -> None:
    """Add `vlp sweep` and `vlp suite` to the parser."""
    about = "train variants of recipes over several seeds, and tabulate their scores"
    parser = command(commands, "sweep", _sweep_with_positional_study, about, "Checking the recipes")
    parser.add_argument("study", nargs="?", metavar="STUDY", help=study_help())
    add_sweep_arguments(parser)

    about = "score several models on several data sets and tasks, and tabulate the scores"
    add_suite_arguments(
        command(commands, "suite", run_suite, about, "Checking the suite"), "overrides"
    )


def study_help() -> str:
    """Return the help of the argument that names a study."""
    return f"a YAML file that lists rows, or a built-in study: {', '.join(built_in('study'))}"


def add_sweep_arguments(parser: ArgumentParser) -> None:
    """Add all the arguments of a sweep but its study."""
    add = parser.add_argument
    add("overrides", nargs="*", default=[], metavar="key=value", help="changes to every run")
    add("--recipes", nargs="+", default=[], metavar="RECIPE", help="add a row for each recipe")
    add(
        "--vary",
        action="append",
        metavar="'key=value ...'",
        help="train each of --recipes with these changes, as a row of its own (repeatable)",
    )
    add(
        "--seeds", nargs="+", type=int, metavar="N", help="the seeds (default: the study's, or 0 1)"
    )
    add(
        "--columns",
        nargs="+",
        metavar="NAME",
        help="the table's columns: metrics, start/METRIC, minutes or gflop_per_sample",
    )
    add(
        "--jobs",
        type=positive,
        default=1,
        metavar="N",
        help="how many runs train at a time and share the cores (default: 1)",
    )
    _add_out(parser, "the runs")


def add_suite_arguments(parser: ArgumentParser, values_name: str) -> None:
    """Add the arguments of a suite. The `name=value` words are stored as `values_name`."""
    add = parser.add_argument
    names = ", ".join(built_in("suite"))
    add(
        "suite",
        metavar="SUITE",
        help=f"a YAML file of models and data, or a built-in suite: {names}",
    )
    add(
        values_name,
        nargs="*",
        default=[],
        metavar="name=value",
        help="the value of each {name} in the suite",
    )
    add("--models", nargs="+", metavar="NAME", help="score only these of the suite's models")
    add("--data", nargs="+", metavar="NAME", help="use only these of the suite's data sets")
    add(
        "--allow-import",
        action="append",
        default=[],
        metavar="MODULE",
        help="a Python module that may be imported for a model's own tower or head (repeatable)",
    )
    add_device(parser)
    _add_out(parser, "each cell's result")


def _add_out(parser: ArgumentParser, content: str) -> None:
    about = f"the folder for {content}, and for table.md, table.csv and table.json"
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help=about)


def _sweep_with_positional_study(options: Options) -> CommandOutput:
    # The study is optional, so argparse cannot tell it from the first override.
    words = [word for word in (options.study, *options.overrides) if word is not None]
    names_study = bool(words) and ("=" not in words[0] or os.path.isfile(words[0]))
    options.study = words.pop(0) if names_study else None
    options.overrides = words
    return run_sweep(options)


def run_sweep(options: Options) -> CommandOutput:
    """Call `sweep` with the parsed arguments."""
    from vlp.studies import sweep

    result = sweep(
        options.study,
        options.overrides,
        out=options.out,
        recipes=options.recipes,
        vary=options.vary or (),
        seeds=options.seeds,
        columns=options.columns,
        jobs=options.jobs,
    )
    return _describe_table(result)


def run_suite(options: Options) -> CommandOutput:
    """Call `suite` with the parsed arguments."""
    from vlp.studies import suite

    result = suite(
        options.suite,
        options.overrides,
        out=options.out,
        models=options.models,
        data=options.data,
        device=options.device,
        allow_import=options.allow_import,
    )
    return _describe_table(result)


def _describe_table(result: "TableResult") -> CommandOutput:
    # A launcher ends all ranks when one fails, which could stop rank 0 before it has printed.
    exit_code = result.exit_code if os.environ.get("RANK", "0") == "0" else 0
    return CommandOutput(result, result.table.rstrip(), exit_code)
