"""Compare two models class by class: wins, losses, ties and the ten largest gaps.

    vlp eval zeroshot MODEL DATA --out first.json
    python eval/compare.py first.json second.json

A suite keeps such a file for each of its cells, in `results/`.
"""

import argparse
import json
import sys
from pathlib import Path

from vlp.cli.scripts import run_script, script_parser
from vlp.evaluate import results
from vlp.utils import console, tables


def compare(options: argparse.Namespace) -> None:
    found = results.compare(results.read(options.first), results.read(options.second))
    if options.json:
        print(json.dumps(found))
        return
    rows = [["class", found["first"], found["second"], "gap"]]
    for row in found["largest_gaps"]:
        rows.append(
            [
                row["class"],
                f"{row['first']:.1%}",
                f"{row['second']:.1%}",
                f"{100 * row['gap']:+.1f}",
            ]
        )
    summary = "{first} against {second}: {wins} wins, {losses} losses, {ties} ties".format(**found)
    print(console.printable(f"{summary}\n\n{tables.markdown(rows)}"), end="")


if __name__ == "__main__":
    parser = script_parser(__doc__)
    parser.add_argument("first", type=Path)
    parser.add_argument("second", type=Path)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    sys.exit(run_script(parser, compare))
