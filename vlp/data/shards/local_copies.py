"""Plain local copies of remote and compressed shards, shared by all processes on a machine."""

import gzip
import os
import shutil
import tempfile
import zlib
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock

from vlp.data.shards import storage
from vlp.data.shards.storage import File
from vlp.data.shards.tar import DamagedTar
from vlp.errors import InputError
from vlp.utils import files

DEFAULT_LIMIT_GB = 200


def local_tar(file: File) -> Path:
    """Return the file as a plain local tar. One process fetches it while the others wait."""
    if not (file.is_remote or file.is_compressed):
        return Path(file.url)
    folder = files.cache_dir("shards")
    path = folder / f"{files.digest(file.url, file.size, file.stamp)}.tar"
    with FileLock(path.with_suffix(".lock")):
        try:
            os.utime(path)  # A recent time keeps it from being evicted.
        except FileNotFoundError:
            for leftover in folder.glob(f".{path.name}.*"):
                leftover.unlink()
            _make_room(folder, file.size)
            with files.atomic(path) as scratch, scratch.open("wb") as target:
                _fetch(file, target, folder)
    return path


def _fetch(file: File, target: BinaryIO, folder: Path) -> None:
    if not file.is_compressed:
        storage.download(file, target)
        return
    with tempfile.TemporaryFile(dir=folder) if file.is_remote else open(file.url, "rb") as packed:
        if file.is_remote:
            storage.download(file, packed)
            packed.seek(0)
        try:
            shutil.copyfileobj(gzip.GzipFile(fileobj=packed, mode="rb"), target)
        except EOFError as error:
            raise DamagedTar("is cut off") from error
        except (gzip.BadGzipFile, zlib.error) as error:
            raise DamagedTar("is not a whole gzip file") from error


def _make_room(folder: Path, needed: int) -> None:
    """Drop the least recently opened copies. A reader that has one open keeps reading it."""
    copies = []
    for path in folder.glob("*.tar"):
        with suppress(FileNotFoundError):
            status = path.stat()
            copies.append((status.st_mtime_ns, status.st_size, path))
    used = sum(size for _, size, _ in copies)
    limit = _limit(shutil.disk_usage(folder).free + used)
    for _, size, path in sorted(copies):
        if used + needed <= limit:
            break
        with suppress(OSError):
            path.unlink()
        used -= size


def _limit(available: int) -> float:
    given = os.environ.get("VLP_SHARD_CACHE_GB")
    try:
        return float(given) * 1e9 if given else min(DEFAULT_LIMIT_GB * 1e9, available / 2)
    except ValueError as error:
        raise InputError(f"VLP_SHARD_CACHE_GB is '{given}'. Set it to a number.") from error
