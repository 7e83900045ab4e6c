"""The folder of an export, and the record that tells whether a later export may replace it."""

import re
from pathlib import Path
from typing import Any

from vlp.errors import InputError, option
from vlp.models.image.towers.base import EXPORT_RECORD
from vlp.utils import files

KIND, VERSION = "vlp-export", 1
RECORD_FILE = EXPORT_RECORD


def check_folder(out: Path, model: str) -> None:
    """Refuse a folder that holds the model, or anything but an unedited earlier export."""
    named = option("out", out)
    if out.exists() and not out.is_dir():
        raise InputError(f"{named} is a file. Name a folder.")
    if out.resolve() == Path.cwd():
        raise InputError(f"{named} is the current folder. Name a new one, such as export.")
    source = Path(re.sub(r"^(hf|(open_clip|timm):local-dir):", "", model)).expanduser().resolve()
    if source.exists() and source.is_relative_to(out.resolve()):
        raise InputError(f"{named} holds the model itself. Name a new folder.")
    record = out / RECORD_FILE
    digests = files.read_json(record, KIND, VERSION).get("sha256", {}) if record.exists() else {}
    for name in file_names(out):
        if name not in digests:
            raise InputError(f"{named} holds {name}. Name a new folder.")
        if digests[name] != files.file_digest(out / name):
            raise InputError(f"{out / name} was changed after its export. Name a new folder.")


def file_names(folder: Path) -> list[str]:
    """List every file below the folder but the record, as sorted relative paths."""
    # Python leaves the first folder when it imports `encode.py`, and a hub upload the second.
    paths = (
        p for p in folder.rglob("*") if not p.is_dir() and not _is_cache(p.relative_to(folder))
    )
    return sorted(p.relative_to(folder).as_posix() for p in paths if p != folder / RECORD_FILE)


def _is_cache(path: Path) -> bool:
    return path.parts[0] == "__pycache__" or path.parts[:2] == (".cache", "huggingface")


def write_record(folder: Path, summary: dict[str, Any]) -> None:
    """Store an export's summary in its folder, with the SHA-256 of each file."""
    digests = {name: files.file_digest(folder / name) for name in file_names(folder)}
    files.write_json(folder / RECORD_FILE, KIND, VERSION, summary | {"sha256": digests})
