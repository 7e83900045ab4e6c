"""What open_clip's trainer needs beside vlp's environment: python eval/speed/peer_packages.py"""

import os
import subprocess
import sys
from pathlib import Path

from measure import Skipped

from vlp.utils import files

# Its trainer dies at a shard's end with the webdataset that vlp uses, so this one stands apart.
PACKAGES = tuple(Path(__file__).with_name("peer.txt").read_text().split())
FOLDER = Path(sys.prefix if sys.prefix != sys.base_prefix else files.cache_dir(), "speed-peer")


def peer_environment() -> dict[str, str]:
    """Installs them from PyPI the first time."""
    if not FOLDER.exists():
        print(f"installing {', '.join(PACKAGES)} into {FOLDER}", file=sys.stderr)
        with files.atomic(FOLDER) as scratch:
            pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--target", str(scratch)]
            if subprocess.run([*pip, "--retries", "1", *PACKAGES], capture_output=True).returncode:
                raise Skipped(f"pip could not install the peer's {PACKAGES[0]}; it needs a network")
    return {"PYTHONPATH": os.pathsep.join([str(FOLDER), *filter(None, [os.getenv("PYTHONPATH")])])}


if __name__ == "__main__":
    peer_environment()
