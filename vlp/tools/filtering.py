"""`vlp shards filter`: score each caption against its image, and write the best as new shards."""

import json
import tempfile
import unicodedata
from array import array
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

import numpy as np
import regex
import torch
import torch.nn.functional as F
from torch import Tensor

from vlp.data.build.build import BuildOptions, build_shards
from vlp.data.build.output import RECORD_FILE, REJECTED_FILE
from vlp.data.shards.index_files import UNFINISHED_BUILD
from vlp.data.shards.locate import is_shard_name
from vlp.data.sources import Record, Rejected, Source
from vlp.data.sources.catalog import Entry
from vlp.data.sources.eval_dataset import Blocks
from vlp.errors import InputError, abbreviated
from vlp.evaluate.features.extractor import Extractor
from vlp.evaluate.tasks import knn
from vlp.inference import Model
from vlp.tools.scan import Scan
from vlp.utils import console, files, tables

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
_USUAL_CAPTIONS, _PAIRS = 512, 4096
# A character that would go on with a word. These scripts put no spaces between words.
_WORD = r"[^\W\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}]"
_KEPT, _LOW = "kept", "low score"


@dataclass(frozen=True)
class FilterOptions:
    keep: float
    drop_texts: tuple[str, ...] = ()
    drop_above: float = 0.95
    drop_near: tuple[str, ...] = ()
    near_above: float = 0.95
    overwrite: bool = False


def check_out(out: Path, blocks: Blocks, options: FilterOptions) -> None:
    """Before the scoring, which is the long part."""
    target = out.resolve()
    for name in (blocks.source, *blocks.opened.files, *options.drop_near):
        path = Path(name).expanduser().resolve()
        if path.is_relative_to(target) or target.is_relative_to(path):
            raise InputError(f"--out {out} holds {name}, or lies inside it. Choose another folder.")
    if out.exists() and not out.is_dir():
        raise InputError(f"--out {out} is a file. Name a folder.")
    files.check_replaceable(out / SCORES_FILE, ",".join(_COLUMNS))
    if (out / RECORD_FILE).exists() and not options.overwrite:
        raise InputError(f"{out} holds shards already. Choose another --out, or add --overwrite.")
    is_ours = (out / RECORD_FILE).exists() or (out / UNFINISHED_BUILD).exists()
    if not is_ours and any(is_shard_name(path.name) for path in out.glob("*")):
        raise InputError(f"{out} holds another tool's shards. Choose another --out.")


def _whole_words(text: str) -> str:
    """A pattern that finds "cat" in "a cat's bowl", and not in "cattle"."""
    words = unicodedata.normalize("NFC", text).split()  # as captions are read
    edge = rf"(?!(?<={_WORD}){_WORD})"
    return edge + r"\s+".join(map(regex.escape, words)) + edge


class _TextMatch:
    """How well an image fits its best text, as the share of the data's captions that fit it worse.

    That reads the same for any model. An image whose own caption holds a text gets 1.
    """

    def __init__(self, model: Model, blocks: Blocks, texts: tuple[str, ...]) -> None:
        captions = (e.captions[0] for e in blocks.catalog.entries(shuffled=True) if e.captions)
        self.usual = model.text_vectors(islice(captions, _USUAL_CAPTIONS))
        vectors = model.text_vectors(texts)
        is_known = vectors.any(1)  # a head has no vector for words that it never met
        if unknown := [text for text, known in zip(texts, is_known, strict=True) if not known]:
            console.warn(
                f"The model cannot see, so only captions can match: {abbreviated(unknown)}."
            )
        self.vectors = vectors[is_known]
        self.pattern = regex.compile("|".join(map(_whole_words, texts)), regex.IGNORECASE)

    def __call__(self, entries: list[Entry], images: Tensor) -> list[float]:
        best = F.pad(images @ self.vectors.T, (0, 1), value=-torch.inf).amax(1, keepdim=True)
        shares = (images @ self.usual.T < best).float().mean(1).tolist()
        named = (any(map(self.pattern.search, entry.captions)) for entry in entries)
        return [1.0 if is_named else share for is_named, share in zip(named, shares, strict=True)]


