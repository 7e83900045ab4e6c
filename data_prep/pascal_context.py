"""Pascal Context's 59 classes. ROOT is VOCdevkit/VOC2010/, with its JPEGImages/ and ImageSets/.

Unpack the annotations into ROOT too: trainval/*.mat, labels.txt and 59_labels.txt. Each mask is
stored as KEY.mask.png: 1 to 59 are the classes, and 0 is void, as all 400 others become.
"""

from argparse import Namespace
from functools import partial
from pathlib import Path

import numpy as np
from common import Splits, as_png, file_record, numbered_names, parser, run
from scipy.io import loadmat

from vlp.data.labels.legend import VOID, Legend
from vlp.data.sources import Record, Rejected, Source


def record(root: Path, values: np.ndarray, stem: str) -> Record | Rejected:
    """Make the record of one image. `values` gives each of the 459 classes its value."""
    if not (annotation := root / f"trainval/{stem}.mat").is_file():
        return Rejected(None, f"{stem}.jpg", "missing mask")
    made = file_record(root / f"JPEGImages/{stem}.jpg")
    if isinstance(made, Record):
        made.members["mask.png"] = as_png(values[loadmat(annotation)["LabelMap"]])
    return made


def splits(options: Namespace) -> Splits:
    """Yield VOC 2010's training and validation images."""
    every, kept = (numbered_names(options.root / f"{each}labels.txt") for each in ("", "59_"))
    value_of = {name: value for value, name in kept.items()}
    values = np.array([value_of.get(every.get(n, ""), 0) for n in range(max(every) + 1)], np.uint8)
    legend = Legend(tuple(kept), tuple(kept.values()), (0, VOID))
    for split in ("train", "val"):
        stems = (options.root / f"ImageSets/Main/{split}.txt").read_text().split()
        rows = map(partial(record, options.root, values), stems)
        yield split, Source("Pascal Context", rows, legend=legend.text())


if __name__ == "__main__":
    run(parser(__doc__, resizes=False), splits)
