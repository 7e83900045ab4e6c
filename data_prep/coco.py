"""COCO captions. ROOT holds annotations/captions_SPLIT.json and a folder for each split.

With Karpathy's dataset_coco.json in ROOT, beside train2014/ and val2014/, his splits are built.
"""

from argparse import Namespace

from common import Splits, parser, run

from vlp.data.sources import SourceOptions, open_source

KARPATHY = {"train": "train,restval", "val": "val", "test": "test"}


def splits(options: Namespace) -> Splits:
    """Yield Karpathy's splits if his file is there, and otherwise COCO's own."""
    if (karpathy := options.root / "dataset_coco.json").exists():
        for split, parts in KARPATHY.items():
            yield split, open_source(str(karpathy), SourceOptions(split=parts))
    else:
        for path in sorted(options.root.glob("annotations/captions_*.json")):
            yield path.stem.removeprefix("captions_"), open_source(str(path))


if __name__ == "__main__":
    run(parser(__doc__), splits)
