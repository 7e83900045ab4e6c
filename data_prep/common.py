"""What the scripts share: their command line, records, and building each split."""

import argparse
import io
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from vlp.cli.parsing import positive
from vlp.cli.shards import build_text
from vlp.data import build_shards
from vlp.data.images.file_slice import FileSlice
from vlp.data.sources import Record, Rejected, Source
from vlp.errors import FLAGS, InputError, VlpError, options_spelled

Splits = Iterator[tuple[str, Source]]


def parser(about: str | None, resizes: bool = True) -> argparse.ArgumentParser:
    """Make a script's parser, with the data set's root, `--out` and any `--shortest-side`."""
    result = argparse.ArgumentParser(
        description=about, formatter_class=argparse.RawTextHelpFormatter
    )
    result.add_argument("root", type=Path, help="the data set's folder, as described above")
    result.add_argument("--out", type=Path, required=True, help="gets a folder for each split")
    result.add_argument("--overwrite", action="store_true", help="replace an earlier build")
    if resizes:
        result.add_argument("--shortest-side", type=positive, metavar="PX", help="shrink images")
    return result


def run(arguments: argparse.ArgumentParser, splits: Callable[[argparse.Namespace], Splits]) -> None:
    """Parse the command line, and build shards of each split that `splits` yields."""
    options = arguments.parse_args()
    shortest_side = getattr(options, "shortest_side", None)
    try:
        sources = list(splits(options))
        if not sources:
            raise InputError(f"{options.root} does not have the layout that --help shows.")
        for name, source in sources:
            out = options.out / name
            with options_spelled(FLAGS):
                built = build_shards(
                    source, out, shortest_side=shortest_side, overwrite=options.overwrite
                )
            print(build_text(built, out))
    except FileNotFoundError as error:
        print(f"{error.filename} is missing. --help shows the layout.", file=sys.stderr)
        sys.exit(InputError.exit_code)
    except VlpError as error:
        print(error, file=sys.stderr)
        sys.exit(error.exit_code)


def file_record(
    path: Path, label: str | None = None, masks: dict[str, Path] | None = None, **extras: Any
) -> Record | Rejected:
    """Make a record of an image file. Each mask is stored unchanged, as `KEY.NAME.png`."""
    files = {"image": path} | {f"{name}.png": mask for name, mask in (masks or {}).items()}
    if missing := [kind for kind, file in files.items() if not file.is_file()]:
        return Rejected(None, path.name, f"missing {missing[0].removesuffix('.png')}")
    slices: dict[str, Any] = {k: FileSlice(str(f), 0, f.stat().st_size) for k, f in files.items()}
    return Record(path.name, slices.pop("image"), label=label, extras=extras, members=slices)


def numbered_names(path: Path) -> dict[int, str]:
    """Read a data set's lines of the form `7: name`."""
    lines = (line.partition(":") for line in path.read_text("utf-8").splitlines() if line.strip())
    return {int(number): name.strip() for number, _, name in lines}


def as_png(pixels: np.ndarray) -> bytes:
    """Encode a picture or a mask without loss."""
    Image.fromarray(pixels).save(png := io.BytesIO(), "PNG")
    return png.getvalue()


def pixel_record(name: str, pixels: np.ndarray, label: str | None) -> Record:
    """Make a lossless record of (height, width, 3) pixels. Equal images stay separate samples."""
    return Record(name, as_png(pixels), label=label, identity=name)
