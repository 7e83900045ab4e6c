"""Count a shard from the files that other tools leave beside it, and read only its two ends."""

import json
from contextlib import suppress
from typing import Any

from vlp.data.shards import storage, tar
from vlp.data.shards.scan import Contents, scan
from vlp.data.shards.storage import File


def of_folder(folder: str) -> dict[str, Any]:
    """Return counts by shard name, from open_clip's `sizes.json` and timm's `_info.json`."""
    counts: dict[str, Any] = {}
    with suppress(KeyError, TypeError, ValueError, AttributeError):
        for split in _document(f"{folder}/_info.json")["splits"].values():
            counts |= zip(split["filenames"], split["shard_lengths"], strict=True)
    return counts | _document(f"{folder}/sizes.json")


def estimate(file: File, count: Any = None) -> Contents | None:
    """Describe a shard by its first sample and by a count, by default img2dataset's for it."""
    folder, name = storage.split(file.url)
    if not name.endswith(".tar"):
        return None
    if count is None:
        count = _document(f"{folder}/{name[:-4]}_stats.json").get("successes")
    if type(count) is not int or count < 0:
        return None
    tail = storage.read_range(file, file.size - 2 * tar.BLOCK, file.size)
    if file.size % tar.BLOCK or tail != bytes(2 * tar.BLOCK):
        raise tar.DamagedTar("is cut off")
    head = storage.read_range(file, 0, min(2**21, 3 * file.size // max(1, count)))
    try:
        first = next(tar.groups(tar.members(head)))
    except (tar.DamagedTar, StopIteration):
        return None
    contents, _ = scan(head[: first[-1].start + first[-1].size].ljust(len(head) + 1024, b"\0"), 0)
    fields = dict.fromkeys(contents.text_fields, count)
    # img2dataset writes a .txt for every sample or for none, and this one may be empty.
    captioned = contents.captioned or any(member.extension == "txt" for member in first)
    return Contents(file.size, count, captioned * count, contents.labelled * count, 0, fields)


def _document(url: str) -> dict[str, Any]:
    try:
        document = json.loads(storage.read_small(url) or "{}")
    except ValueError:
        return {}
    return document if isinstance(document, dict) else {}
