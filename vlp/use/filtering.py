"""`vlp shards filter`: score each caption against its image, and write the best as new shards."""

import json
import re
import tempfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from vlp import files, tables
from vlp.data.catalog import Entry
from vlp.data.examples import Blocks
from vlp.data.shards.build import BuildOptions, build_shards
from vlp.data.shards.index_files import UNFINISHED_BUILD
from vlp.data.shards.locate import is_shard_name
from vlp.data.shards.output import RECORD_FILE
from vlp.data.sources import Record, Rejected, Source
from vlp.errors import InputError
from vlp.evaluate import knn
from vlp.evaluate.features import Extractor
from vlp.use.scan import Scan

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
_USUAL_CAPTIONS = 512
_KEPT, _LOW = "kept", "low score"


@dataclass(frozen=True)
class FilterOptions:
    keep: float
    drop_texts: tuple[str, ...] = ()
    drop_above: float = 0.95
    drop_near: tuple[str, ...] = ()
    near_above: float = 0.95
    overwrite: bool = False


def check_out(out: Path, blocks: Blocks, overwrite: bool) -> None:
    """Before the scoring, which is the long part."""
    sources = [Path(name).resolve() for name in (blocks.source, *blocks.opened.files)]
    if (
        any(out.resolve() in (path, *path.parents) for path in sources)
        or sources[0] in out.resolve().parents
    ):
        raise InputError(f"--out {out} holds the source, or lies inside it. Choose another folder.")
    if out.exists() and not out.is_dir():
        raise InputError(f"--out {out} is a file. Name a folder.")
    files.check_replaceable(out / SCORES_FILE, ",".join(_COLUMNS))
    if (out / RECORD_FILE).exists() and not overwrite:
        raise InputError(f"{out} holds shards already. Choose another --out, or add --overwrite.")
    is_ours = (out / RECORD_FILE).exists() or (out / UNFINISHED_BUILD).exists()
    if not is_ours and any(is_shard_name(path.name) for path in out.glob("*")):
        raise InputError(f"{out} holds another tool's shards. Choose another --out.")


class _TextMatch:
    """How well an image fits its best text, as the share of the data's captions that fit it worse.

    That reads the same for any model. An image whose own caption holds a text gets 1.
    """

    def __init__(self, extractor: Extractor, blocks: Blocks, texts: tuple[str, ...]) -> None:
        entries = islice(blocks.catalog.entries(shuffled=True), _USUAL_CAPTIONS)
        self.usual = extractor.model.text_vectors([e.captions[0] for e in entries if e.captions])
        self.vectors = extractor.model.text_vectors(texts)
        self.vectors = self.vectors[self.vectors.any(1)]  # a head has none for words it never met
        self.pattern = re.compile(
            rf"(?<!\w)({'|'.join(map(re.escape, texts))})(?!\w)", re.IGNORECASE
        )

    def __call__(self, entries: list[Entry], images: Tensor) -> list[float]:
        best = F.pad(images @ self.vectors.T, (0, 1), value=-torch.inf).amax(1, keepdim=True)
        shares = (images @ self.usual.T < best).float().mean(1).tolist()
        named = (any(map(self.pattern.search, entry.captions)) for entry in entries)
        return [1.0 if is_named else share for is_named, share in zip(named, shares, strict=True)]


class _Nearness:
    """An image's cosine to its nearest in the evaluation sets, about the mean of all images."""

    def __init__(self, extractor: Extractor, sources: tuple[str, ...]) -> None:
        scans = [Scan(extractor, Blocks(source)) for source in sources]
        self.bank, self.mean = (
            torch.cat([features for _, features in chain(*scans)]),
            torch.empty(0),
        )
        self.rejected = sum(scan.counts()["rejected"] for scan in scans)

    def __call__(self, features: Tensor) -> list[float]:
        if not len(self.mean):
            self.mean = torch.cat([features, self.bank]).mean(0)
            self.bank -= self.mean
        return knn.nearest(features - self.mean, self.bank, 1)[0][:, 0].tolist()


