"""Time vlp beside a peer in the same run: python eval/speed [ROW ...] --data DIR"""

import argparse
import importlib
import json
import os
import sys
import tempfile
from contextlib import redirect_stdout
from dataclasses import asdict
from pathlib import Path
from typing import Any

from measure import Row, Settings, Skipped, machine

from vlp.cli.parsing import table

_FILES = (
    "loader", "head", "training", "b16", "accuracy", "footprint", "contrastive", "build",
    "stream", "evaluation", "report", "storage", "use", "search", "curation", "scale",
)  # fmt: skip
ROWS = {k: v for name in _FILES for k, v in importlib.import_module(f"{name}_rows").ROWS.items()}
HEADLINE = (
    "loader_256", "loader_640", "head", "superclass", "superclass_vs_clip", "clip", "lit", "engine",
    "time_to_accuracy", "help",
)  # fmt: skip


def cells(row: Row) -> tuple[str, ...]:
    peaks = f"{row.ours_peak_mb:,.0f} / {row.peer_peak_mb:,.0f}" if row.ours_peak_mb else ""
    share = f"{row.matmul_share:.0%}" if row.matmul_share else ""
    figures = f"{row.ours:,.1f}", f"{row.peer:,.1f}", f"{row.ratio:.3g}", f"{row.spread:.0%}"
    return row.name, row.against, row.unit, *figures, peaks, share


def show(hardware: dict[str, Any], rows: list[Row], skipped: dict[str, str]) -> None:
    titles = (
        "row",
        "peer is",
        "unit",
        "ours",
        "peer",
        "ours/peer",
        "spread",
        "peak MB",
        "of matmul",
    )
    print(", ".join(f"{name}: {value}" for name, value in hardware.items()))
    print(table([titles, *map(cells, rows)], left=3))
    for row in rows:
        if row.details:
            print(f"{row.name}: {json.dumps(row.details)}")
    for name, why in skipped.items():
        print(f"{name} was skipped: {why}")


def as_json(row: Row) -> dict[str, Any]:
    return asdict(row) | {"ratio": row.ratio}


def append(path: Path | None, record: dict[str, Any]) -> None:
    if path:
        with path.open("a") as file:
            print(json.dumps(record), file=file)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python eval/speed", description=__doc__)
    add = parser.add_argument
    add("rows", nargs="*", metavar="ROW", help=f"of {', '.join(ROWS)} (default: all)")
    add("--data", type=Path, help="the folder that holds coco/, flickr8k/ and cifar10/")
    add("--quick", action="store_true", help="few turns, and by default the headline rows alone")
    add("--json", action="store_true", help="print one JSON object")
    add("--append", type=Path, metavar="FILE", help="add a JSON line as soon as a row is measured")
    add("--rehearse", action="store_true", help="run `b16` and `head` small, as a CPU can")
    options = parser.parse_args()
    if unknown := set(options.rows) - ROWS.keys():
        parser.error(f"no row is called {min(unknown)}")
    if options.data and not options.data.is_dir():
        parser.error(f"--data {options.data} is not a folder")

    hardware, rows, skipped = machine(), [], {}
    context = {"machine": hardware, "rehearsal": options.rehearse}
    with tempfile.TemporaryDirectory(prefix="vlp-speed-") as scratch, redirect_stdout(sys.stderr):
        os.environ["VLP_CACHE"] = f"{scratch}/cache"  # nothing counted or encoded earlier helps us
        settings = Settings(options.data, options.quick, Path(scratch), options.rehearse)
        for name in options.rows or (HEADLINE if options.quick else ROWS):
            print(f"measuring {name}")
            try:
                for row in ROWS[name](settings):
                    rows.append(row)
                    append(options.append, as_json(row) | context)
            except Skipped as reason:
                skipped[name] = str(reason)
                append(options.append, {"skipped": name, "reason": str(reason)})
    if options.json:
        listed = list(map(as_json, rows))
        print(json.dumps({"machine": hardware, "rows": listed, "skipped": skipped}))
    else:
        show(hardware, rows, skipped)


if __name__ == "__main__":
    main()
