"""`vlp shards inspect`, and counts of tokens for the IDF and for vocabularies."""

import hashlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from vlp.data.captions import CaptionChoice
from vlp.data.images.picture import Picture
from vlp.data.limits import BadSample
from vlp.data.shards import side_files, storage
from vlp.data.shards.index import Shard, open_shards
from vlp.data.shards.reader import CHANGED, ShardReader
from vlp.text import tokenizer, words
from vlp.text.tokens import TextForm
from vlp.utils import console, parallel
from vlp.utils.arithmetic import ceil_div

T = TypeVar("T")

_CHUNK = 2048


@dataclass
class TokenCounts:
    """Statistics of some shards' captions and, if they were asked for, of their images."""

    frequency: NDArray[np.int64]
    captions: int = 0
    cut: int = 0
    # This counts the captions of each length in tokens.
    lengths: Counter[int] = field(default_factory=Counter)
    damaged: int = 0
    # This counts the images by their shorter side.
    sides: Counter[int] = field(default_factory=Counter)
    # Each image has 8 bytes, and those of a chunk are joined.
    digests: list[bytes] = field(default_factory=list)
    # These are the shards that have samples which fail their checksum.
    changed: set[str] = field(default_factory=set)
    # This counts the captions that hold each whole word. It comes with the images' statistics.
    words: Counter[str] = field(default_factory=Counter)

    def add(self, other: "TokenCounts") -> None:
        """Add the counts of other shards to these."""
        self.captions += other.captions
        self.cut += other.cut
        self.frequency += other.frequency
        self.lengths += other.lengths
        self.damaged += other.damaged
        self.sides += other.sides
        self.digests += other.digests
        self.changed |= other.changed
        self.words.update(other.words)


def representatives(shards: Sequence[Shard], samples: int = 200_000) -> Sequence[Shard]:
    """Choose evenly spaced shards that hold about so many samples, or all if there are fewer."""
    filled = [shard for shard in shards if shard.contents.samples]
    return filled[:: ceil_div(sum(shard.contents.samples for shard in filled), samples)]


def count_tokens(
    shards: Sequence[Shard], form: TextForm, choice: CaptionChoice, images: bool = False
) -> TokenCounts:
    """Count the captions that hold each token. With `images`, note sizes and digests too."""
    total = TokenCounts(np.zeros(form.size, np.int64))
    for counts in each_shard(
        partial(_count_shard, form=form, choice=choice, images=images), shards
    ):
        total.add(counts)
    return total


def each_shard(work: Callable[[Shard], T], shards: Sequence[Shard]) -> Iterator[T]:
    """Yield `work` of each shard in order, in worker processes if the shards are large."""
    samples = sum(shard.contents.samples for shard in shards)
    results = parallel.ordered_map(work, shards, workers=1 if samples < 20_000 else None)
    with console.progress("counting tokens", samples) as bar:
        for shard, result in zip(shards, results, strict=True):
            yield result
            bar.advance(shard.contents.samples)


def _count_shard(shard: Shard, form: TextForm, choice: CaptionChoice, images: bool) -> TokenCounts:
    counts = TokenCounts(np.zeros(form.size, np.int64))
    reader = ShardReader([shard])
    bags = replace(form, kind="bag", markers=form.identity()["markers"])
    for first in range(0, shard.contents.samples, _CHUNK):
        captions = []
        digests = []
        for row in range(first, min(first + _CHUNK, shard.contents.samples)):
            try:
                sample = reader.read(0, row)
                if images:
                    picture = Picture(data := sample.image)
                    counts.sides[min(picture.width, picture.height)] += 1
                    digests.append(hashlib.sha256(data).digest()[:8])
                captions += choice.every(sample)
            except BadSample as problem:
                counts.damaged += 1
                if problem.reason == CHANGED.reason:
                    counts.changed.add(str(shard))
        if images:
            counts.words.update(word for text in captions for word in {*words.split(text)})
        rows = form.content(captions)
        counts.captions += len(rows)
        counts.lengths.update(map(len, rows))
        tokens = bags.shaped(rows)
        counts.cut += tokens.cut
        counts.frequency += np.bincount(tokens.ids.numpy(), minlength=form.size)
        counts.digests.append(b"".join(digests))
    return counts


def inspect(
    pattern: str, caption_field: str | None = None, everything: bool = False
) -> dict[str, Any]:
    """Describe shards. Counts come from the index, and the rest from a sample or from all."""
    shards = open_shards(pattern)
    samples = sum(shard.contents.samples for shard in shards)
    chosen = shards if everything else representatives(shards)
    counts = count_tokens(chosen, TextForm("bag"), CaptionChoice(caption_field), images=True)
    digests = np.frombuffer(b"".join(counts.digests), np.uint64)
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
        "share_cut": counts.cut / max(1, counts.captions),
        "commonest_tokens": [
            {"token": tokenizer.decode([token]), "captions": int(counts.frequency[token])}
            for token in commonest
            if counts.frequency[token]
        ],
        "commonest_words": [
            {"word": word, "captions": count}
            for word, count in sorted(counts.words.items(), key=lambda pair: (-pair[1], pair))[:20]
        ],
    }


def _spread(counts: Counter[int]) -> dict[str, int]:
    if not counts:
        return {}
    values = sorted(counts)
    middle = np.searchsorted(np.cumsum([counts[value] for value in values]), counts.total() / 2)
    return {"min": values[0], "median": values[middle], "max": values[-1]}


def _rejected_by_build(shard: Shard) -> int:
    record = side_files.build_record(storage.split(shard.file.url)[0])
    return record["summary"]["rejected"] if record else 0
