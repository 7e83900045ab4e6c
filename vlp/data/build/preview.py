"""What a build says of its source: the first pairs, what was left out, and why rows are lost."""

from collections import Counter
from collections.abc import Generator, Iterable
from contextlib import closing
from typing import Any

from vlp.data.sources import Record, Rejected, Source
from vlp.errors import InputError, abbreviated, clipped, option
from vlp.utils import console

SHOWN_PAIRS = 3

_OPTION_TO_CHECK = {
    "missing image": "images",
    "no image named": "image_column",
    "too many cells": "delimiter",
}


def pair_of(record: Record) -> dict[str, Any]:
    """Return a record's image name, captions and labels."""
    labels = list(record.labels) or ([] if record.label is None else [record.label])
    return {"image": record.name, "captions": record.captions + record.rewrites, "labels": labels}


def pair_text(pair: dict[str, Any]) -> str:
    """Describe a pair in one line."""
    captions = pair["captions"]
    parts = [f'"{clipped(captions[0], 70)}"'] if captions else []
    parts += [f"and {len(captions) - 1:,} more"] if len(captions) > 1 else []
    parts += [f"[{clipped(', '.join(pair['labels']), 40)}]"] if pair["labels"] else []
    return f"  {clipped(pair['image'], 40)}: {' '.join(parts) or 'no caption'}"


def watched(source: Source, shows_pairs: bool = True) -> Generator[Record | Rejected, None, None]:
    """Pass a source's rows on. Print the first pairs, and warn if text was left unused."""
    records = 0
    has_captions = False
    try:
        for row in source.rows:
            if isinstance(row, Record):
                records += 1
                has_captions = has_captions or bool(row.captions or row.rewrites)
                if shows_pairs and records <= SHOWN_PAIRS:
                    console.note(pair_text(pair_of(row)))
            yield row
    except GeneratorExit:  # A preview stops early.
        pass
    if records and not has_captions and source.caption_hint:
        console.warn(f"The samples get no captions. {source.caption_hint}")


def first_pairs(source: Source) -> dict[str, Any]:
    """Read no more than a source's first pairs, and return them in a build's summary."""
    pairs = []
    reasons: Counter[str] = Counter()
    examples: dict[str, Rejected] = {}
    with closing(watched(source, shows_pairs=False)) as rows:
        for row in rows:
            if isinstance(row, Rejected):
                reasons[row.reason] += 1
                examples.setdefault(row.reason, row)
            else:
                pairs.append(pair_of(row))
            if len(pairs) == SHOWN_PAIRS:
                break
    if isinstance(source.rows, Generator):
        source.rows.close()
    if not pairs:
        raise InputError(f"No row can be used. {why_rejected(reasons, examples.values())}")
    if reasons:
        why = why_rejected(reasons, examples.values())
        console.warn(f"Rows rejected so far: {reasons.total():,}. {why}")
    counts = {"samples": 0, "shards": 0, "rejected": reasons.total()}
    return {**counts, "rejected_by_reason": dict(reasons), "preview": pairs} | counts_of(source)


def counts_of(source: Source) -> dict[str, Any]:
    """Return those of a source's counts for a build's summary that are not empty."""
    counts = {"left_out": source.left_out, "doubtful_captions": source.doubtful}
    return {name: dict(each) for name, each in counts.items() if each}


def why_rejected(reasons: Counter[str], rejections: Iterable[Rejected]) -> str:
    """List the reasons for rejecting rows, with an example of the commonest."""
    if not reasons:
        return "The source has no rows."
    reason = reasons.most_common(1)[0][0]
    example = next(row for row in rejections if row.reason == reason)
    line = f" on line {example.line}" if example.line else ""
    counts = abbreviated(f"{name} ({count:,})" for name, count in reasons.most_common())
    hint = f"; check {option(_OPTION_TO_CHECK[reason])}" if reason in _OPTION_TO_CHECK else ""
    detail = f" ({clipped(example.advice(), 120)})" if example.detail else ""
    return f"Reasons: {counts}. The first is '{clipped(example.source)}'{line}{detail}{hint}."
