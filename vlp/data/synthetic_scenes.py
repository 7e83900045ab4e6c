"""Synthetic scenes of several of the demo's shapes, with their boxes and masks in COCO's form."""

import json
import random
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from vlp.data import synthetic
from vlp.errors import InputError
from vlp.utils import files

VERSION = 1
SIZE = 128
_OBJECTS = (2, 4)
_RADII = (0.14, 0.26)
_MOST_HIDDEN = 0.25  # A shape that loses more of itself is hard to name.
_RECORD = "vlp-scenes.json"


def scene(generator: random.Random) -> tuple[Image.Image, list[tuple[str, np.ndarray]]]:
    """Draw a few shapes that may overlap, and return each one's name and visible pixels."""
    image, count = synthetic.dark_background(SIZE, generator), generator.randint(*_OBJECTS)
    owners = np.zeros((SIZE, SIZE), np.int64)
    shapes: list[str] = []
    areas: list[int] = []
    while len(shapes) < count:
        shape = generator.choice(synthetic.SHAPES)
        mask = synthetic.silhouette(shape, SIZE, SIZE * generator.uniform(*_RADII), generator)
        covered = np.where(inside := np.asarray(mask), len(shapes) + 1, owners)
        visible = np.bincount(covered.ravel())[1:-1]
        if (visible >= (1 - _MOST_HIDDEN) * np.array(areas)).all():
            colour = generator.choice([*synthetic.COLOURS])
            image.paste(synthetic.shade(colour, generator), mask=mask)
            owners = covered
            shapes.append(shape)
            areas.append(int(inside.sum()))
    return image, [(shape, owners == number) for number, shape in enumerate(shapes, 1)]


def _annotation(shape: str, inside: np.ndarray) -> dict[str, Any]:
    rows, columns = np.nonzero(inside)
    left, top = int(columns.min()), int(rows.min())
    # COCO's run lengths go down the columns, and begin with the background.
    edges = np.flatnonzero(np.diff(inside.ravel("F").astype(int), prepend=0, append=2))
    return {
        "category_id": synthetic.SHAPES.index(shape) + 1,
        "bbox": [left, top, int(columns.max()) + 1 - left, int(rows.max()) + 1 - top],
        "area": len(rows),
        "iscrowd": 0,
        "segmentation": {"size": [SIZE, SIZE], "counts": np.diff(edges, prepend=0).tolist()},
    }


def write_scenes(folder: Path, train: int = 4000, val: int = 300) -> None:
    """Write `train.json`, `val.json` and their pictures, unless the folder already holds them."""
    counts = {"train": train, "val": val}
    if (folder / _RECORD).exists():
        if files.read_json(folder / _RECORD, "vlp-scenes", VERSION)["counts"] == counts:
            return
        raise InputError(f"{folder} holds another number of scenes. Name a new folder.")
    if folder.is_file() or any(folder.glob("*")):
        raise InputError(f"{folder} exists and holds no scenes. Name a new folder.")
    categories = [{"id": n, "name": name} for n, name in enumerate(synthetic.SHAPES, 1)]
    with files.atomic(folder) as scratch:
        (scratch / "images").mkdir(parents=True)
        for split, count in counts.items():
            generator, images = random.Random(split), []
            annotations: list[dict[str, Any]] = []
            for number in range(count):
                image, objects = scene(generator)
                name = f"{split}-{number:05d}.jpg"
                image.save(scratch / "images" / name, quality=92, subsampling=0)
                images.append({"id": number, "file_name": name, "width": SIZE, "height": SIZE})
                for each in objects:
                    identity = {"id": len(annotations) + 1, "image_id": number}
                    annotations.append(identity | _annotation(*each))
            document = {"images": images, "annotations": annotations, "categories": categories}
            (scratch / f"{split}.json").write_text(json.dumps(document))
        files.write_json(scratch / _RECORD, "vlp-scenes", VERSION, {"counts": counts})
