"""Compare two evaluation results class by class. This is `vlp compare`.

python eval/compare.py first.json second.json
"""

import argparse
import json
import sys

from vlp.cli.compare import add_compare_arguments, run_compare
from vlp.cli.scripts import run_script, script_parser
from vlp.utils import console


def compare(options: argparse.Namespace) -> None:
    """Compare the two results that the parsed arguments name, and print the comparison."""
    output = run_compare(options)
    print(json.dumps(output.data) if options.json else console.printable(output.text))


if __name__ == "__main__":
    parser = script_parser(__doc__)
    add_compare_arguments(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    sys.exit(run_script(parser, compare))
