"""What a filter writes: new shards or a selection, and the table of its decisions."""

from collections.abc import Callable, Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from vlp.data.build.build import BuildOptions, build_shards
from vlp.data.build.output import REJECTED_FILE
from vlp.data.shards import selection
from vlp.data.shards.index import load_spans, open_shards, plain_tar
from vlp.data.sources import Record, Rejected, Source
from vlp.data.sources.catalog import Entry
from vlp.data.sources.eval_dataset import Blocks
from vlp.errors import InputError, option, options_renamed
from vlp.tools import parquet
from vlp.tools.curation.decisions import KEPT, Decisions
from vlp.tools.curation.survey import Survey
from vlp.utils import checksums, console, files, tables
from vlp.utils.scratch import output

COLUMNS = (
    "source",
    "caption",
    "caption_score",
    "score",
    "text_match",
    "nearest_cosine",
    "decision",
)


class Measures(NamedTuple):
    """What a model measured, with NaN where it did not."""

    caption_scores: np.ndarray
    scores: np.ndarray
    text_matches: np.ndarray
    nearest_cosines: np.ndarray


def write_scores(
    path: Path,
    decisions: Decisions,
    measures: Measures,
    copies: np.ndarray | None,
    rejections: list[Rejected],
) -> None:
    """Write a CSV row for each caption. Near copies share a number in the last column."""
    survey, has_groups = decisions.survey, copies is not None
    shared = None if copies is None else np.where(np.bincount(copies)[copies] > 1, copies, -1)

    def cell(value: float) -> float | None:
        return None if np.isnan(value) else float(value)

    with (
        output(path) as scratch,
        scratch.open("w", encoding="utf-8", errors="backslashreplace", newline="") as table,
    ):
        table.write(tables.csv_text([[*COLUMNS, *["copy_group"] * has_groups]]))
        for number, entry in enumerate(survey.entries()):
            own = [cell(column[number]) for column in measures[1:]]
            last = [] if shared is None else [int(shared[number]) if shared[number] >= 0 else None]
            scores = map(cell, measures.caption_scores[survey.captions_of(number)])
            rows: list[Any] = [
                *zip(entry.captions, scores, decisions.of_captions(number), strict=True)
            ]
            for caption, score, decision in rows or [(None, None, decisions.of_sample(number))]:
                table.write(tables.csv_text([[entry.name, caption, score, *own, decision, *last]]))
        rejected = ([r.source, *[None] * 5, r.reason, *[None] * has_groups] for r in rejections)
        table.write(tables.csv_text(rejected))


def write_shards(
    decisions: Decisions,
    out: Path,
    options: BuildOptions,
    sides: np.ndarray | None,
    overwrite: bool,
) -> dict[str, Any]:
    """Copy the kept samples with their kept captions. A split parts no equal numbers of `sides`."""
    blocks = decisions.survey.blocks

    def records() -> Iterator[Record | Rejected]:
        for number, entry, captions in decisions.kept_entries():
            record = _record(entry, captions, decisions.of_captions(number))
            record.side = None if sides is None else f"side {sides[number]}"
            yield record

    opened, classes = blocks.opened, blocks.catalog.classes or None
    source = Source(
        "the kept samples", records(), classes, opened.files, opened.legend, opened.templates
    )
    built = build_shards(source, out, options, overwrite=overwrite)
    if lost := built["rejected"]:
        console.warn(f"{lost:,} kept samples could not be copied: see {out / REJECTED_FILE}.")
    return built


def _record(entry: Entry, captions: list[str], decided: list[str]) -> Record:
    extras, members = dict(entry.extras), dict[str, Any](entry.members)
    if isinstance(count := extras.get("rewrites"), int) and count:  # These are the last captions.
        extras["rewrites"] = decided[-count:].count(KEPT)
    identity = f"{entry.image.path}/{entry.image.start}"
    return Record(
        entry.name, entry.image, captions, entry.label, extras, identity=identity, members=members
    )


def check_selection(path: Path, blocks: Blocks) -> None:
    """Refuse a selection that this source cannot have, or that would replace another file."""
    named, first = option("selection", path), next(blocks.catalog.entries())
    if path.suffix == ".npy" and not selection.uid_of(first.extras):
        raise InputError(f"{named} would hold DataComp's uids, and {first.name} has none.")
    if path.suffix == ".parquet" and not first.origin:
        raise InputError(f"{named} lists rows of shards. Build shards first, or end it in .txt.")
    if path.suffix not in (".npy", ".parquet"):
        with options_renamed(out="selection"):
            return files.check_replaceable(path, selection.KIND)
    # A file of uids has no room for a mark, so the table beside it vouches for it.
    is_ours = parquet.is_of_kind(path, selection.KIND) or (
        path.suffix == ".npy" and table_of(path).exists()
    )
    if path.exists() and not is_ours:
        raise InputError(f"{named} exists, and is no earlier selection. Name another file.")


def table_of(selected: Path) -> Path:
    """Return the path of the table that goes with a selection."""
    return selected.with_name(f"{selected.name}.scores.csv")


def write_selection(decisions: Decisions, path: Path) -> None:
    """List the kept samples: as rows of their shards, as DataComp's uids, or as lines of keys."""
    entries = (entry for _, entry, _ in decisions.kept_entries())
    name_of = _namer(decisions.survey)
    with output(path) as scratch:
        if path.suffix == ".parquet":
            _write_rows(scratch, decisions.survey.blocks, entries, name_of)
        elif path.suffix == ".npy":
            with scratch.open("wb") as file:
                np.save(file, np.sort(np.fromiter(map(_uid, entries), selection.UID)))
        else:
            with scratch.open(
                "w", encoding="utf-8", errors="backslashreplace", newline="\n"
            ) as text:
                text.write(f"# {selection.KIND} {selection.VERSION}\n")
                text.writelines(f"{name_of(entry)}\n" for entry in entries)


def _namer(survey: Survey) -> Callable[[Entry], str]:
    """Name samples by their images, which a copy keeps. A sample's key is only its place."""
    names = (entry.name.encode(errors="surrogatepass") for entry in survey.entries())
    are_distinct = len(np.unique(np.fromiter(map(checksums.content_key, names), np.int64))) == len(
        survey
    )

    def name_of(entry: Entry) -> str:
        if are_distinct or not (origin := entry.origin):
            return entry.name
        return selection.placed(entry.name, origin.shard_name, origin.key)

    return name_of


def _uid(entry: Entry) -> tuple[int, int]:
    if not (uid := selection.uid_of(entry.extras)):
        raise InputError(f"{entry.name} has no uid of 32 digits. End the selection in .parquet.")
    return uid


def _write_rows(
    path: Path, blocks: Blocks, entries: Iterator[Entry], name_of: Callable[[Entry], str]
) -> None:
    shards = open_shards(blocks.source)
    numbers = {shard.file.url: number for number, shard in enumerate(shards)}

    @lru_cache(1)
    def starts(number: int) -> np.ndarray:
        return load_spans(shards[number], plain_tar(shards[number].file))[:, 0]

    def row_of(entry: Entry) -> tuple[int, int, str]:
        assert entry.origin is not None
        number = numbers[entry.origin.url]
        row = int(starts(number).searchsorted(entry.origin.start, "right")) - 1
        return number, row, str(parquet.utf8(name_of(entry)))

    selection.write_rows(path, shards, map(row_of, entries))
