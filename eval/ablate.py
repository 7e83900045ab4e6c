"""Train variants of recipes over several seeds. This is `vlp sweep`, with the study as a flag.

    python eval/ablate.py --study superclass --out DIR key=value ...
    python eval/ablate.py --recipes cpu/clip cpu/siglip --seeds 0 1 --out DIR \\
        --vary optimizer.lr=1e-3 --vary optimizer.lr=3e-3 data.train=SHARDS eval.data=DATA
"""

import argparse
import sys

from vlp.cli import studies
from vlp.cli.scripts import print_table, run_script, script_parser
from vlp.studies.study_file import COSTS, Study, build_study, checked_columns
from vlp.studies.study_file import train_words as words_of
from vlp.studies.sweep_runner import logged_figures, measure
from vlp.studies.sweep_runner import train_in_subprocess as vlp_train
from vlp.studies.tables import VERSION
from vlp.studies.tables import write_sweep_tables as write_tables

# Programs import these names from this script.
__all__ = [
    "COSTS", "VERSION", "Study", "ablate", "checked_columns", "logged_figures", "main", "measure",
    "read_study", "vlp_train", "words_of", "write_tables",
]  # fmt: skip


def read_study(options: argparse.Namespace) -> Study:
    """Return the study that the parsed arguments describe."""
    rows = (options.recipes, options.vary or ())
    return build_study(options.study, options.overrides, *rows, options.seeds, options.columns)


def ablate(options: argparse.Namespace) -> None:
    """Run the sweep that the parsed arguments describe, and print its table."""
    print_table(studies.run_sweep(options))


def main(arguments: list[str] | None = None) -> int:
    """Run the script, and return its exit code."""
    parser = script_parser(__doc__)
    parser.add_argument("--study", help=studies.study_help())
    studies.add_sweep_arguments(parser)
    return run_script(parser, ablate, arguments)


if __name__ == "__main__":
    sys.exit(main())
