"""Plain local copies of remote and compressed shards, shared by all processes on a machine."""

import gzip
import os
import shutil
import tempfile
import time
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, TypeVar

from filelock import FileLock

from vlp.data.shards import retries, storage
from vlp.data.shards.storage import File
from vlp.data.shards.tar import DamagedTar
from vlp.errors import InputError
from vlp.utils import files

T = TypeVar("T")

DEFAULT_LIMIT_GB = 200
_GZIP_MARK = b"\x1f\x8b"


def is_copied(file: File) -> bool:
    """Return whether a shard is read from a copy, and not in place."""
    return file.is_remote or file.is_compressed


def _place(file: File) -> Path:
    return files.cache_dir("shards") / f"{files.digest(file.url, file.size, file.stamp)}.tar"


def local_tar(file: File) -> Path:
    """Return the file as a plain local tar. One process fetches it while the others wait."""
    if not is_copied(file):
        return Path(file.url)
    path = _place(file)
    asked_at = time.time()
    with FileLock(path.with_suffix(".lock")):
        try:
            os.utime(path)  # A recent time keeps it from being evicted.
        except FileNotFoundError:
            # Those who stood in line must not each wait out the same outage again.
            if _marked_since(path.with_suffix(".outage"), asked_at):
                raise retries.outage(file.url, "its store does not answer") from None
            try:
                _copy(file, path)
            except retries.Outage:
                _mark(path.with_suffix(".outage"))
                raise
            except DamagedTar:  # The download may be at fault, and not the file.
                _copy(file, path)
    return path


def drop(file: File, unless_since: float | None = None) -> None:
    """Delete a shard's copy, so that its next use fetches it again.

    A copy stays if it was dropped once already since that time, as the damage is then the store's.
    """
    if is_copied(file):
        path = _place(file)
        with FileLock(path.with_suffix(".lock")):
            if unless_since is None or not _marked_since(path.with_suffix(".again"), unless_since):
                _mark(path.with_suffix(".again"))
                path.unlink(missing_ok=True)


def with_second_try(file: File, work: Callable[[Path], T]) -> T:
    """Call `work` on a shard's plain tar, and again on a new copy if it raises `DamagedTar`."""
    path = local_tar(file)
    try:
        return work(path)
    except DamagedTar:
        if not is_copied(file):
            raise
    drop(file)
    return work(local_tar(file))


def _mark(path: Path) -> None:
    path.write_text(repr(time.time()))  # A file's own time can lag the clock.


def _marked_since(path: Path, moment: float) -> bool:
    with suppress(FileNotFoundError, ValueError):
        return float(path.read_text()) >= moment
    return False


def _copy(file: File, path: Path) -> None:
    for leftover in path.parent.glob(f".{path.name}.*"):
        leftover.unlink()
    _make_room(path.parent, file.size)
    with files.atomic(path) as scratch, scratch.open("wb") as target:
        _fetch(file, target, path.parent)


def _fetch(file: File, target: BinaryIO, folder: Path) -> None:
    is_command = storage.is_command(file.url)
    if not (file.is_compressed or is_command):
        storage.download(file, target)
        return
    with tempfile.TemporaryFile(dir=folder) if file.is_remote else open(file.url, "rb") as packed:
        if file.is_remote:
            storage.download(file, packed)
        packed.seek(0)
        # A command may have unpacked the file that it names.
        is_plain = is_command and packed.read(2) != _GZIP_MARK
        packed.seek(0)
        try:
            shutil.copyfileobj(packed if is_plain else gzip.GzipFile(None, "rb", 9, packed), target)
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
