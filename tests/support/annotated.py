"""Pictures of coloured rectangles with COCO's annotations, and conversations about pictures."""

import json

import numpy as np
from PIL import Image
from pycocotools import mask as coco

from tests.support.data import encoded, write
from tests.support.scenes import COLOURS

CATEGORIES = [{"id": 7 * n + 3, "name": name} for n, name in enumerate(["red", "green", "blue"])]
WIDTH, HEIGHT = 80, 48


def outline(kind, left, top, width, height):
    """A rectangle as a polygon, as plain run lengths, or as compressed ones."""
    right, bottom = left + width, top + height
    if kind == 0:
        return [[left, top, right, top, right, bottom, left, bottom]]
    inside = np.zeros((HEIGHT, WIDTH), np.uint8, order="F")
    inside[top:bottom, left:right] = 1
    if kind == 1:
        edges = np.flatnonzero(np.diff(inside.ravel("F"), prepend=0, append=2))
        return {"size": [HEIGHT, WIDTH], "counts": np.diff(edges, prepend=0).tolist()}
    return {"size": [HEIGHT, WIDTH], "counts": coco.encode(inside)["counts"].decode()}


def instances(folder, count, change=lambda document: None):
    """Every fifth picture is empty, and the second has a crowd. Returns the JSON file."""
    generator, images, objects = np.random.default_rng(0), [], []
    for number in range(count):
        pixels = np.zeros((HEIGHT, WIDTH, 3), np.uint8)
        for half in range(2 if number % 5 else 0):
            left, top, width, height = generator.integers([1, 1, 14, 14], [12, 16, 26, 30]).tolist()
            box, category = (
                [left + 40 * half, top, width, height],
                CATEGORIES[generator.integers(3)],
            )
            pixels[top : top + height, box[0] : box[0] + width] = COLOURS[category["name"]]
            told = {"id": len(objects) + 1, "image_id": number, "category_id": category["id"]}
            told |= {"bbox": box, "area": width * height, "iscrowd": int((number, half) == (1, 1))}
            objects.append(told | {"segmentation": outline(len(objects) % 3, *box)})
        write(folder / f"images/{number}.png", encoded(Image.fromarray(pixels), "PNG"))
        images.append(
            {"id": number, "file_name": f"{number}.png", "width": WIDTH, "height": HEIGHT}
        )
    change(document := {"images": images, "annotations": objects, "categories": CATEGORIES})
    return write(folder / "instances.json", json.dumps(document))


def turns(*texts):
    return [{"from": ("human", "gpt")[n % 2], "value": text} for n, text in enumerate(texts)]


def plain_pictures(folder):
    for name, colour in COLOURS.items():
        write(folder / f"images/{name}.png", encoded(Image.new("RGB", (40, 24), colour), "PNG"))


def conversations(folder, count):
    """Of one exchange or two, so that the answers' lengths differ. Returns the JSON file."""
    plain_pictures(folder)
    items = []
    for number, name in zip(range(count), list(COLOURS) * count, strict=False):
        texts = ["<image>\nHue?", name, *(["Sure?", "Yes, quite."] if number % 3 == 0 else [])]
        items.append({"id": number, "image": f"{name}.png", "conversations": turns(*texts)})
    return write(folder / "conversations.json", json.dumps(items))
