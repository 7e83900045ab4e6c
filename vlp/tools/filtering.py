"""`filter_shards`: score each caption against its image, and write the best as new shards."""

import json
import os
import tempfile
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, NamedTuple, Unpack

import numpy as np

from vlp.data.build.build import BuildOptions, build_shards
from vlp.data.build.output import RECORD_FILE, REJECTED_FILE
from vlp.data.shards.index_files import UNFINISHED_BUILD
from vlp.data.shards.locate import is_shard_name
from vlp.data.sources import Record, Rejected, Source
from vlp.data.sources.catalog import Entry
from vlp.data.sources.eval_dataset import Blocks
from vlp.errors import InputError, option
from vlp.evaluate.features.extractor import Extractor
from vlp.inference import ModelLike, as_model
from vlp.tools.filter_criteria import NearestCosine, TextMatch, caption_scores
from vlp.tools.scan import Scan, ScanOptions, ScanResult, split_options, with_scan
from vlp.utils import console, files, host, tables
from vlp.utils.arguments import as_strings, check_share
from vlp.utils.scratch import output

SCORES_FILE = "scores.csv"
_COLUMNS = (
    "source",
    "caption",
    "caption_score",
    "score",
    "text_match",
    "nearest_cosine",
    "decision",
)
_UNFINISHED = ".vlp-filter"  # It stands from the first shard until the scores are written.
_KEPT = "kept"
_LOW = "low score"


class FilterResult(ScanResult):
    """What `filter_shards` kept and dropped."""

    out: Path
    scores: Path
    """The CSV file with every caption's score and every image's decision."""
    kept: int
    shards: int
    dropped: dict[str, int]
    """How many samples were dropped, by reason."""
    least_kept_score: float
    unknown_captions: int
    """How many captions scored 0 because the model knows none of their words."""
    evaluation_rejected: int = 0
    """How many images of the `drop_near` sets could not be read."""


@dataclass(frozen=True)
class FilterOptions:
    """The rules of one filtering, which `filter_shards` describes."""

    keep: float
    drop_texts: tuple[str, ...] = ()
    drop_above: float = 0.95
    drop_near: tuple[str, ...] = ()
    near_above: float = 0.95
    overwrite: bool = False


class _Measures(NamedTuple):
    """One image's line in the spool file, which keeps a large source's scores out of memory."""

    image: list[Any]
    caption_scores: list[float]
    text_match: float | None
    nearest_cosine: float | None
    drop_reason: str | None


@host.library_call()
def filter_shards(
    shards: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    model: ModelLike,
    keep: float,
    drop_text: str | Iterable[str] = (),
    drop_above: float = 0.95,
    drop_near: str | os.PathLike[str] | Iterable[str | os.PathLike[str]] = (),
    near_above: float = 0.95,
    overwrite: bool = False,
    **options: Unpack[ScanOptions],
) -> FilterResult:
    """Write the samples whose captions best fit their images as new shards.

    Args:
        shards: Shards, or any source that `build_shards` reads. They are never changed.
        out: The folder for the new shards and `scores.csv`.
        model: A dual encoder or a SuperClass model, loaded or as `vlp.load` takes it.
        keep: The share of the readable samples to keep.
        drop_text: Drop a sample whose caption holds one of these texts, or whose image fits one.
        drop_above: An image fits a text that outscores this share of the data's captions.
        drop_near: Drop the near-duplicates of the images in these evaluation sets.
        near_above: The cosine from which two images are near-duplicates.
        overwrite: Replace an earlier build in `out`.
        options: The keywords of `vlp.load`, and those that say how to read `shards`.
    """
    loading, reading = split_options(options)
    for name, share in {"keep": keep, "drop_above": drop_above, "near_above": near_above}.items():
        check_share(name, share)
    texts = tuple(as_strings("drop_text", drop_text))
    if not all(text.strip() for text in texts):
        raise InputError(f"{option('drop_text')} is empty. Give some words.")
    near_sets = tuple(as_strings("drop_near", drop_near))
    rules = FilterOptions(keep, texts, drop_above, near_sets, near_above, overwrite)
    folder = Path(out).expanduser()
    loaded = as_model(model, **loading)
    loaded.text_vectors([])  # A model that cannot score texts is refused before the long part.

    def work(scan: Scan) -> FilterResult:
        check_out(folder, scan.blocks, rules)
        return write_kept(scan.extractor, scan.blocks, folder, rules)

    return with_scan(loaded, shards, reading, work)


def check_out(out: Path, blocks: Blocks, options: FilterOptions) -> None:
    """Refuse a folder that overlaps an input, or that holds shards which must not be replaced."""
    target = out.resolve()
    named = option("out", out)
    for name in (blocks.source, *blocks.opened.files, *options.drop_near):
        path = Path(name).expanduser().resolve()
        if path.is_relative_to(target) or target.is_relative_to(path):
            raise InputError(f"{named} holds {name}, or lies inside it. Choose another folder.")
    if out.exists() and not out.is_dir():
        raise InputError(f"{named} is a file. Name a folder.")
    files.check_replaceable(out / SCORES_FILE, ",".join(_COLUMNS))
    if (out / RECORD_FILE).exists() and not (options.overwrite or (out / _UNFINISHED).exists()):
        raise InputError(
            f"{named} holds shards already. Choose another, or add {option('overwrite', True)}."
        )
    is_ours = (out / RECORD_FILE).exists() or (out / UNFINISHED_BUILD).exists()
    if not is_ours and any(is_shard_name(path.name) for path in out.glob("*")):
        raise InputError(f"{named} holds another tool's shards. Choose another folder.")


