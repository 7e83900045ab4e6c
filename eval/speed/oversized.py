"""Input far beyond real use. Each function writes it into a folder, and returns its command."""

import io
import json
import tarfile
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import openpyxl
from openpyxl.styles import Font
from PIL import Image

Words = list[Any]
_ROW = '{"image": "a.jpg", "caption": "a cat"}\n'


def _build(table: Path) -> Words:
    Image.new("RGB", (32, 32)).save(table.parent / "a.jpg")
    return ["shards", "build", table, "--out", table.parent / "out"]


def _train(folder: Path, recipe: str, *keys: str) -> Words:
    (folder / "recipe.yaml").write_text(f"base: tiny/superclass\n{recipe}")
    return ["train", folder / "recipe.yaml", f"run_dir={folder / 'run'}", *keys]


def _workbook(rows: int) -> openpyxl.Workbook:
    book = openpyxl.Workbook()
    for row in [("image", "caption")] + [("a.jpg", "a cat")] * rows:
        book.worksheets[0].append(row)
    return book


def json_line(folder: Path) -> Words:
    long = json.dumps({"image": "a.jpg", "caption": "a cat", "note": "a" * 50_000_000})
    (folder / "rows.jsonl").write_text(f"{_ROW}{long}\n{_ROW}")
    return _build(folder / "rows.jsonl")


def caption(folder: Path) -> Words:
    Image.new("RGB", (32, 32)).save(image := io.BytesIO(), "JPEG")
    with tarfile.open(folder / "a.tar", "w") as tar:
        for name, content in (("a.jpg", image.getvalue()), ("a.txt", b"a cat " * 3_700_000)):
            member = tarfile.TarInfo(name)
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    return ["shards", "build", folder / "a.tar", "--out", folder / "out"]


def nested_anchors(folder: Path) -> Words:
    levels = [f"k{n + 1}: &k{n + 1} [{', '.join([f'*k{n}'] * 10)}]" for n in range(9)]
    return _train(folder, "\n".join(["k0: &k0 [a]", *levels]))


def looping_anchor(folder: Path) -> Words:
    return _train(folder, "data: &data {train: *data}")


def brace_range(folder: Path) -> Words:
    return ["shards", "inspect", f"{folder}/{{000000000..999999999}}.tar"]


def batch_size(folder: Path) -> Words:
    return _train(folder, "", "train.batch_size=1000000000")


def xlsx_cell(folder: Path) -> Words:
    _workbook(1).save(plain := io.BytesIO())
    with (
        zipfile.ZipFile(plain) as source,
        zipfile.ZipFile(folder / "a.xlsx", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as target,
    ):
        for name in source.namelist():
            before, cell, after = source.read(name).partition(b"a cat")
            with target.open(name, "w") as part:
                part.writelines([before, *[cell * 1_000_000] * 120, after])
    return _build(folder / "a.xlsx")


def json_spaces(folder: Path) -> Words:
    padded = '{"image": "a.jpg", "caption": "a cat", }' + " " * 60_000 + "x\n"
    (folder / "rows.jsonl").write_text(_ROW * 3 + padded)
    return _build(folder / "rows.jsonl")


def xlsx_styles(folder: Path) -> Words:
    book = _workbook(1000)
    for row in range(1, 1002):
        book.worksheets[0].cell(row, 16_384).font = Font(bold=True)
    book.save(folder / "a.xlsx")
    return _build(folder / "a.xlsx")


def _by_name(*cases: Callable[[Path], Words]) -> dict[str, Callable[[Path], Words]]:
    return {case.__name__: case for case in cases}


REFUSED = _by_name(
    json_line, caption, nested_anchors, looping_anchor, brace_range, batch_size, xlsx_cell
)
READ = _by_name(json_spaces, xlsx_styles)
