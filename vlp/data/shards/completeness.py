"""Warnings about a set of shards as a whole: gaps in its numbering, and a mix of splits."""

import math
import os
import re
from collections import defaultdict
from collections.abc import Sequence
from fnmatch import fnmatchcase
from itertools import islice

from vlp.data.shards import benchmark, storage
from vlp.data.shards.locate import is_shard_name
from vlp.data.shards.storage import File
from vlp.errors import abbreviated
from vlp.utils import console

_NUMBERED = re.compile(r"(.*?)(\d{1,18})((?:[-_]of[-_](\d{1,9}))?\D*)")
_SPLIT = re.compile(r"(?<![a-z])(train|val|test|dev|eval)(?:ing|id|idation)?(?![a-z])")
_SHOWN = 3


def warn_about(pattern: str, shard_files: Sequence[File], missing: Sequence[str] = ()) -> None:
    """Warn if a folder or a wildcard gives too few shards, or shards of several splits.

    A pattern that lists its shards is taken at its word. The caller reports the `missing` ones.
    """
    parts = pattern.split("::")
    if all("*" not in part and is_shard_name(storage.split(part)[1]) for part in parts):
        return
    urls = [storage.shown(file.url) for file in shard_files]
    _warn_of_gaps([*urls, *missing])
    _warn_of_splits(pattern, urls)


def _warn_of_gaps(urls: list[str]) -> None:
    series: dict[tuple[str, str, str, str], list[str]] = defaultdict(list)
    for url in urls:
        folder, name = storage.split(url)
        if match := _NUMBERED.fullmatch(name):
            series[folder, match[1], match[3], match[4]].append(match[2])
    for (folder, start, end, total), spellings in series.items():
        numbers = {int(number) for number in spellings}
        count = int(total) if total else None if start else benchmark.shard_count(folder)
        expected = _expected(numbers, count)
        width = min(map(len, spellings))
        absent = (f"{start}{n:0{width}d}{end}" for n in expected if n not in numbers)
        # A wildcard may have left out shards that are there.
        shown = [name for name in islice(absent, _SHOWN) if not os.path.exists(f"{folder}/{name}")]
        if shown:
            more = len(expected) - sum(number in expected for number in numbers) - len(shown)
            console.warn(
                f"Absent from the numbering of the shards in {folder}: {', '.join(shown)}"
                f"{f' and {more:,} more' if more else ''}. Restore them if a copy or a download "
                "was cut short."
            )


def _expected(numbers: set[int], count: int | None) -> range:
    """Return the numbers that a series should have. Ids, dates and offsets are no series."""
    low, high = min(numbers), max(numbers)
    if count is not None:
        first = int(low > 0 and high == count)
        return range(first, first + count)
    are_offsets = len(numbers) > 1 and math.gcd(*numbers) % 100 == 0
    is_series = low <= 1 or high - low < 2 * len(numbers)
    return range(low, high + 1) if is_series and not are_offsets else range(0)


def _shared_start(names: list[str]) -> str:
    return os.path.commonprefix(names)  # noqa: RUF071 (it may end inside a file's name)


def _warn_of_splits(pattern: str, urls: list[str]) -> None:
    shared = _shared_start(urls)
    root = len(shared) - len(re.split(r"[/\\]", shared)[-1])
    if not _SPLIT.search("\n".join(url[root:] for url in urls).lower()):
        return
    by_split = defaultdict(list)
    for url in urls:
        words = _SPLIT.findall(url[root:].lower())
        by_split[words[-1] if words else "train"].append(url[root:])
    if len(by_split) < 2:
        return
    main = "train" if "train" in by_split else max(by_split)
    others = sorted(name for split, names in by_split.items() if split != main for name in names)
    wildcard = (_shared_start(by_split[main]).rstrip("0123456789") or "[0-9]") + "*"
    is_exact = all(fnmatchcase(n, wildcard) for n in by_split[main]) and not any(
        fnmatchcase(name, wildcard) for name in others
    )
    can_list = is_exact and not storage.is_http(shared)
    example = f", as in '{shared[:root]}{wildcard}'" if can_list else ""
    console.warn(
        f"{storage.shown(pattern)} mixes splits: {abbreviated(others)} would be read with "
        f"{by_split[main][0]} and its like. Name the shards of one split{example}."
    )
