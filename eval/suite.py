"""Score several models on several data sets and tasks. This is `vlp suite`.

python eval/suite.py small --out DIR data=FOLDER tower=RUN
"""

import argparse
import sys

from vlp.cli import studies
from vlp.cli.scripts import print_table, run_script, script_parser
from vlp.evaluate.settings import METRICS
from vlp.studies.suite_file import ModelEntry, Suite, build_suite, columns_of, for_model
from vlp.studies.suite_file import fill_variables as filled
from vlp.studies.suite_runner import SuiteScorer as Scorer
from vlp.studies.tables import VERSION
from vlp.studies.tables import write_suite_tables as write_tables

# Programs import these names from this script.
__all__ = [
    "METRICS", "VERSION", "ModelEntry", "Scorer", "Suite", "columns_of", "filled", "for_model",
    "main", "read_suite", "run_suite", "write_tables",
]  # fmt: skip


def read_suite(options: argparse.Namespace) -> Suite:
    """Return the suite that the parsed arguments describe."""
    return build_suite(options.suite, options.values, options.models, options.data)


def run_suite(options: argparse.Namespace) -> None:
    """Run the suite that the parsed arguments describe, and print its table."""
    as_for_command = {"overrides": options.values, "allow_import": ()} | vars(options)
    print_table(studies.run_suite(argparse.Namespace(**as_for_command)))


def main(arguments: list[str] | None = None) -> int:
    """Run the script, and return its exit code."""
    parser = script_parser(__doc__)
    studies.add_suite_arguments(parser, "values")
    return run_script(parser, run_suite, arguments)


if __name__ == "__main__":
    sys.exit(main())
