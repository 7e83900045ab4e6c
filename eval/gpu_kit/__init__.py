"""A kit that tests and times vlp on a GPU machine with no network.

It starts on a Python that lacks vlp's dependencies, so it imports nothing of vlp.
"""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PEER_REQUIREMENTS = ROOT / "eval/speed/peer.txt"


class KitError(Exception):
    """The kit cannot start. The message says what to do."""
