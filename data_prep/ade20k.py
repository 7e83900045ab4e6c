"""ADE20K's scene parsing set. ROOT is ADEChallengeData2016/, with images/ and annotations/.

Each mask is stored unchanged as KEY.mask.png: 1 to 150 are classes, and 0 is ignored.
"""

from argparse import Namespace

from common import Splits, file_record, parser, run

from vlp.data.sources import Source


def splits(options: Namespace) -> Splits:
    """Yield the training and validation images, each with its mask."""
    for split, folder in (("train", "training"), ("val", "validation")):
        masks = options.root / "annotations" / folder
        images = sorted((options.root / "images" / folder).glob("*.jpg"))
        if rows := [
            file_record(path, masks={"mask": masks / f"{path.stem}.png"}) for path in images
        ]:
            yield split, Source("ADE20K", iter(rows))


if __name__ == "__main__":
    run(parser(__doc__, resizes=False), splits)
