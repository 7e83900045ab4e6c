"""CLIP_benchmark's layout: a folder of numbered tars for each split, below its text files."""

from vlp.data.shards import storage

COUNT_FILE = "nshards.txt"
TEMPLATES_FILE = "zeroshot_classification_templates.txt"
SPLITS = ("train", "val", "test")
_TYPE_FILE = "dataset_type.txt"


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


def splits_of(root: str) -> dict[str, str]:
    """Return the folder of each split by its name, if `root` is a data set in this layout."""
    folders = {split: f"{root.rstrip('/')}/{split}" for split in SPLITS}
    return {split: each for split, each in folders.items() if shard_count(each) is not None}
