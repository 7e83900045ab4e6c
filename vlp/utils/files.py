"""Atomic writes, versioned JSON and the user's cache folder."""

import errno
import hashlib
import json
import os
import re
import shutil
import stat
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from vlp.errors import InputError, VlpError, option

PARTIAL = ".partial"
_FULL_DISK = re.compile("No space left on device|Disk quota exceeded|disk is full")


def cache_dir(*parts: str) -> Path:
    """Return a folder under `VLP_CACHE`, by default `~/.cache/vlp`. All of it can be remade."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = Path(os.environ.get("VLP_CACHE") or home / "vlp", *parts)
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def digest(*parts: object) -> str:
    """Return a short, stable hash of JSON-like values."""
    text = json.dumps(parts, sort_keys=True, default=str)
    return hashlib.sha256(text.encode()).hexdigest()[:24]


def file_digest(path: Path) -> str:
    """Return the SHA-256 of a file, in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def is_writable(folder: Path) -> bool:
    """Whether a folder may be written to. Even for root, one without write bits may not."""
    return os.access(folder, os.W_OK) and bool(folder.stat().st_mode & (stat.S_IWUSR | 0o022))


def _sync(path: Path) -> None:
    if os.name == "nt" and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def remove(path: Path) -> None:
    """Delete a file, a link or a whole folder, if it exists."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _scratch_beside(path: Path) -> Path:
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}{PARTIAL}")


@contextmanager
def writing_to(path: Path) -> Iterator[None]:
    """Name `path` in the block's failed writes, which many libraries raise as their own errors."""
    try:
        yield
    except OSError as error:
        if error.errno and not error.filename:
            error.filename = str(path)
        raise
    except Exception as error:
        if isinstance(error, VlpError) or not _FULL_DISK.search(str(error)):
            raise
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(path)) from error


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a scratch path; the file or folder made there becomes `path` whole, or not at all."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = _scratch_beside(path)
    try:
        with writing_to(path):
            yield scratch
            for written in [*scratch.rglob("*"), scratch]:
                _sync(written)
            if scratch.is_dir() and path.is_dir():
                replaced = path.rename(_scratch_beside(path))  # No rename replaces a full folder.
                scratch.rename(path)
                remove(replaced)
            else:
                scratch.replace(path)
            _sync(path.parent)
    finally:
        remove(scratch)


def remove_partials(folder: Path) -> None:
    """Clear what a killed writer left. The caller must be the folder's only writer."""
    for path in folder.glob(f".*{PARTIAL}"):
        remove(path)


def check_replaceable(path: Path, mark: str) -> None:
    """Refuse, before any work, to write over anything but an earlier output that holds `mark`."""
    if path.is_dir():
        raise InputError(f"{option('out', path)} is a folder. Name a file.")
    if path.exists() and path.stat().st_size:
        with path.open("rb") as file:
            if mark.encode() not in file.read(4096):
                raise InputError(
                    f"{option('out', path)} exists, and is no earlier output. Name another."
                )


def write_text(path: Path, text: str) -> None:
    """Write a UTF-8 text file atomically."""
    with atomic(path) as scratch:
        scratch.write_text(text, encoding="utf-8", newline="\n")


def json_text(kind: str, version: int, content: dict[str, Any], indent: int | None = None) -> str:
    """Return JSON with the name and the version of its format, and a digest of its content."""
    as_read = json.loads(json.dumps(content))
    for key in ("format", "version", "digest"):  # The content may come from such a file.
        as_read.pop(key, None)
    document = {"format": kind, "version": version, **as_read, "digest": digest(as_read)}
    return json.dumps(document, indent=indent) + "\n"


def write_json(path: Path, kind: str, version: int, content: dict[str, Any]) -> None:
    """Write a `json_text` to a file, atomically."""
    write_text(path, json_text(kind, version, content, indent=1))


def parse_json(text: str | bytes, where: object, kind: str, version: int) -> dict[str, Any]:
    """Read what `write_json` wrote, refusing damage, another format or a newer version.

    The first release wrote no digest, so a file without one is taken as it is.
    """
    try:
        document = json.loads(text)
    except ValueError as error:
        raise InputError(f"{where} is damaged: {error}. Restore it from a copy.") from error
    if not isinstance(document, dict) or document.pop("format", None) != kind:
        raise InputError(f"{where} is not a {kind} file. Check the path.")
    stored = document.pop("version", None)
    if not isinstance(stored, int):
        raise InputError(f"{where} is damaged: its version is {stored!r}. Restore it from a copy.")
    if stored > version:
        raise NewerFormat(
            f"{where} has {kind} version {stored}, and this vlp reads up to {version}. Upgrade vlp."
        )
    if "digest" in document and document.pop("digest") != digest(document):
        raise InputError(
            f"{where} is damaged: it does not match its checksum. Restore it from a copy, or if "
            'you edited it, delete its last key, "digest".'
        )
    return document


def read_json(path: Path, kind: str, version: int) -> dict[str, Any]:
    """Read a file that `write_json` wrote, with the checks of `parse_json`."""
    return parse_json(path.read_bytes(), path, kind, version)


class NewerFormat(InputError):
    """A later release wrote this file. It is not damaged, and must not be replaced."""
