"""`inspect_cache` and `prune_cache`: what `VLP_CACHE` holds, and the removal of what is old."""

import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from vlp.errors import InputError, did_you_mean, option
from vlp.utils import files, host
from vlp.utils.arguments import as_strings
from vlp.utils.typed_result import TypedResult

# Nothing outside these folders is ever deleted, since `VLP_CACHE` may name any folder.
KINDS = {
    "shards": "copies of remote and compressed shards",
    "index": "indexes of shards that cannot be written to",
    "features": "frozen encoders' features, for training, evaluation and the tools",
    "captions": "captions of shards, for training on cached features",
    "evaluation": "features that the first release kept apart, which nothing reads",
    "token-counts": "counts of tokens",
    "words": "vocabularies of words",
    "selections": "the rows that lists of keys select",
    "search": "clusters of indexes, for approximate search",
}
USUAL_DAYS = 30
_DAY = 86_400


class CacheResult(TypedResult):
    """What the cache holds, and what a pruning has removed from it."""

    folder: Path
    bytes: int
    kinds: dict[str, dict[str, float]]
    """For each kind, its `entries`, its `bytes`, and the `days_unused` of its oldest entry."""
    removed_entries: int = 0
    removed_bytes: int = 0


class _Entry(NamedTuple):
    used_at: float
    size: int
    path: Path


@host.library_call()
def inspect_cache() -> CacheResult:
    """Count the entries and the bytes of each kind in the cache."""
    kinds = {}
    for kind in KINDS:
        entries = _entries(kind)
        oldest = min((entry.used_at for entry in entries), default=time.time())
        kinds[kind] = {
            "entries": sum(entry.size > 0 for entry in entries),
            "bytes": sum(entry.size for entry in entries),
            "days_unused": round((time.time() - oldest) / _DAY, 1),
        }
    total = sum(each["bytes"] for each in kinds.values())
    return CacheResult(folder=str(files.cache_dir()), bytes=total, kinds=kinds)


@host.library_call()
def prune_cache(
    kinds: str | Iterable[str] = (),
    *,
    older_than: float | None = None,
    keep_gb: float | None = None,
    dry_run: bool = False,
) -> CacheResult:
    """Remove entries of the cache, the least recently used first. All can be made again.

    Args:
        kinds: The kinds to prune. By default, all.
        older_than: Remove what has not been used for so many days. With no `keep_gb`, it is 30.
        keep_gb: Remove entries until these kinds take no more than this.
        dry_run: Count what would go, and remove nothing.
    """
    chosen = as_strings("kinds", kinds) or list(KINDS)
    if unknown := [kind for kind in chosen if kind not in KINDS]:
        raise InputError(f"The cache has no kind '{unknown[0]}'. {did_you_mean(unknown[0], KINDS)}")
    for name, value in (("older_than", older_than), ("keep_gb", keep_gb)):
        if value is not None and not value >= 0:
            raise InputError(f"{option(name, value)} is not a number from 0.")
    days = USUAL_DAYS if older_than is None and keep_gb is None else older_than
    entries = sorted(entry for kind in set(chosen) for entry in _entries(kind))
    left = before = sum(entry.size for entry in entries)
    removed = 0
    for entry in entries:
        is_old = days is not None and entry.used_at <= time.time() - days * _DAY
        if not (is_old or (keep_gb is not None and left > keep_gb * 1e9)):
            break
        if not dry_run:
            files.remove(entry.path)
        left -= entry.size
        removed += entry.size > 0
    return CacheResult(inspect_cache(), removed_entries=removed, removed_bytes=before - left)


def _entries(kind: str) -> list[_Entry]:
    """List a kind's files and folders. One that a running job removes meanwhile is left out."""
    entries = []
    for path in (files.cache_dir() / kind).glob("*"):
        with suppress(FileNotFoundError):
            own = path.lstat()
            inner = [] if path.is_symlink() else [each.lstat() for each in path.rglob("*")]
            size = sum(each.st_size for each in (inner if path.is_dir() else [own]))
            entries.append(_Entry(max(each.st_mtime for each in [own, *inner]), size, path))
    return entries
