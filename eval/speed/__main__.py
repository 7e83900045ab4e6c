"""Time vlp beside a peer in the same run: python eval/speed [ROW ...] [--data DIR] [--json]"""

import argparse
import json
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any

import build_rows
import contrastive_rows
import evaluation_rows
import head_rows
import report_rows
import stream_rows
from measure import Settings, Skipped, machine

from vlp.cli.parsing import table

ROWS: dict[str, Any] = head_rows.ROWS | contrastive_rows.ROWS | build_rows.ROWS | stream_rows.ROWS
ROWS |= evaluation_rows.ROWS | report_rows.ROWS


def main() -> None:
    parser = argparse.ArgumentParser(prog="python eval/speed", description=__doc__)
    parser.add_argument(
        "rows", nargs="*", metavar="ROW", help=f"of {', '.join(ROWS)} (default: all)"
    )
    parser.add_argument("--data", type=Path, help="the folder that holds coco/ and cifar10/")
    parser.add_argument("--quick", action="store_true", help="fewer turns and smaller sources")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    options = parser.parse_args()
    if unknown := set(options.rows) - ROWS.keys():
        parser.error(f"no row is called {min(unknown)}")

    hardware, rows, skipped = machine(), [], {}
    for name in options.rows or ROWS:
        print(f"measuring {name}", file=sys.stderr)
        try:
            rows += ROWS[name](Settings(options.data, options.quick))
        except Skipped as reason:
            skipped[name] = str(reason)
    if options.json:
        listed = [asdict(row) | {"ratio": row.ratio} for row in rows]
        print(json.dumps({"machine": hardware, "rows": listed, "skipped": skipped}))
        return
    lines = [
        (
            r.name,
            r.against,
            r.unit,
            f"{r.ours:,.1f}",
            f"{r.peer:,.1f}",
            f"{r.ratio:.3g}",
            f"{r.spread:.0%}",
        )
        for r in rows
    ]
    print(", ".join(f"{name}: {value}" for name, value in hardware.items()))
    print(
        table([("row", "peer is", "unit", "ours", "peer", "ours/peer", "spread"), *lines], left=3)
    )
    for name, why in skipped.items():
        print(f"{name} was skipped: {why}")


if __name__ == "__main__":
    main()
