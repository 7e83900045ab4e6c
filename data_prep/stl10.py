"""STL-10. ROOT is stl10_binary/, with class_names.txt, SPLIT_X.bin and SPLIT_y.bin."""

from argparse import Namespace
from itertools import repeat

import numpy as np
from common import Splits, parser, pixel_record, run

from vlp.data.sources import Source


def splits(options: Namespace) -> Splits:
    """Yield those of the training, test and unlabelled splits whose files are there."""
    classes = (options.root / "class_names.txt").read_text().split()
    for split in ("train", "test", "unlabeled"):
        path = options.root / f"{split}_X.bin"
        if not path.exists():
            continue
        # Each channel is stored column by column.
        pixels = np.memmap(path, np.uint8, "r").reshape(-1, 3, 96, 96).transpose(0, 3, 2, 1)
        numbers = map("{:06d}".format, range(len(pixels)))
        if split == "unlabeled":
            yield split, Source("STL-10", map(pixel_record, numbers, pixels, repeat(None)))
        else:
            labels = [classes[n - 1] for n in (options.root / f"{split}_y.bin").read_bytes()]
            yield split, Source("STL-10", map(pixel_record, numbers, pixels, labels), classes)


if __name__ == "__main__":
    run(parser(__doc__, resizes=False), splits)