class _Nearness:
    """An image's cosine to its nearest in the evaluation sets, about the mean of all images."""

    def __init__(self, extractor: Extractor, sources: tuple[str, ...]) -> None:
        scans = [Scan(extractor, Blocks(source)) for source in sources]
        self.bank = torch.cat([features for _, features in chain(*scans)])
        self.mean = torch.empty(0)  # until the source's first block is seen
        self.rejected = sum(scan.counts()["rejected"] for scan in scans)

    def __call__(self, features: Tensor) -> list[float]:
        if not len(self.mean):
            self.mean = torch.cat([features, self.bank]).mean(0)
            self.bank -= self.mean
        cosines = knn.nearest(features - self.mean, self.bank, 1)[0][:, 0]
        return cosines.double().round(decimals=5).tolist()  # so that a true copy gets 1


def _fits(model: Model, entries: list[Entry], images: Tensor) -> tuple[list[Tensor], int]:
    """Each entry's captions' scores, and how many captions hold no word that the model knows."""
    sizes = [len(entry.captions) for entry in entries]
    texts = model.text_vectors([caption for entry in entries for caption in entry.captions])
    owners = torch.repeat_interleave(torch.tensor(sizes))
    parts = zip(owners.split(_PAIRS), texts.split(_PAIRS), strict=True)
    fits = torch.cat([(images[own] * part).sum(1) for own, part in parts])
    return list(fits.split(sizes)), int((~texts.any(1)).sum())


def _score(scan: Scan, options: FilterOptions, spool: IO[str]) -> tuple[np.ndarray, dict[str, int]]:
    """Writes a line for each readable image. Returns the scores, with NaN for one that is dropped,
    and the counts of what could not be judged."""
    model, scores, counts = scan.extractor.model, array("f"), {"unknown_captions": 0}
    match = _TextMatch(model, scan.blocks, options.drop_texts) if options.drop_texts else None
    nearness = _Nearness(scan.extractor, options.drop_near) if options.drop_near else None
    if nearness:
        counts["evaluation_rejected"] = nearness.rejected
    for entries, features in scan:
        images = model.image_vectors(features)
        fits, unknown = _fits(model, entries, images)
        counts["unknown_captions"] += unknown
        none: list[Any] = [None] * len(entries)
        matches = match(entries, images) if match else none
        cosines = nearness(features) if nearness else none
        for entry, own, matched, cosine in zip(entries, fits, matches, cosines, strict=True):
            reasons = {
                "near-duplicate": cosine is not None and cosine >= options.near_above,
                "matches a text": matched is not None and matched >= options.drop_above,
                "no caption": not entry.captions,
            }
            reason = next((name for name, applies in reasons.items() if applies), None)
            scores.append(np.nan if reason else own.mean().item())
            spool.write(json.dumps([entry.image, own.tolist(), matched, cosine, reason]) + "\n")
    return np.asarray(scores), counts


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
        scores, counts = _score(scan, options, spool)
        order = np.argsort(-scores, kind="stable")[: round(options.keep * len(scores))]
        kept = np.zeros(len(scores), bool)
        kept[order] = ~np.isnan(scores[order])
        if not kept.any():
            raise InputError("No sample would be left. Raise --keep, or drop fewer.")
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
        )
        built = build_shards(source, out, BuildOptions(shuffle=False), overwrite=options.overwrite)
        if lost := built["rejected"]:
            console.warn(f"{lost:,} kept samples could not be copied: see {out / REJECTED_FILE}.")
        decisions = _write_scores(out / SCORES_FILE, _decided(blocks, spool, kept), scan.rejections)
    return scan.counts() | {
        "out": str(out),
        "scores": str(out / SCORES_FILE),
        "kept": built["samples"],
        "shards": built["shards"],
        "dropped": {reason: count for reason, count in decisions.items() if reason != _KEPT},
        "least_kept_score": float(scores[kept].min()),
        **counts,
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
