"""Synthetic scenes of two to four shapes, with boxes and masks. ROOT is a new folder to draw in.

There are 4,000 to train on and 300 to score. An object's class is its shape.
"""

from argparse import Namespace

from common import Splits, parser, run

from vlp.data.sources import open_source
from vlp.data.synthetic_scenes import write_scenes


def splits(options: Namespace) -> Splits:
    """Draw the scenes, and yield their two splits."""
    write_scenes(options.root)
    for split in ("train", "val"):
        yield split, open_source(str(options.root / f"{split}.json"))


if __name__ == "__main__":
    run(parser(__doc__, resizes=False), splits)
