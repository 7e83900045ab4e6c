"""img2dataset's default output: numbered folders that hold each image beside its text and JSON."""

import os
from pathlib import Path

from vlp.data.images.file_slice import FileSlice
from vlp.data.images.picture import is_image_name
from vlp.data.limits import UNREADABLE_FILE, BadSample
from vlp.data.shards.sample import Sample
from vlp.data.sources.cells import json_safe
from vlp.data.sources.records import Record, Rejected, Rows, Source, tidy_captions
from vlp.errors import InputError

KIND = "img2dataset's files"


def refuse_side_file(path: Path) -> None:
    """Refuse the table that img2dataset leaves beside each folder or tar, which lists URLs."""
    stem = str(path).removesuffix(".parquet")
    if _has_stats(Path(stem)) and (Path(stem).is_dir() or Path(f"{stem}.tar").is_file()):
        raise InputError(
            f"{path} is img2dataset's list of its downloads. Give its folder, "
            f"{path.absolute().parent}."
        )


def download_folders(path: Path) -> list[Path]:
    """Return the folders of images, if `path` is img2dataset's output or one folder of it."""
    if _has_stats(path.absolute()):
        return [path]
    # A folder whose download was cut short has no stats yet, but its images are whole.
    numbered = sorted(path / name for name in os.listdir(path) if name.isdecimal())
    folders = [each for each in numbered if each.is_dir()]
    return folders if any(map(_has_stats, folders)) else []


def read_downloads(folders: list[Path], caption_field: str | None) -> Source:
    """Read img2dataset's folders as its shards are read. The JSON's fields are kept."""

    def rows() -> Rows:
        for folder in folders:
            for name in sorted(filter(is_image_name, os.listdir(folder))):
                shown = f"{folder.absolute().name}/{name}"
                try:
                    yield _record(folder.absolute() / name, shown, caption_field)
                except OSError as error:
                    yield Rejected(None, shown, UNREADABLE_FILE, error.strerror or "")
                except BadSample as problem:
                    yield Rejected(None, shown, problem.reason, problem.detail)

    return Source(KIND, rows())


def _has_stats(folder: Path) -> bool:
    return folder.name.isdecimal() and Path(f"{folder}_stats.json").is_file()


def _whole(path: Path) -> FileSlice:
    return FileSlice(str(path), 0, path.stat().st_size)


def _record(image: Path, name: str, caption_field: str | None) -> Record:
    beside = {role: image.with_suffix(f".{role}") for role in ("txt", "json")}
    sample = Sample.of(
        {role: _whole(file).read() for role, file in beside.items() if file.exists()}
    )
    captions = tidy_captions(sample.captions(caption_field))
    if not captions and (caption_field or "txt" in sample.roles):
        raise BadSample("no caption")
    return Record(name, _whole(image), captions, extras=json_safe(sample.metadata()))
