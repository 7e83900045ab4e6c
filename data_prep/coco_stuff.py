"""COCO-Stuff's 171 classes. ROOT holds COCO's train2017/ or val2017/, and COCO-Stuff's labels.txt.

Unpack stuffthingmaps_trainval2017.zip into ROOT/annotations/. Each mask is stored unchanged as
KEY.mask.png: a class's value is its number in labels.txt less one, and 255 is void.
"""

from argparse import Namespace

from common import Splits, file_record, numbered_names, parser, run

from vlp.data.labels.class_names import distinct_classes
from vlp.data.labels.legend import VOID, Legend
from vlp.data.sources import Source

# The first is "unlabeled", and COCO has removed the others.
UNUSED = (0, 12, 26, 29, 30, 45, 66, 68, 69, 71, 83, 91)


def spoken(label: str) -> str:
    """Turn `wall-brick` into "brick wall", and `wall-other` into "wall"."""
    thing, _, kind = label.partition("-")
    if kind in ("", "other", "stuff"):
        return thing
    return f"{thing} {kind}" if kind == "blind" else f"{kind} {thing}"


def splits(options: Namespace) -> Splits:
    """Yield those of the training and validation images that are there."""
    labels = numbered_names(options.root / "labels.txt")
    names = {number - 1: spoken(label) for number, label in labels.items() if number not in UNUSED}
    legend = Legend(tuple(names), tuple(distinct_classes(names.values())), (VOID,))
    for split in ("train", "val"):
        masks = options.root / f"annotations/{split}2017"
        if images := sorted((options.root / f"{split}2017").glob("*.jpg")):
            rows = [file_record(p, masks={"mask": masks / f"{p.stem}.png"}) for p in images]
            yield split, Source("COCO-Stuff", iter(rows), legend=legend.text())


if __name__ == "__main__":
    run(parser(__doc__, resizes=False), splits)
