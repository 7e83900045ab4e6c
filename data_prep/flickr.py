"""Flickr8k or Flickr30k.

Flickr8k: ROOT holds Flicker8k_Dataset/, Flickr8k.token.txt and Flickr_8k.SPLITImages.txt.
Flickr30k: ROOT holds flickr30k-images/ and Karpathy's dataset_flickr30k.json.
"""

from argparse import Namespace
from pathlib import Path

from common import Splits, parser, run

from vlp.data.sources import Record, Source, SourceOptions, open_source


def flickr8k(root: Path, split: str) -> Source:
    """Return the rows of Flickr8k's token file whose images are in one split."""
    names = set((root / f"Flickr_8k.{split}Images.txt").read_text().split())
    # The archive spells the folder's name in this way.
    images = SourceOptions(images=str(root / "Flicker8k_Dataset"))
    rows = open_source(str(root / "Flickr8k.token.txt"), images).rows
    kept = (row for row in rows if (row.name if isinstance(row, Record) else row.source) in names)
    return Source("Flickr8k", kept)


def splits(options: Namespace) -> Splits:
    """Yield the splits of Flickr30k if Karpathy's file is there, and otherwise of Flickr8k."""
    if (karpathy := options.root / "dataset_flickr30k.json").exists():
        images = str(options.root / "flickr30k-images")
        for split in ("train", "val", "test"):
            yield split, open_source(str(karpathy), SourceOptions(images=images, split=split))
    else:
        for split in ("train", "dev", "test"):
            yield split, flickr8k(options.root, split)


if __name__ == "__main__":
    run(parser(__doc__), splits)
