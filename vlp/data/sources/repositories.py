"""Find the table files that a Hugging Face repository, a pattern or a URL names."""

import glob
import os
import re
from pathlib import Path
from typing import IO

from vlp.data.shards import addresses, storage
from vlp.data.shards.local_copies import local_tar
from vlp.data.shards.tar import DamagedTar
from vlp.data.sources.columns import SPLIT_NAMES
from vlp.data.sources.folders import holds_images
from vlp.data.sources.records import SourceOptions
from vlp.data.sources.row_filter import wanted_splits
from vlp.errors import InputError, abbreviated, did_you_mean, option
from vlp.utils import console
from vlp.utils.text_io import open_bytes

_COLUMNAR = (".parquet", ".arrow", ".feather")
_TABLE_NAME = re.compile(r".*\.(csv|tsv|jsonl?|ndjson|xlsx|parquet|arrow|feather)(\.gz)?", re.I)
_CARDS = ("README.md", "dataset_dict.json", ".gitattributes")
_NUMBER = re.compile(r"(-\d+(-of-.*)?)?$")
_DEPTH = 3


class Address(str):
    """A URL that messages show without its password or its signed query."""

    def __str__(self) -> str:
        return storage.shown(self[:])

    def __format__(self, _: str) -> str:
        return str(self)


def is_table_name(source: str) -> bool:
    """Return whether a path, a pattern or a URL ends as a table's file does."""
    return bool(_TABLE_NAME.fullmatch(storage.split(source)[1]))


def is_columnar(source: Path | str) -> bool:
    """Return whether a path or a URL ends as a Parquet or an Arrow file does."""
    return storage.split(os.fspath(source))[1].lower().endswith(_COLUMNAR)


def is_repository(folder: Path) -> bool:
    """Return whether a folder has one of the files that stand at a repository's root."""
    return any((folder / name).is_file() for name in _CARDS)


def open_file(path: Path | str) -> IO[bytes]:
    """Open a table's bytes. A remote file is copied to the cache of shards first."""
    if isinstance(path, Path):
        return open_bytes(path)
    try:
        return open_bytes(local_tar(storage.stat(path[:])))
    except FileNotFoundError as error:
        raise InputError(f"{path} does not exist. Check the address.") from error
    except DamagedTar as error:
        raise InputError(f"{path} is not a whole gzip file. Check the address.") from error


def matching(pattern: str) -> list[Path | str]:
    """Return the files that a URL, a glob or a brace pattern names."""
    paths: list[Path | str] = []
    for part in addresses.expand_braces(pattern):
        matches = _matches(part)
        if not matches:
            raise InputError(f"{storage.shown(part)} does not exist. Check the path.")
        paths += [Address(each) if storage.is_remote(each) else Path(each) for each in matches]
    return paths


def _matches(part: str) -> list[str]:
    if not storage.is_remote(part):
        return sorted(glob.glob(os.path.expanduser(part), recursive=True))
    return sorted(storage.matching(part)) if "*" in part else [part]


def columnar_files(folder: Path) -> list[Path]:
    """List a folder's Parquet or Arrow files, from the first level that has some.

    Below a folder of images, only files that are named as Hugging Face names them count.
    """
    if paths := _columnar_at(folder, 0):
        return paths
    has_images = holds_images(folder)
    if has_images and not is_repository(folder):
        return []
    for depth in range(1, 1 + _DEPTH):
        paths = _columnar_at(folder, depth)
        if paths := [p for p in paths if not has_images or _place(p)[1][0] in SPLIT_NAMES]:
            return paths
    return []


def _columnar_at(folder: Path, depth: int) -> list[Path]:
    for ending in _COLUMNAR:
        any_case = "".join(f"[{letter}{letter.upper()}]" for letter in ending)
        paths = [
            path
            for path in sorted(folder.glob("*/" * depth + f"*{any_case}"))
            if not any(part.startswith(".") for part in path.relative_to(folder).parts)
            # `datasets` keeps the results of `map` and `filter` beside the data.
            and not re.fullmatch(r"cache-.*\.arrow|metadata\.parquet", path.name)
        ]
        if paths:
            return paths
    return []


def of_split(
    source: object, paths: list[Path | str], options: SourceOptions
) -> tuple[list[Path | str], bool]:
    """Keep the files of the wanted splits, and return whether the files' names gave the splits."""
    places = {path: _place(path) for path in paths}
    subsets = sorted({subset for subset, _ in places.values()})
    if isinstance(source, Path) and len(subsets) > 1 and len({Path(p).parent for p in paths}) > 1:
        raise InputError(
            f"{source} holds several data sets. Give one of {abbreviated(subsets, 8)}."
        )
    known = sorted({names[0] for _, names in places.values()})
    are_splits = not SPLIT_NAMES.isdisjoint(known)
    if not (wanted := wanted_splits(options)):
        listed = f"{source} holds the splits {abbreviated(known, 10)}"
        if len(known) > 1 and are_splits:
            raise InputError(f"{listed}. Choose with {option('split')}.")
        if len(known) > 1 and all("-of-" in str(path) for path in paths):
            console.warn(f"{listed}, and all are read. Choose with {option('split')}.")
        return paths, False
    every = {name for _, names in places.values() for name in names}
    if every.isdisjoint(wanted) and not (are_splits and len(known) > 1):
        return paths, False  # A column may hold the splits.
    for split in set(wanted) - every:
        raise InputError(f"{source} has no split '{split}'. {did_you_mean(split, known)}")
    return [path for path in paths if set(wanted) & {*places[path][1]}], True


def _place(path: Path | str) -> tuple[str, tuple[str, str]]:
    """Return the folder of a file's data set, and its split's short and full names.

    Hugging Face writes SPLIT-00000-of-00004.parquet, SPLIT/0000.parquet or NAME-SPLIT.arrow.
    """
    folder, name = storage.split(os.fspath(path))
    above, parent = storage.split(folder)
    full = _NUMBER.sub("", name.rpartition(".")[0], count=1).casefold()
    short = re.sub(r"_\d+$", "", full).rpartition("-")[2]
    if short in SPLIT_NAMES:
        return (above if parent.casefold() == short else folder), (short, full)
    if parent.casefold() in SPLIT_NAMES or re.fullmatch(r"data|\d+", full):
        return above, (parent.casefold(), full)
    return folder, (full, full)
