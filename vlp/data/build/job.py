"""One build, from an open source to finished shards, which resumes where it was cut short."""

import errno
import json
import sqlite3
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass, field, replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

from vlp.data.build.encode import ImageOptions
from vlp.data.build.journal import Journal
from vlp.data.build.output import PARTS, REJECTED_FILE, BuildFolder
from vlp.data.build.preview import counts_of, watched, why_rejected
from vlp.data.build.writer import Prepared, prepare_all, write_shard
from vlp.data.shards import index_files
from vlp.data.sources import Rejected, Source
from vlp.data.sources.catalog import Catalog
from vlp.data.sources.with_masks import MaskOptions, with_masks
from vlp.errors import InputError, option
from vlp.utils import console, files

DUPLICATE = "duplicate"


@dataclass(frozen=True)
class BuildOptions:
    """Everything, beside the source, that decides the shards' bytes."""

    image: ImageOptions = field(default_factory=ImageOptions)
    shard_samples: int = 10_000
    shard_megabytes: int = 1000
    seed: int = 0
    shuffle: bool = True
    drop_duplicates: bool = False
    subset: int | None = None
    val_fraction: float | None = None
    group_column: str | None = None


def run_build(
    source: Source,
    out: Path,
    options: BuildOptions,
    masks: MaskOptions | None,
    workers: int | None,
    max_rejected: float,
    overwrite: bool,
) -> dict[str, Any]:
    """Write the shards that are still missing, and return the build's summary."""
    opened = source  # It fills in its counts as its rows are read.
    source = replace(source, rows=watched(opened))
    if masks:
        source = with_masks(source, masks, workers)
    try:
        with ExitStack() as stack:
            output = stack.enter_context(BuildFolder.open(out, overwrite))
            catalog = Catalog(source, output.scratch(), options.seed, options.group_column)
            stack.enter_context(closing(catalog))
            # An instances file names classes, and has no labels.
            classes = catalog.classes or source.classes or []
            plan = {"source": catalog.fingerprint, "classes": catalog.classes, **asdict(options)}
            plan |= {"legend": source.legend} if source.legend else {}
            plan |= {"templates": source.templates} if source.templates else {}
            if not overwrite and (finished := output.finished(plan, catalog.changed_since)):
                console.note(f"{out} already holds this build.")
                return finished
            build = _Build(catalog, output, options, workers, max_rejected)
            build.check_rejects()
            parts = build.parts()
            output.begin(plan, source.files, bool(classes))
            return output.finish(plan, build.run(parts) | counts_of(opened), classes)
    except sqlite3.OperationalError as error:
        code = errno.ENOSPC if "full" in str(error) else errno.EIO
        raise OSError(code, str(error), str(out / index_files.UNFINISHED_BUILD)) from error


