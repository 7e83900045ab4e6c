"""Find the file of a study or a suite, and check the folder for its output."""

import os
from pathlib import Path
from typing import Literal

from vlp.errors import InputError, did_you_mean, option

Kind = Literal["study", "suite"]
_FOLDERS = {"study": "studies", "suite": "suites"}


def built_in(kind: Kind) -> dict[str, Path]:
    """Return the file of each built-in study or suite, by its name."""
    folder = Path(__file__).parent / "built_in" / _FOLDERS[kind]
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def find(kind: Kind, name: str | os.PathLike[str]) -> Path:
    """Return the file at the path `name`, or else the built-in study or suite of that name."""
    if (path := Path(name).expanduser()).is_file():
        return path
    known = built_in(kind)
    stem = os.fspath(name).removesuffix(".yaml")
    if stem not in known:
        raise InputError(
            f"The {kind} {name} does not exist as a file, and is not built in. "
            f"{did_you_mean(stem, known)}"
        )
    return known[stem]


def output_folder(out: str | os.PathLike[str]) -> Path:
    """Return `out` as a path, and refuse one that is a file."""
    if (folder := Path(out).expanduser()).is_file():
        raise InputError(f"{option('out', folder)} is a file. Name a folder.")
    return folder
