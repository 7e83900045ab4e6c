"""CC3M, CC12M or DataComp, as img2dataset leaves them: NAME.tar beside NAME_stats.json.

They train as they are. This indexes them in place, and tells how many downloads had failed.
ROOT is the folder of tars, or DataComp's data folder, which has them in shards/.
"""

import argparse
import json
import sys
from pathlib import Path

from vlp.data import index_shards
from vlp.errors import VlpError


def main(root: Path) -> None:
    """Index the shards, and print how many samples they hold."""
    folder = root / "shards" if (root / "shards").is_dir() else root
    indexed = index_shards(folder)
    stats = [json.loads(path.read_text()) for path in folder.glob("*_stats.json")]
    failed = sum(each["count"] - each["successes"] for each in stats)
    print(f"{indexed.samples:,} samples in {indexed.shards:,} shards; failed downloads: {failed:,}")
    print(f"Train with data.train={folder}")


if __name__ == "__main__":
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("root", type=Path)
    try:
        main(arguments.parse_args().root)
    except VlpError as error:
        print(error, file=sys.stderr)
        sys.exit(error.exit_code)
