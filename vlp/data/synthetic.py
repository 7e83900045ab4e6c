"""The demo's data: drawn pictures of one coloured shape each, with captions."""

import csv
import math
import random
from collections import Counter
from itertools import product
from pathlib import Path

from PIL import Image, ImageDraw

from vlp.errors import InputError, option
from vlp.utils import files

VERSION = 1
COLOURS = {
    "red": (220, 40, 40),
    "green": (40, 180, 60),
    "blue": (50, 90, 235),
    "yellow": (240, 220, 50),
    "purple": (165, 60, 205),
    "white": (240, 240, 240),
}
SHAPES = ("circle", "square", "triangle", "cross", "ring", "star")
TEMPLATES = ("a {}", "a picture of a {}", "a {} on a dark background")

# Each colour is held out with two shapes and each shape with two colours, so that neither
# attribute alone tells the held-out classes apart.
UNSEEN = tuple(
    (colour, SHAPES[(index + shift) % len(SHAPES)])
    for index, colour in enumerate(COLOURS)
    for shift in (0, 2)
)
SEEN = tuple(pair for pair in product(COLOURS, SHAPES) if pair not in UNSEEN)

_SIZE = 40
_OVERSAMPLE = 3
_RECORD = "vlp-demo.json"


def one_attribute_ceiling() -> float:
    """Return the best held-out top-1 of a model that sees only colour, or only shape."""
    return max(len(Counter(values)) for values in zip(*UNSEEN, strict=True)) / len(UNSEEN)


def shade(colour: str, generator: random.Random) -> tuple[int, ...]:
    """Return a random shade of one of the colours."""
    return tuple(min(255, value + generator.randint(-20, 20)) for value in COLOURS[colour])


def silhouette(shape: str, side: int, radius: float, generator: random.Random) -> Image.Image:
    """Return a square mask that holds one shape, at a random place and angle."""
    x, y = (generator.uniform(radius, side - radius) for _ in range(2))
    turn = generator.uniform(-0.25, 0.25) - math.pi / 2
    mask = Image.new("1", (side, side))
    pen = ImageDraw.Draw(mask)

    def corners(reaches: list[float], start: float = 0.0) -> list[tuple[float, float]]:
        angles = (turn + start + math.tau * i / len(reaches) for i in range(len(reaches)))
        return [
            (x + radius * reach * math.cos(angle), y + radius * reach * math.sin(angle))
            for reach, angle in zip(reaches, angles, strict=True)
        ]

    if shape in ("circle", "ring"):
        pen.circle((x, y), radius * 0.9, 1)
        if shape == "ring":
            pen.circle((x, y), radius * 0.55, 0)
    elif shape == "cross":
        ends = corners([1] * 4)
        for arm in (ends[0::2], ends[1::2]):
            pen.line(arm, 1, round(radius * 0.45))
    else:
        outlines = {"square": [1.0] * 4, "triangle": [1.0] * 3, "star": [1.0, 0.42] * 5}
        pen.polygon(corners(outlines[shape], math.pi / 4 * (shape == "square")), 1)
    return mask


def dark_background(side: int, generator: random.Random) -> Image.Image:
    """Return a square of one random dark colour."""
    return Image.new("RGB", (side, side), tuple(generator.randint(10, 60) for _ in range(3)))


def draw(colour: str, shape: str, generator: random.Random) -> Image.Image:
    """Draw one shape at a random place, size and angle on a dark background."""
    side = _SIZE * _OVERSAMPLE
    image, fill = dark_background(side, generator), shade(colour, generator)
    image.paste(fill, mask=silhouette(shape, side, side * generator.uniform(0.28, 0.42), generator))
    return image.reduce(_OVERSAMPLE)


def write_demo_data(folder: Path, per_pair: int = 160) -> None:
    """Write the demo's pictures and tables, unless the folder already holds them.

    `train.csv` has the seen pairs. `unseen/`, `shots/` and `retrieval.csv` have the held-out ones.
    """
    if (folder / _RECORD).exists():
        files.read_json(folder / _RECORD, "vlp-demo", VERSION)
        return
    if folder.exists():
        raise InputError(f"{folder} exists and is not the demo's. Choose another {option('out')}.")
    generator = random.Random(0)
    with files.atomic(folder) as scratch:

        def save(name: str, colour: str, shape: str) -> str:
            (scratch / name).parent.mkdir(parents=True, exist_ok=True)
            draw(colour, shape, generator).save(scratch / name, quality=92, subsampling=0)
            return name

        train = []
        retrieval = []
        for number, (colour, shape) in enumerate(SEEN * per_pair):
            name = save(f"train/{number:05d}.jpg", colour, shape)
            train += [(name, template.format(f"{colour} {shape}")) for template in TEMPLATES]
        for colour, shape in UNSEEN:
            for part, count in (("shots", 15), ("unseen", 40)):
                for number in range(count):
                    name = save(f"{part}/{colour} {shape}/{number:02d}.jpg", colour, shape)
            retrieval.append((name, f"a {colour} {shape}"))
        for name, rows in (("train.csv", train), ("retrieval.csv", retrieval)):
            with (scratch / name).open("w", newline="") as file:
                csv.writer(file).writerows([("image", "caption"), *rows])
        files.write_json(scratch / _RECORD, "vlp-demo", VERSION, {})
