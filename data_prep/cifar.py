"""CIFAR-10 or CIFAR-100, from the binary version (the Python version is a pickle, which runs code).

ROOT is cifar-10-batches-bin/ or cifar-100-binary/.
"""

from argparse import Namespace

import numpy as np
from common import Splits, parser, pixel_record, run

from vlp.data.sources import Source


def splits(options: Namespace) -> Splits:
    """Yield the training and test images. CIFAR-100 gets its fine labels."""
    root = options.root
    if (root / "fine_label_names.txt").exists():
        names = "fine_label_names.txt"
        label_bytes = 2  # The coarse label comes first.
        files = {"train": ["train.bin"], "test": ["test.bin"]}
    else:
        names = "batches.meta.txt"
        label_bytes = 1
        files = {"train": [f"data_batch_{n}.bin" for n in range(1, 6)], "test": ["test_batch.bin"]}
    classes = (root / names).read_text().split()
    for split, parts in files.items():
        table = np.concatenate([np.fromfile(root / part, np.uint8) for part in parts])
        table = table.reshape(-1, label_bytes + 3 * 32 * 32)
        pixels = table[:, label_bytes:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
        labels = [classes[label] for label in table[:, label_bytes - 1]]
        numbers = map("{:05d}".format, range(len(table)))
        yield split, Source("CIFAR", map(pixel_record, numbers, pixels, labels), classes)


if __name__ == "__main__":
    run(parser(__doc__, resizes=False), splits)
