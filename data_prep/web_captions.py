"""CC3M, CC12M or DataComp, as img2dataset leaves them: NAME.tar beside NAME_stats.json.

They train as they are. This indexes them in place, and tells how many downloads had failed,
which DataComp's resharder no longer records.
ROOT is the folder of tars, or DataComp's data folder, which has them in shards/.
"""

import argparse
import json
import sys
from pathlib import Path

from vlp.data import index_shards
from vlp.errors import VlpError


def failed_downloads(stats: Path) -> int | None:
    """Return how many of a shard's downloads failed, or None if its side file does not say."""
    try:
        counts = json.loads(stats.read_bytes())
        return counts["count"] - counts["successes"]
    except (ValueError, KeyError, TypeError):
        return None


def main(root: Path) -> None:
    """Index the shards, and print how many samples they hold."""
    folder = root / "shards" if (root / "shards").is_dir() else root
    indexed = index_shards(folder)
    known = [n for n in map(failed_downloads, folder.glob("*_stats.json")) if n is not None]
    failed = f"{sum(known):,}" if known else "not recorded"
    if 0 < len(known) < indexed.shards:
        failed += f", as recorded for {len(known):,} of the shards"
    print(f"{indexed.samples:,} samples in {indexed.shards:,} shards; failed downloads: {failed}")
    print(f"Train with data.train={folder}")


if __name__ == "__main__":
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("root", type=Path)
    try:
        main(arguments.parse_args().root)
    except VlpError as error:
        print(error, file=sys.stderr)
        sys.exit(error.exit_code)
