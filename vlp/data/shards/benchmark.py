"""CLIP_benchmark's layout: a folder of numbered tars for each split, below its text files."""

import re
from pathlib import Path

from vlp.data.shards import addresses, storage

COUNT_FILE = "nshards.txt"
TEMPLATES_FILE = "zeroshot_classification_templates.txt"
SPLITS = ("train", "val", "test")
_TYPE_FILE = "dataset_type.txt"
_FILE = re.compile(r"\.(tar|t?gz|parquet|arrow|[ct]sv|jsonl?|xlsx|txt)$", re.IGNORECASE)


def shard_count(folder: str) -> int | None:
    """Return how many shards a split should have, or None if the folder is no such split."""
    text = (storage.read_small(f"{folder}/{COUNT_FILE}") or b"").decode("utf-8-sig", "replace")
    return int(text) if text.strip().isdecimal() else None


def has_caption_lines(folder: str) -> bool:
    """Return whether each line of a sample's `.txt` in this folder is a caption of its own."""
    if shard_count(folder) is not None:
        return True
    kind = storage.read_beside(folder, _TYPE_FILE)
    return kind is not None and kind[1].strip().lower().endswith(b"retrieval")


def as_folder(source: str) -> str | None:
    """Return the path or the URL of a source that is a folder, or may be a remote one."""
    if not storage.is_remote(source):
        return str(path) if (path := Path(source).expanduser()).is_dir() else None
    is_pattern = any(mark in source for mark in "*?{") or "::" in source.rpartition("]")[2]
    folder = source.removesuffix(addresses.query(source)).rstrip("/")
    return None if is_pattern or addresses.is_command(source) or _FILE.search(folder) else folder


def split_folder(source: str, *splits: str) -> str | None:
    """Return the folder of the first of these splits, if `source` is a root in this layout."""
    folders = [f"{root}/{split}" for split in splits] if (root := as_folder(source)) else []
    return next((folder for folder in folders if shard_count(folder) is not None), None)