def _score(scan: Scan, options: FilterOptions, spool: IO[str]) -> tuple[np.ndarray, dict[str, int]]:
    """Measure each readable image, and write its line to the spool.

    It returns the scores, with NaN for a dropped image, and the counts of what was not judged.
    """
    model = scan.extractor.model
    scores = array("f")
    counts = {"unknown_captions": 0}
    match = TextMatch(model, scan.blocks, options.drop_texts) if options.drop_texts else None
    nearest = NearestCosine(scan.extractor, options.drop_near) if options.drop_near else None
    if nearest:
        counts["evaluation_rejected"] = nearest.rejected
    for entries, features in scan:
        images = model.image_vectors(features)
        by_entry, unknown = caption_scores(model, entries, images)
        counts["unknown_captions"] += unknown
        unmeasured: list[Any] = [None] * len(entries)
        matches = match(entries, images) if match else unmeasured
        cosines = nearest(features) if nearest else unmeasured
        for entry, by_caption, text_match, cosine in zip(
            entries, by_entry, matches, cosines, strict=True
        ):
            reasons = {
                "near-duplicate": cosine is not None and cosine >= options.near_above,
                "matches a text": text_match is not None and text_match >= options.drop_above,
                "no caption": not entry.captions,
            }
            reason = next((name for name, applies in reasons.items() if applies), None)
            scores.append(np.nan if reason else by_caption.mean().item())
            line = _Measures(list(entry.image), by_caption.tolist(), text_match, cosine, reason)
            spool.write(json.dumps(line) + "\n")
    return np.asarray(scores), counts


def _decided(
    blocks: Blocks, spool: IO[str], kept: np.ndarray
) -> Iterator[tuple[Entry, _Measures, str]]:
    """Yield each readable entry with its measures and the decision on it."""
    spool.seek(0)
    entries = blocks.catalog.entries()
    for line, is_kept in zip(spool, kept, strict=True):
        measures = _Measures(*json.loads(line))
        entry = next(each for each in entries if list(each.image) == measures.image)
        yield entry, measures, measures.drop_reason or (_KEPT if is_kept else _LOW)


def write_kept(
    extractor: Extractor, blocks: Blocks, out: Path, options: FilterOptions
) -> FilterResult:
    """Score an open source, and write its best samples and its table of scores into `out`."""
    if not any(entry.captions for entry in blocks.catalog.entries()):
        raise InputError(f"{blocks.source} has no captions to score. Give captioned shards.")
    scan = Scan(extractor, blocks)
    with tempfile.TemporaryFile("w+") as spool:
        scores, counts = _score(scan, options, spool)
        order = np.argsort(-scores, kind="stable")[: round(options.keep * len(scores))]
        kept = np.zeros(len(scores), bool)
        kept[order] = ~np.isnan(scores[order])
        if not kept.any():
            raise InputError(f"No sample would be left. Raise {option('keep')}, or drop fewer.")
        chosen = (
            entry for entry, _, decision in _decided(blocks, spool, kept) if decision == _KEPT
        )
        classes = blocks.catalog.classes or None
        source = Source(
            "the kept samples",
            map(_record, chosen),
            classes,
            blocks.opened.files,
            blocks.opened.legend,
            blocks.opened.templates,
        )
        overwrite = options.overwrite or (out / _UNFINISHED).exists()
        files.write_text(out / _UNFINISHED, "")
        built = build_shards(source, out, BuildOptions(shuffle=False), overwrite=overwrite)
        if lost := built["rejected"]:
            console.warn(f"{lost:,} kept samples could not be copied: see {out / REJECTED_FILE}.")
        decisions = _write_scores(out / SCORES_FILE, _decided(blocks, spool, kept), scan.rejections)
        (out / _UNFINISHED).unlink()
    return FilterResult(
        **scan.counts(),
        out=str(out),
        scores=str(out / SCORES_FILE),
        kept=built["samples"],
        shards=built["shards"],
        dropped={reason: count for reason, count in decisions.items() if reason != _KEPT},
        least_kept_score=float(scores[kept].min()),
        **counts,
    )


def _write_scores(
    path: Path, decided: Iterator[tuple[Entry, _Measures, str]], rejections: list[Rejected]
) -> Counter[str]:
    """Write a CSV row for each caption, and return how many images got each decision."""
    decisions: Counter[str] = Counter()
    with (
        output(path) as scratch,
        scratch.open("w", encoding="utf-8", errors="backslashreplace", newline="") as table,
    ):
        table.write(tables.csv_text([_COLUMNS]))
        for entry, (_, scores, text_match, cosine, _), decision in decided:
            decisions[decision] += 1
            rest = float(np.mean(scores)) if scores else None, text_match, cosine, decision
            pairs: list[Any] = list(zip(entry.captions, scores, strict=True)) or [(None, None)]
            table.write(tables.csv_text([entry.name, *pair, *rest] for pair in pairs))
        table.write(tables.csv_text([row.source, *[None] * 5, row.reason] for row in rejections))
    return decisions


def _record(entry: Entry) -> Record | Rejected:
    members: dict[str, Any] = entry.members
    identity = f"{entry.image.path}/{entry.image.start}"
    return Record(
        entry.name,
        entry.image,
        entry.captions,
        entry.label,
        entry.extras,
        identity=identity,
        members=members,
    )
