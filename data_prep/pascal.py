"""Pascal VOC's segmentation set. ROOT is VOCdevkit/VOC2012/.

The palette masks are stored unchanged, as KEY.mask.png (classes) and KEY.instances.png; 255 is
void. The classes of an image's objects are in its JSON, as `objects`.
"""

from argparse import Namespace
from pathlib import Path
from xml.etree import ElementTree

from common import Splits, file_record, parser, run

from vlp.data.labels.legend import VOID, Legend
from vlp.data.sources import Record, Rejected, Source

MASKS = {"mask": "SegmentationClass", "instances": "SegmentationObject"}
NAMES = (
    *("background", "aeroplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat"),
    *("chair", "cow", "diningtable", "dog", "horse", "motorbike", "person", "pottedplant"),
    *("sheep", "sofa", "train", "tvmonitor"),
)
LEGEND = Legend(tuple(range(len(NAMES))), NAMES, (VOID,))


def record(root: Path, stem: str) -> Record | Rejected:
    """Make the record of one image, with its two masks and the classes of its objects."""
    names = ElementTree.parse(root / f"Annotations/{stem}.xml").findall("object/name")
    masks = {name: root / folder / f"{stem}.png" for name, folder in MASKS.items()}
    objects = sorted({name.text or "" for name in names})
    return file_record(root / f"JPEGImages/{stem}.jpg", masks=masks, objects=objects)


def splits(options: Namespace) -> Splits:
    """Yield the segmentation task's training and validation images."""
    for split in ("train", "val"):
        stems = (options.root / f"ImageSets/Segmentation/{split}.txt").read_text().split()
        rows = [record(options.root, stem) for stem in stems]
        yield split, Source("Pascal VOC", iter(rows), legend=LEGEND.text())


if __name__ == "__main__":
    run(parser(__doc__, resizes=False), splits)
