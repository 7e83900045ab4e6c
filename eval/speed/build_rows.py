"""`vlp shards build` beside a plain loop of Pillow and ShardWriter, and beside a smaller source."""

import csv
import io
import json
import os
import resource
import shutil
import tempfile
from functools import partial
from pathlib import Path

from measure import Row, Settings, Skipped, in_new_process, megabytes, race, seconds
from PIL import Image

from vlp.data.build.build import BuildOptions, build_shards
from vlp.data.build.encode import ImageOptions


def write_source(folder: Path, photos: list[Path], rows: int) -> Path:
    """A CSV of `rows` differently named links to the photos."""
    with (folder / "source.csv").open("w", newline="") as file:
        table = csv.writer(file)
        table.writerow(["image", "caption"])
        for number in range(rows):
            name = f"{number // 1000}/{number}.jpg"
            (folder / name).parent.mkdir(exist_ok=True)
            os.symlink(photos[number % len(photos)].absolute(), folder / name)
            table.writerow([name, f"photo number {number} of something that is worth a caption"])
    return folder / "source.csv"


def plain_loop(table: Path, out: Path, side: int | None) -> None:
    """Decode each image to check it, and store the same members as vlp does."""
    from webdataset import ShardWriter

    shutil.rmtree(out, ignore_errors=True)
    out.mkdir()
    with table.open() as file, ShardWriter(str(out / "%06d.tar"), 10_000, verbose=0) as writer:
        for number, row in enumerate(csv.DictReader(file)):
            data = (table.parent / row["image"]).read_bytes()
            image = Image.open(io.BytesIO(data)).convert("RGB")
            if side and max(image.size) > side:
                width, height = (round(n * side / max(image.size)) for n in image.size)
                smaller = io.BytesIO()
                image.resize((width, height), Image.Resampling.BICUBIC).save(
                    smaller, "JPEG", quality=95
                )
                data = smaller.getvalue()
            told = json.dumps({"captions": [row["caption"]], "source": row["image"]}).encode()
            writer.write(
                {"__key__": f"{number:09d}", "jpg": data, "txt": row["caption"], "json": told}
            )


def ours(table: Path, out: Path, side: int | None) -> None:
    shutil.rmtree(out, ignore_errors=True)
    build_shards(str(table), out, BuildOptions(ImageOptions(longest_side=side)))


def speed(name: str, pattern: str, rows: int, side: int | None, settings: Settings) -> list[Row]:
    photos = sorted(settings.data.glob(pattern)) if settings.data else []
    if not photos:
        raise Skipped(f"it needs photos at DIR/{pattern}; give --data DIR")
    rows, turns = (rows // 4, 1) if settings.quick else (rows, 3)
    with tempfile.TemporaryDirectory() as folder:
        table, out = write_source(Path(folder), photos, rows), Path(folder, "out")
        own, peer = (partial(builder, table, out, side) for builder in (ours, plain_loop))
        return [race(name, "a plain loop", rows, own, peer, turns)]


def _time_and_peak(table: Path) -> tuple[float, float]:
    import webdataset  # noqa: F401  (its import would flatter the larger source)

    taken = seconds(partial(ours, table, table.parent / "out", None))
    worker = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024 / 1e6
    return taken, max(megabytes("VmHWM"), worker)


def growth(settings: Settings) -> list[Row]:
    small, measured = 2_000 if settings.quick else 20_000, []
    # The small source goes before and after, so that a drift in the machine's speed cancels.
    for rows in (small, 10 * small, small):
        with tempfile.TemporaryDirectory() as folder:
            Image.effect_noise((64, 64), 40).convert("RGB").save(photo := Path(folder, "photo.jpg"))
            measured.append(
                in_new_process(_time_and_peak, write_source(Path(folder), [photo], rows))
            )
    before, (time, peak), after = measured
    small_time, small_peak = (before[0] + after[0]) / 2, min(before[1], after[1])
    against = f"{small:,} rows, not {10 * small:,}"
    return [
        Row("build_growth_time", against, "s", time, small_time),
        Row("build_growth_memory", against, "MB", peak, small_peak),
    ]


ROWS = {
    "build": partial(speed, "build", "coco/*/*.jpg", 2000, None),
    "build_small": partial(speed, "build_small", "flickr8k/images/*.jpg", 7000, None),
    "build_resize": partial(speed, "build_resize", "coco/*/*.jpg", 1000, 256),
    "build_growth": growth,
}