def _score(scan: Scan, options: FilterOptions, spool: IO[str]) -> tuple[np.ndarray, int]:
    """Writes a line for each readable image. Returns the scores, with NaN for one that is dropped,
    and how many rows of the evaluation sets could not be read."""
    extractor, model, scores = scan.extractor, scan.extractor.model, []
    match = options.drop_texts and _TextMatch(extractor, scan.blocks, options.drop_texts)
    nearness = _Nearness(extractor, options.drop_near) if options.drop_near else None
    for entries, features in scan:
        images, sizes = model.image_vectors(features), [len(entry.captions) for entry in entries]
        texts = model.text_vectors([caption for entry in entries for caption in entry.captions])
        fits = (images.repeat_interleave(torch.tensor(sizes), 0) * texts).sum(1).split(sizes)
        none: list[Any] = [None] * len(entries)
        matches, cosines = (
            match(entries, images) if match else none,
            nearness(features) if nearness else none,
        )
        for entry, own, matched, cosine in zip(entries, fits, matches, cosines, strict=True):
            reasons = {
                "near-duplicate": cosine is not None and cosine >= options.near_above,
                "matches a text": matched is not None and matched >= options.drop_above,
                "no caption": not entry.captions,
            }
            reason = next((name for name, applies in reasons.items() if applies), None)
            scores.append(np.nan if reason else own.mean().item())
            spool.write(json.dumps([entry.image, own.tolist(), matched, cosine, reason]) + "\n")
    return np.array(scores), nearness.rejected if nearness else 0


def _decided(
    blocks: Blocks, spool: IO[str], kept: np.ndarray
) -> Iterator[tuple[Entry, list[Any], str]]:
    """Each readable entry, its line, and what becomes of it."""
    spool.seek(0)
    entries = blocks.catalog.entries()
    for line, is_kept in zip(map(json.loads, spool), kept, strict=True):
        entry = next(each for each in entries if list(each.image) == line[0])
        yield entry, line, line[-1] or (_KEPT if is_kept else _LOW)


def filter_shards(
    extractor: Extractor, blocks: Blocks, out: Path, options: FilterOptions
) -> dict[str, Any]:
    if not any(entry.captions for entry in blocks.catalog.entries()):
        raise InputError(f"{blocks.source} has no captions to score. Give captioned shards.")
    scan = Scan(extractor, blocks)
    with tempfile.TemporaryFile("w+") as spool:
        scores, unread = _score(scan, options, spool)
        order = np.argsort(-scores, kind="stable")[: round(options.keep * len(scores))]
        kept = np.zeros(len(scores), bool)
        kept[order] = ~np.isnan(scores[order])
        if not kept.any():
            raise InputError("No sample would be left. Raise --keep, or drop fewer.")
        chosen = (
            entry for entry, _, decision in _decided(blocks, spool, kept) if decision == _KEPT
        )
        classes = blocks.catalog.classes or None
        source = Source("the kept samples", map(_record, chosen), classes, blocks.opened.files)
        built = build_shards(source, out, BuildOptions(shuffle=False), overwrite=options.overwrite)
        decisions = _write_scores(out / SCORES_FILE, _decided(blocks, spool, kept), scan.rejections)
    return scan.counts() | {
        "out": str(out),
        "scores": str(out / SCORES_FILE),
        "kept": built["samples"],
        "shards": built["shards"],
        "dropped": {reason: count for reason, count in decisions.items() if reason != _KEPT},
        "least_kept_score": float(scores[kept].min()),
        **({"evaluation_rejected": unread} if options.drop_near else {}),
    }


def _write_scores(
    path: Path, decided: Iterator[tuple[Entry, list[Any], str]], rejections: list[Rejected]
) -> Counter[str]:
    """A row for each caption. Returns how many images got each decision."""
    decisions: Counter[str] = Counter()
    with (
        files.atomic(path) as scratch,
        scratch.open("w", encoding="utf-8", errors="backslashreplace", newline="") as table,
    ):
        table.write(tables.csv_text([_COLUMNS]))
        for entry, (_, own, matched, cosine, _), decision in decided:
            decisions[decision] += 1
            rest = float(np.mean(own)) if own else None, matched, cosine, decision
            pairs: list[Any] = list(zip(entry.captions, own, strict=True)) or [(None, None)]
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
