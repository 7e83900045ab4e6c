"""`vlp shards build`: any source to shuffled shards, with the same bytes every time."""

import errno
import json
import sqlite3
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass, field
from itertools import chain, islice
from pathlib import Path
from typing import Any

from vlp.data.build.encode import ImageOptions
from vlp.data.build.journal import Journal
from vlp.data.build.output import REJECTED_FILE, BuildFolder
from vlp.data.build.writer import Prepared, prepare_all, write_shard
from vlp.data.shards import index_files
from vlp.data.sources import Rejected, Source, SourceOptions, open_source
from vlp.data.sources.catalog import Catalog
from vlp.data.sources.with_masks import MaskOptions, with_masks
from vlp.errors import InputError, abbreviated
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


def build_shards(
    source: str | Source,
    out: str | Path,
    options: BuildOptions | None = None,
    reading: SourceOptions | None = None,
    *,
    workers: int | None = None,
    max_rejected: float = 0.5,
    overwrite: bool = False,
    masks: MaskOptions | None = None,
) -> dict[str, Any]:
    """Build, or carry on with a build that was cut short. Returns the summary."""
    options = options or BuildOptions()
    if options.group_column and options.val_fraction is None:
        raise InputError("--group-column keeps groups on one side of a split. Add --val-fraction.")
    if isinstance(source, str):
        if Path(source).resolve() == Path(out).resolve():
            raise InputError(f"--out {out} is the source itself. Choose another folder.")
        source = open_source(source, reading)
    console.note(f"Reading {source.kind}")
    if masks:
        source = with_masks(source, masks, workers)
    try:
        with ExitStack() as stack:
            output = stack.enter_context(BuildFolder.open(Path(out), overwrite))
            catalog = Catalog(source, output.scratch(), options.seed, options.group_column)
            stack.enter_context(closing(catalog))
            classes = catalog.classes or source.classes or []  # an instances file has no labels
            plan = {"source": catalog.fingerprint, "classes": catalog.classes, **asdict(options)}
            plan |= {"legend": source.legend} if source.legend else {}
            if not overwrite and (finished := output.finished(plan, catalog.changed_since)):
                console.note(f"{out} already holds this build.")
                return finished
            build = _Build(catalog, output, options, workers, max_rejected)
            build.check_rejects()
            parts = build.parts()
            output.begin(plan, source.files, bool(classes))
            return output.finish(plan, build.run(parts), classes)
    except sqlite3.OperationalError as error:
        code = errno.ENOSPC if "full" in str(error) else errno.EIO
        raise OSError(code, str(error), str(Path(out, index_files.UNFINISHED_BUILD))) from None


class _Build:
    def __init__(
        self,
        catalog: Catalog,
        output: BuildFolder,
        options: BuildOptions,
        workers: int | None,
        max_rejected: float,
    ) -> None:
        self.catalog, self.output, self.options = catalog, output, options
        self.workers, self.max_rejected = workers, max_rejected
        self.journal: Journal = output.journal
        self.class_index = {name: index for index, name in enumerate(catalog.classes)}
        self.reasons = Counter(catalog.rejected)
        self.entries_done = 0

    def parts(self) -> list[str]:
        """The folders below `--out` that get shards."""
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
        options, journal = self.options, self.journal
        self.entries_done = journal.entries_done(part)
        entries = self.catalog.entries(options.shuffle, held_out=part == "val")
        # A pool costs more than it saves on a handful of images.
        workers = self.workers if len(self.catalog) > 64 else 1
        prepared = prepare_all(islice(entries, self.entries_done, None), options.image, workers)
        with closing(prepared):  # type: ignore[type-var]
            samples = self._accepted(prepared, part, bar)
            number = len(journal.shards(part))
            key = sum(sum(journal.shards(each).values()) for each in ("", "train", "val"))
            while True:
                name = Path(part, f"shard-{number:06d}.tar").as_posix()
                journal.claim(name)  # commits, so it must come before the shard's first entry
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
                number, key = number + 1, key + count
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
                f"{lost:,} of {self.catalog.rows:,} rows were rejected, where --max-rejected "
                f"allows {self.max_rejected:.0%}. {self._why(begun)}{where}"
            )

    def _rejections(self, begun: bool) -> Iterator[Rejected]:
        return chain(self.catalog.rejections(), self.journal.rejections() if begun else [])

    def _why(self, begun: bool = True) -> str:
        if not self.reasons:
            return "The source has no rows."
        reason = self.reasons.most_common(1)[0][0]
        example = next(row for row in self._rejections(begun) if row.reason == reason)
        line = f" on line {example.line}" if example.line else ""
        counts = abbreviated(f"{name} ({count:,})" for name, count in self.reasons.most_common())
        mend = "; check --images" if reason == "missing image" else ""
        detail = f" ({example.detail})" if example.detail else ""
        return f"Reasons: {counts}. The first is '{example.source[:200]}'{line}{detail}{mend}."

    def _write_rejected(self, begun: bool = True) -> bool:
        path = self.output.path / REJECTED_FILE
        if not self.reasons:
            path.unlink(missing_ok=True)
            return False
        with files.atomic(path) as scratch, scratch.open("w", encoding="utf-8") as file:
            for row in self._rejections(begun):
                file.write(json.dumps(row._asdict()) + "\n")
        return True
