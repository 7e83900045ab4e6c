"""What `build_shards` and the other functions on shards return."""

from pathlib import Path
from typing import Any

from vlp.utils.typed_result import TypedResult


class BuildResult(TypedResult):
    """The counts of a finished build."""

    samples: int
    shards: int
    rejected: int
    """How many of the source's rows were left out. `rejected.jsonl` lists them."""
    rejected_by_reason: dict[str, int]
    splits: dict[str, int] | None = None
    """The samples in `train` and in `val`, if the build had a `val_fraction`."""
    left_out: dict[str, int] | None = None
    """The rows that `split` and `where` did not choose, and the captions that the source flags."""
    doubtful_captions: dict[str, int] | None = None
    """How many of the captions that were kept are a `file name` or `raw JSON`."""
    preview: list[dict[str, Any]] | None = None
    """With `preview`, the first pairs, each with its `image`, `captions` and `labels`."""


class InspectResult(TypedResult):
    """Statistics of a set of shards. Those from `damaged` on describe the `samples_read`."""

    samples: int
    shards: int
    rejected: int
    """How many rows the build left out."""
    bytes: int
    captioned: int
    labelled: int
    samples_per_shard: dict[str, int]
    """The `min`, `median` and `max`. `shorter_side` and `caption_tokens` have the same keys."""
    samples_read: int
    damaged: int
    duplicates: int
    """How many images have the same bytes as an earlier one."""
    shorter_side: dict[str, int]
    captions: int
    caption_tokens: dict[str, int]
    share_cut: float
    """The share of the captions that are longer than CLIP's context."""
    commonest_tokens: list[dict[str, Any]]
    """Up to 20 dicts, each with a `token` and the number of `captions` that hold it."""
    commonest_words: list[dict[str, Any]]
    """The same for each whole `word`, which stays legible in any script."""


class VerifyResult(TypedResult):
    """The outcome of decoding every sample."""

    samples: int
    shards: int
    ok: bool
    damage: list[dict[str, str | None]]
    """Each `problem` with its `shard`, and with its `sample` unless the whole shard is at fault."""


class IndexResult(TypedResult):
    """The counts of a new index."""

    samples: int
    shards: int
    from_side_files: int
    """How many shards were counted from img2dataset's `_stats.json`, without being read."""
    index: list[str]
    """The path or URL of each folder's `vlp-index.json`."""


class IdfResult(TypedResult):
    """The counts of a new IDF table."""

    out: Path
    captions: int
    cut: int
    """How many captions lost tokens to the context length."""
    damaged: int
    tokenizer: str
    tokens: int
    """How many distinct tokens occur."""


class WordsResult(TypedResult):
    """The counts of a new vocabulary of WordNet nouns."""

    out: Path
    captions: int
    without_a_noun: int
    damaged: int
    words: int
    left_out: int
    """How many nouns were too rare for `size` or `min_count`."""
