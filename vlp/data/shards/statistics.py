"""`vlp shards inspect`, and token counts for the IDF and for vocabularies."""

import hashlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vlp import console, files
from vlp.data import parallel
from vlp.data.images import Picture
from vlp.data.limits import Unusable
from vlp.data.shards import output, storage
from vlp.data.shards.index import Shard, open_shards, require_captions
from vlp.data.shards.reader import ShardReader
from vlp.text import tokenizer
from vlp.text.tokens import TextForm

IDF_VERSION = 1
_CHUNK = 2048


@dataclass
class TokenCounts:
    captions: int = 0
    frequency: NDArray[np.int64] = field(
        default_factory=lambda: np.zeros(tokenizer.VOCABULARY_SIZE, np.int64)
    )
    lengths: Counter[int] = field(default_factory=Counter)  # tokens in a caption -> captions
    damaged: int = 0
    sides: Counter[int] = field(default_factory=Counter)  # shorter side -> images
    digests: list[bytes] = field(default_factory=list)  # 8 bytes for each image, joined by shard

    def add(self, other: "TokenCounts") -> None:
        self.captions += other.captions
        self.frequency += other.frequency
        self.lengths += other.lengths
        self.damaged += other.damaged
        self.sides += other.sides
        self.digests += other.digests


def representatives(shards: Sequence[Shard]) -> Sequence[Shard]:
    """Evenly spaced shards that hold about 200,000 samples, or all where there are fewer."""
    filled = [shard for shard in shards if shard.contents.samples]
    return filled[:: -(-sum(shard.contents.samples for shard in filled) // 200_000)]


def count_tokens(
    shards: Sequence[Shard], form: TextForm, caption_field: str | None = None, images: bool = False
) -> TokenCounts:
    """In how many captions each token occurs. With `images`, their sizes and digests too."""
    total = TokenCounts()
    work = partial(_count_shard, form=form, caption_field=caption_field, images=images)
    samples = sum(shard.contents.samples for shard in shards)
    results = parallel.ordered_map(work, shards, workers=1 if samples < 20_000 else None)
    with console.progress("counting tokens", samples) as bar:
        for shard, counts in zip(shards, results, strict=True):
            total.add(counts)
            bar.advance(shard.contents.samples)
    return total


def _count_shard(
    shard: Shard, form: TextForm, caption_field: str | None, images: bool
) -> TokenCounts:
    counts, reader = TokenCounts(), ShardReader([shard])
    room = form.context_length - 2
    for first in range(0, shard.contents.samples, _CHUNK):
        captions, digests = [], []
        for row in range(first, min(first + _CHUNK, shard.contents.samples)):
            try:
                sample = reader.read(0, row)
                if images:
                    picture = Picture(data := sample.image)
                    counts.sides[min(picture.width, picture.height)] += 1
                    digests.append(hashlib.sha256(data).digest()[:8])
                captions += sample.captions(caption_field)
            except Unusable:
                counts.damaged += 1
        rows = form.content(captions)
        counts.captions += len(rows)
        counts.lengths.update(map(len, rows))
        ids = np.fromiter(chain.from_iterable(set(row[:room]) for row in rows), np.int64)
        counts.frequency += np.bincount(ids, minlength=len(counts.frequency))
        counts.digests.append(b"".join(digests))
    return counts


def inspect(
    pattern: str, caption_field: str | None = None, everything: bool = False
) -> dict[str, Any]:
    """Counts come from the index. The rest comes from evenly spaced shards, or from all."""
    shards = open_shards(pattern)
    samples = sum(shard.contents.samples for shard in shards)
    chosen = shards if everything else representatives(shards)
    form = TextForm("bag")
    counts = count_tokens(chosen, form, caption_field, images=True)
    digests = np.frombuffer(b"".join(counts.digests), np.uint64)
    cut = sum(n for length, n in counts.lengths.items() if length > form.context_length - 2)
    commonest = np.argsort(-counts.frequency, kind="stable")[:20].tolist()
    return {
        "samples": samples,
        "shards": len(shards),
        "rejected": _rejected_by_build(shards[0]),
        "bytes": sum(shard.file.size for shard in shards),
        "captioned": sum(shard.contents.captioned for shard in shards),
        "labelled": sum(shard.contents.labelled for shard in shards),
        "samples_per_shard": _spread(Counter(shard.contents.samples for shard in shards)),
        "samples_read": sum(shard.contents.samples for shard in chosen),
        "damaged": counts.damaged,
        "duplicates": len(digests) - len(np.unique(digests)),
        "shorter_side": _spread(counts.sides),
        "captions": counts.captions,
        "caption_tokens": _spread(counts.lengths),
        "share_cut": cut / max(1, counts.captions),
        "commonest_tokens": [
            {"token": tokenizer.decode([token]), "captions": int(counts.frequency[token])}
            for token in commonest
            if counts.frequency[token]
        ],
    }


def _spread(counts: Counter[int]) -> dict[str, int]:
    if not counts:
        return {}
    values = sorted(counts)
    middle = np.searchsorted(np.cumsum([counts[value] for value in values]), counts.total() / 2)
    return {"min": values[0], "median": values[middle], "max": values[-1]}


def _rejected_by_build(shard: Shard) -> int:
    folder = storage.split(shard.file.url)[0]
    parent, name = storage.split(folder)
    url = f"{parent if name in ('train', 'val') else folder}/{output.RECORD_FILE}"
    text = storage.read_small(f"{folder}/{output.RECORD_FILE}") or storage.read_small(url)
    if text is None:
        return 0
    return files.parse_json(text, url, "vlp-build", output.VERSION)["summary"]["rejected"]


def write_idf(pattern: str, out: Path, caption_field: str | None = None) -> dict[str, Any]:
    """The offline IDF table: every caption of every sample counts as one document."""
    shards = open_shards(pattern)
    require_captions(shards, pattern, caption_field)
    counts = count_tokens(shards, TextForm("bag"), caption_field)
    summary = {"tokenizer": "clip", "captions": counts.captions, "damaged": counts.damaged}
    table = {str(token): int(counts.frequency[token]) for token in np.flatnonzero(counts.frequency)}
    files.write_json(out, "vlp-idf", IDF_VERSION, summary | {"frequency": table})
    return summary | {"tokens": len(table), "out": str(out)}
