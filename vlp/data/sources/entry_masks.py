"""The segmentation maps of a catalog's entry, from its PNG masks or from COCO's outlines."""

import numpy as np

from vlp.data.images.picture import Picture
from vlp.data.labels.segmentation_maps import CLASS_MEMBER, CROWD, decode_for, frame, outline
from vlp.data.limits import BadSample
from vlp.data.sources.catalog import Entry


def read_mask(entry: Entry, member: str = CLASS_MEMBER) -> np.ndarray:
    """Decode one of an entry's PNG masks, and check that it fits the image."""
    if member not in entry.members:
        raise BadSample("missing mask")
    return decode_for(Picture(entry.image.read()), entry.members[member].read())


def from_outlines(entry: Entry) -> tuple[np.ndarray, np.ndarray]:
    """Draw COCO's objects as a map of classes and one of instances, each counted from 1.

    Where objects overlap, the smaller is on top.
    """
    shape = frame(entry.extras, Picture(entry.image.read()))
    classes, instances = np.zeros((2, *shape), np.int32)
    drawn = [(outline(each, *shape), each) for each in entry.extras["instances"]]
    for number, (inside, each) in enumerate(sorted(drawn, key=lambda pair: -pair[0].sum()), 1):
        category = 1 + entry.extras["objects"].index(each["category"])
        classes[inside], instances[inside] = (
            (CROWD,) * 2 if each.get("iscrowd") else (category, number)
        )
    return classes, instances
