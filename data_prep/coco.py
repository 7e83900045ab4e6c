"""COCO captions. ROOT holds annotations/captions_SPLIT.json and a folder for each split.

With Karpathy's dataset_coco.json in ROOT, beside train2014/ and val2014/, his splits are built.
--instances builds annotations/instances_SPLIT.json instead, for detection and multi-label tasks.
"""

from argparse import Namespace

from common import Splits, parser, run

from vlp.data.sources import SourceOptions, open_source

KARPATHY = {"train": "train,restval", "val": "val", "test": "test"}


def splits(options: Namespace) -> Splits:
    """Yield Karpathy's splits if his file is there, and otherwise COCO's own."""
    prefix = "instances_" if options.instances else "captions_"
    if (karpathy := options.root / "dataset_coco.json").exists() and not options.instances:
        for split, parts in KARPATHY.items():
            yield split, open_source(str(karpathy), SourceOptions(split=parts))
    else:
        for path in sorted(options.root.glob(f"annotations/{prefix}*.json")):
            yield path.stem.removeprefix(prefix), open_source(str(path))


if __name__ == "__main__":
    arguments = parser(__doc__)
    arguments.add_argument("--instances", action="store_true", help="objects, and not captions")
    run(arguments, splits)
