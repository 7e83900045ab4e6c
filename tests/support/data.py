"""Inputs that the tests make for themselves."""

import csv
import io
import json
import random
import tarfile
from pathlib import Path

import numpy as np
from PIL import Image

from vlp.data import synthetic
from vlp.data.build.build import BuildOptions, build_shards


def noise(seed, size=(24, 16)):
    pixels = np.random.default_rng(seed).integers(0, 256, (size[1], size[0], 3), dtype=np.uint8)
    return Image.fromarray(pixels)


def encoded(image, kind="JPEG", **options):
    buffer = io.BytesIO()
    image.save(buffer, kind, **options)
    return buffer.getvalue()


def jpeg(seed, size=(24, 16)):
    return encoded(noise(seed, size))


def write(path, content):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def edited(path):
    """One of vlp's JSON files without its checksum, as the docs ask of whoever edits it."""
    return {key: value for key, value in json.loads(path.read_text()).items() if key != "digest"}


def write_images(folder, *names):
    for seed, name in enumerate(names):
        write(Path(folder, name), jpeg(seed))


def captioned_table(folder, count):
    generator, rows = random.Random(0), [("image", "caption")]
    for number in range(count):
        colour, shape = synthetic.SEEN[number % len(synthetic.SEEN)]
        name = f"images/{number:04d}.jpg"
        write(folder / name, encoded(synthetic.draw(colour, shape, generator)))
        rows += [(name, each.format(f"{colour} {shape}")) for each in synthetic.TEMPLATES]
    with (folder / "train.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    return folder / "train.csv"


def catalogue_table(folder, products, photos):
    """Each product's photos have one of two captions, and most have a `wrong` one too."""
    generator, rows = random.Random(0), [("image", "caption", "sku", "wrong", "price")]
    for number in range(products * photos):
        colour, shape = synthetic.SEEN[sku := number % products]
        name = f"images/{number:04d}.jpg"
        write(folder / name, encoded(synthetic.draw(colour, shape, generator)))
        caption = synthetic.TEMPLATES[number // products % 2].format(f"{colour} {shape}")
        wrong = " ".join(synthetic.SEEN[sku + 1]) if number % 5 else ""
        rows.append((name, caption, f"{sku:05d}", wrong, f"{sku}.50"))
    with (folder / "catalogue.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    return folder / "catalogue.csv"


def captioned_shards(folder, count, shard_samples):
    table = captioned_table(folder, count)
    build_shards(
        str(table), folder / "shards", BuildOptions(shard_samples=shard_samples), workers=1
    )
    return folder / "shards"


def class_folders(folder, pairs, count, seed=0):
    generator = random.Random(seed)
    for colour, shape in pairs:
        for number in range(count):
            picture = synthetic.draw(colour, shape, generator)
            write(folder / f"{colour}_{shape}/{number}.png", encoded(picture, "PNG"))
    return folder


def write_tar(path, members, mode="w", **options):
    """`members` is a list of names and contents, in order."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, mode, **options) as tar:
        for name, content in members:
            content = content.encode() if isinstance(content, str) else content
            info = tarfile.TarInfo(name)
            info.size = len(content)
            tar.addfile(info, io.BytesIO(content))
    return path


def pairs(numbers):
    return [m for n in numbers for m in ((f"{n}.jpg", jpeg(n)), (f"{n}.txt", f"picture {n}"))]


def squares(count):
    return [noise(number, (32, 32)) for number in range(count)]


def shard_of(path, captions):
    """Lossless `squares`, each with a caption or with the JSON that a dictionary gives."""
    members = []
    for number, (picture, text) in enumerate(zip(squares(len(captions)), captions, strict=True)):
        role, content = ("json", json.dumps(text)) if isinstance(text, dict) else ("txt", text)
        members += [(f"{number}.png", encoded(picture, "PNG")), (f"{number}.{role}", content)]
    return write_tar(path, members)


def read_samples(folder):
    """The samples of built shards, read with `tarfile` alone: members by extension."""
    samples = {}
    for path in sorted(Path(folder).glob("*.tar")):
        with tarfile.open(path) as tar:
            for member in tar:
                key, _, extension = member.name.partition(".")
                content = tar.extractfile(member).read()
                sample = samples.setdefault(key, {})
                sample[extension] = json.loads(content) if extension == "json" else content
    return list(samples.values())


def captions_by_source(folder):
    return {s["json"]["source"]: s["json"]["captions"] for s in read_samples(folder)}


def tree(folder):
    """Every file below a folder, with its bytes."""
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def damage_images(shard, count, skip=0):
    """Overwrite the start of `count` images in place, as bit rot would. Returns their keys."""
    with tarfile.open(shard) as tar:
        members = [member for member in tar if member.name.endswith(".jpg")][skip : skip + count]
    with open(shard, "r+b") as file:
        for member in members:
            file.seek(member.offset_data)
            file.write(b"rot!" * 8)
    return [member.name.partition(".")[0] for member in members]
