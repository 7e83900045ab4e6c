"""Pascal VOC's segmentation set. ROOT is VOCdevkit/VOC2012/.

The palette masks are stored unchanged, as KEY.mask.png (classes) and KEY.instances.png; 255 is
void. The classes of an image's objects are in its JSON, as `objects`.

--labels builds the classification set of VOCdevkit/VOC2007/ instead, which has no masks. Objects
that are marked as difficult give no label there.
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


def labelled(root: Path, stem: str) -> Record | Rejected:
    """Make the record of one image, with the classes of its objects that are not difficult."""
    objects = ElementTree.parse(root / f"Annotations/{stem}.xml").findall("object")
    names = {each.findtext("name", "") for each in objects if each.findtext("difficult") != "1"}
    return file_record(root / f"JPEGImages/{stem}.jpg", objects=sorted(names))


def classification_splits(root: Path) -> Splits:
    """Yield the classification task's `trainval` as `train`, and its test images."""
    for split, listing in (("train", "trainval"), ("test", "test")):
        stems = (root / f"ImageSets/Main/{listing}.txt").read_text().split()
        yield split, Source("Pascal VOC", iter([labelled(root, stem) for stem in stems]))


def splits(options: Namespace) -> Splits:
    """Yield the segmentation task's training and validation images, or the classification's."""
    if options.labels:
        yield from classification_splits(options.root)
        return
    for split in ("train", "val"):
        stems = (options.root / f"ImageSets/Segmentation/{split}.txt").read_text().split()
        rows = [record(options.root, stem) for stem in stems]
        yield split, Source("Pascal VOC", iter(rows), legend=LEGEND.text())


if __name__ == "__main__":
    arguments = parser(__doc__, resizes=False)
    arguments.add_argument("--labels", action="store_true", help="the classification set")
    run(arguments, splits)
