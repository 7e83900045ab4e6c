"""The files that a build leaves beside its shards, read alike from a disk and from a URL."""

from typing import Any

from vlp.data.shards import storage
from vlp.errors import InputError
from vlp.utils import console, files

VERSION = 1
CLASS_NAMES_FILE = "classnames.txt"
GROUP_FILE = "vlp-group.txt"
LEGEND_FILE = "vlp-masks.json"
RECORD_FILE = "vlp-build.json"
SPLIT_FOLDERS = ("train", "val")


def build_record(folder: str) -> dict[str, Any]:
    """Return the record of the build that wrote these shards. It is empty for another tool's."""
    parent, name = storage.split(folder)
    for place in (folder, parent) if name in SPLIT_FOLDERS else (folder,):
        url = f"{place}/{RECORD_FILE}"
        if (text := storage.read_small(url)) is not None:
            return files.parse_json(text, storage.shown(url), "vlp-build", VERSION)
    return {}


def read(folder: str, name: str, above: bool = True) -> tuple[str, bytes] | None:
    """Return a side file's address and bytes, from `folder` or, with `above`, from one folder up.

    A build's record holds a copy of each side file. People may edit these files, so only what no
    editor leaves is refused: the same length with other bytes, or a cut-off end.
    """
    url = f"{folder}/{name}"
    if (written := build_record(folder).get("side_files", {}).get(name)) is None:
        if above:
            return storage.read_beside(folder, name)
        return (url, data) if (data := storage.read_small(url)) else None
    written = written.encode()
    if (data := storage.read_small(url)) is None:
        console.warn(f"{url} is missing, so its copy in {RECORD_FILE} is used.")
        return url, written
    if data.strip() != written.strip() and (len(data) == len(written) or written.startswith(data)):
        raise InputError(
            f"{url} is damaged: it is not what the build wrote. Delete it to use the build's own "
            "copy. If you edited it, add a space at the end of its first line."
        )
    return url, data


def group_column(folder: str) -> str | None:
    """Return the column by which the build of these shards kept groups together."""
    if found := read(folder, GROUP_FILE, above=False):
        return found[1].decode("utf-8", "replace").strip()
    return build_record(folder).get("plan", {}).get("group_column")