class _Build:
    def __init__(
        self,
        catalog: Catalog,
        output: BuildFolder,
        options: BuildOptions,
        workers: int | None,
        max_rejected: float,
    ) -> None:
        self.catalog = catalog
        self.output = output
        self.options = options
        self.workers = workers
        self.max_rejected = max_rejected
        self.journal: Journal = output.journal
        self.class_index = {name: index for index, name in enumerate(catalog.classes)}
        self.reasons = Counter(catalog.rejected)
        self.entries_done = 0

    def parts(self) -> list[str]:
        """Choose the subset and the split, and return the subfolders that get shards."""
        if self.options.subset is not None:
            self.catalog.keep(self.options.subset)
        if self.options.val_fraction is None:
            return [""]
        wanted = max(1, round(self.options.val_fraction * len(self.catalog)))
        if not self.catalog.hold_out(wanted):
            raise InputError("A split needs two images or groups, and the source has one.")
        return ["train", "val"]

    def run(self, parts: list[str]) -> dict[str, Any]:
        self.reasons += self.journal.reasons()
        done = sum(map(self.journal.entries_done, parts))
        with console.progress("building", len(self.catalog), done) as bar:
            for part in parts:
                self._write_part(part, bar)
        shards = {part: self.journal.shards(part) for part in parts}
        self._write_rejected()
        for part in parts:
            if not shards[part]:
                raise InputError(f"No sample is left for {self.output.path / part}. {self._why()}")
        summary: dict[str, Any] = {
            "samples": sum(sum(each.values()) for each in shards.values()),
            "shards": sum(map(len, shards.values())),
            "rejected": self.reasons.total(),
            "rejected_by_reason": dict(sorted(self.reasons.items())),
        }
        if len(parts) > 1:
            summary["splits"] = {part: sum(shards[part].values()) for part in parts}
        return summary

    def _write_part(self, part: str, bar: console.Progress) -> None:
        options = self.options
        journal = self.journal
        self.entries_done = journal.entries_done(part)
        entries = self.catalog.entries(options.shuffle, held_out=part == "val")
        # A pool costs more than it saves on a handful of images.
        workers = self.workers if len(self.catalog) > 64 else 1
        prepared = prepare_all(islice(entries, self.entries_done, None), options.image, workers)
        with closing(prepared):  # type: ignore[type-var]
            samples = self._accepted(prepared, part, bar)
            number = len(journal.shards(part))
            key = sum(sum(journal.shards(each).values()) for each in PARTS)
            while True:
                name = Path(part, f"shard-{number:06d}.tar").as_posix()
                journal.claim(name)  # This commits, so it must come before the shard's first entry.
                first = next(samples, None)
                if first is None:
                    break
                count = write_shard(
                    self.output.path / name,
                    chain([first], samples),
                    key,
                    options.shard_samples,
                    options.shard_megabytes * 10**6,
                )
                journal.finish_shard(part, name, self.entries_done, count)
                number = number + 1
                key = key + count
        journal.finish_shard(part, None, self.entries_done, 0)

    def _accepted(
        self, prepared: Iterator[Prepared], part: str, bar: console.Progress
    ) -> Iterator[dict[str, bytes]]:
        # A copy of a training image never goes to the validation side.
        drops = self.options.drop_duplicates or part == "val"
        remembers = self.options.drop_duplicates or part == "train"
        for sample in prepared:
            self.entries_done += 1
            bar.advance()
            if sample.problem:
                self._reject(sample, sample.problem.reason, sample.problem.detail)
            elif drops and (twin := self.journal.earlier_copy(sample.digest)):
                self._reject(sample, DUPLICATE, f"the same bytes as {twin}")
            else:
                if remembers:
                    self.journal.remember(sample.digest, sample.name)
                if sample.label is not None:
                    sample.members["cls"] = str(self.class_index[sample.label]).encode()
                yield sample.members

    def _reject(self, sample: Prepared, reason: str, detail: str) -> None:
        for line in sample.lines:
            self.journal.reject(Rejected(line, sample.name, reason, detail))
            self.reasons[reason] += 1
        self.check_rejects(begun=True)

    def check_rejects(self, begun: bool = False) -> None:
        """Stop as soon as too many rows are lost. Those dropped on request do not count."""
        lost = self.reasons.total() - self.reasons[DUPLICATE] - self.reasons["image too small"]
        if lost > self.max_rejected * self.catalog.rows or not (begun or len(self.catalog)):
            listed = self._write_rejected(begun) if begun or self.output.is_new else False
            where = f" All are listed in {self.output.path / REJECTED_FILE}." if listed else ""
            raise InputError(
                f"{lost:,} of {self.catalog.rows:,} rows were rejected, where "
                f"{option('max_rejected')} allows {self.max_rejected:.0%}. "
                f"{self._why(begun)}{where}"
            )

    def _rejections(self, begun: bool) -> Iterator[Rejected]:
        return chain(self.catalog.rejections(), self.journal.rejections() if begun else [])

    def _why(self, begun: bool = True) -> str:
        return why_rejected(self.reasons, self._rejections(begun))

    def _write_rejected(self, begun: bool = True) -> bool:
        path = self.output.path / REJECTED_FILE
        if not self.output.owns_rejected_file():
            if self.reasons:
                raise InputError(
                    f"{path} is not a build's, and the list of rejected rows would replace it. "
                    f"Move it, or choose another {option('out')}. {self._why(begun)}"
                )
            return False
        if not self.reasons:
            path.unlink(missing_ok=True)
            return False
        with files.atomic(path) as scratch, scratch.open("w", encoding="utf-8") as file:
            for row in self._rejections(begun):
                file.write(json.dumps(row._asdict()) + "\n")
        return True
