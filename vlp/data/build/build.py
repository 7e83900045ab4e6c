"""`build_shards`, which turns any source into shuffled shards with the same bytes every time."""

import errno
import json
import os
import sqlite3
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass, field, replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

from pydantic import Field, PositiveInt

from vlp.config.settings import Settings, validated
from vlp.data.build.encode import ImageOptions
from vlp.data.build.journal import Journal
from vlp.data.build.output import REJECTED_FILE, BuildFolder
from vlp.data.build.preview import counts_of, first_pairs, watched, why_rejected
from vlp.data.build.results import BuildResult
from vlp.data.build.writer import Prepared, prepare_all, write_shard
from vlp.data.shards import index_files
from vlp.data.sources import Rejected, Source, SourceOptions, open_source
from vlp.data.sources.catalog import Catalog
from vlp.data.sources.with_masks import MaskOptions, with_masks
from vlp.errors import FLAGS, InputError, option
from vlp.utils import console, files, host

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


class _Ranges(Settings):
    workers: PositiveInt | None
    max_rejected: float = Field(ge=0, le=1)
    ignore: tuple[int, ...] | None
    longest_side: PositiveInt | None
    shortest_side: PositiveInt | None
    min_side: PositiveInt | None
    quality: int = Field(ge=1, le=100)
    subset: PositiveInt | None
    val_fraction: float | None = Field(ge=0, le=1)
    seed: int
    shard_samples: PositiveInt
    shard_megabytes: PositiveInt


@host.library_call()
def build_shards(
    source: str | os.PathLike[str] | Source,
    out: str | os.PathLike[str] | None = None,
    options: BuildOptions | None = None,
    reading: SourceOptions | None = None,
    *,
    overwrite: bool = False,
    workers: int | None = None,
    max_rejected: float = 0.5,
    preview: bool = False,
    images: str | os.PathLike[str] | None = None,
    image_column: str | int | None = None,
    caption_column: str | int | None = None,
    caption_template: str | None = None,
    label_column: str | int | None = None,
    encoding: str | None = None,
    sheet: str | None = None,
    split: str | None = None,
    delimiter: str | None = None,
    where: str | Sequence[str] | None = None,
    caption_ending: str | None = None,
    skip_damaged: bool = False,
    rewrites: str | os.PathLike[str] | Sequence[str | os.PathLike[str]] = (),
    masks: str | os.PathLike[str] | MaskOptions | None = None,
    classnames: str | os.PathLike[str] | None = None,
    ignore: Sequence[int] | None = None,
    longest_side: int | None = None,
    shortest_side: int | None = None,
    min_side: int | None = None,
    quality: int = 95,
    drop_duplicates: bool = False,
    subset: int | None = None,
    val_fraction: float | None = None,
    group_column: str | int | None = None,
    seed: int = 0,
    shuffle: bool = True,
    shard_samples: int = 10_000,
    shard_megabytes: int = 1000,
) -> BuildResult:
    """Write webdataset shards from a table, a caption file, a folder or other shards.

    The same call resumes a build that was cut short, and does nothing if the build is finished.

    Args:
        source: The file or folder to read. Its kind is recognised.
        out: The folder for the shards. A preview needs none.
        options: The keywords from `longest_side` on as one object, in place of them.
        reading: The keywords from `images` to `rewrites` as one object, in place of them.
        overwrite: Replace an earlier build in `out`.
        workers: How many processes encode images. By default there is one for each core.
        max_rejected: The build fails if it rejects more than this share of the rows.
        preview: Return the first three pairs as the result's `preview`, and write nothing.
        images: The folder that image names refer to.
        image_column: The column of images, by name, by number from 1, or as a path such as
            "photos.*.file". Commas give several.
        caption_column: The column of captions, or "none". For shards, it is a JSON field.
        caption_template: Joins columns into a caption, as in "{brand} {title}".
        label_column: The column of class labels.
        encoding: A text file's encoding, where the guess is wrong.
        sheet: The sheet of an xlsx workbook.
        split: The splits to read, as in "train,restval".
        delimiter: The character between a table's cells, "tab" or "space", in place of the guess.
        where: Conditions that choose the rows to read, each "FIELD=VALUE" or "FIELD!=VALUE".
        caption_ending: The ending of a folder's caption files, as in ".tags".
        skip_damaged: Reject the samples of shards that fail their checksum, and copy the rest.
        rewrites: LaCLIP's files of extra captions.
        masks: A folder with a PNG of class numbers for each image.
        classnames: The file that names the masks' classes.
        ignore: The masks' void values, beside 255.
        longest_side: Shrink images to this longest side.
        shortest_side: Shrink images to this shorter side.
        min_side: Reject an image that has a shorter side than this.
        quality: The quality of newly encoded JPEGs.
        drop_duplicates: Keep only one of the images that have equal bytes.
        subset: Take a seeded subset of this many images.
        val_fraction: Hold out this share of the images, and write `out/train` and `out/val`.
        group_column: Keep the rows that share this column's value on one side of that split.
        seed: Decides the shuffle, the subset and the split.
        shuffle: False keeps the source's order.
        shard_samples: The most samples in a shard.
        shard_megabytes: A shard ends once it has reached this size.
    """
    arguments = locals()
    checked = validated(_Ranges, {name: arguments[name] for name in _Ranges.model_fields}, FLAGS)
    image = ImageOptions(
        checked.longest_side, checked.shortest_side, checked.min_side, checked.quality
    )
    build_keywords = BuildOptions(
        image=image,
        shard_samples=checked.shard_samples,
        shard_megabytes=checked.shard_megabytes,
        seed=checked.seed,
        shuffle=shuffle,
        drop_duplicates=drop_duplicates,
        subset=checked.subset,
        val_fraction=checked.val_fraction or None,
        group_column=_text(group_column),
    )
    rewrite_files = [rewrites] if isinstance(rewrites, str | os.PathLike) else rewrites
    source_keywords = SourceOptions(
        images=_text(images),
        image_column=_text(image_column),
        caption_column=_text(caption_column),
        caption_template=caption_template,
        label_column=_text(label_column),
        encoding=encoding,
        sheet=sheet,
        split=split,
        delimiter=delimiter,
        where=where or (),
        caption_ending=caption_ending,
        skip_damaged=skip_damaged,
        rewrites=tuple(os.fspath(file) for file in rewrite_files),
    )
    if options and build_keywords != BuildOptions():
        raise InputError("Give `options` or the keywords that it stands for, not both.")
    if (reading or isinstance(source, Source)) and source_keywords != SourceOptions():
        raise InputError("Keywords for reading cannot go with `reading`, or with an open source.")
    options = options or build_keywords
    reading = reading or replace(source_keywords, group_column=build_keywords.group_column)
    if options.group_column and options.val_fraction is None:
        raise InputError(
            f"{option('group_column')} keeps groups on one side of a split. "
            f"Add {option('val_fraction')}."
        )
    mask_options = _mask_options(masks, classnames, checked.ignore)
    if mask_options and not mask_options.encoding:
        mask_options = replace(mask_options, encoding=reading.encoding)
    if out is None and not preview:
        raise InputError(f"Add {option('out', 'DIR')}, the folder for the shards.")
    if not isinstance(source, Source):
        if out is not None and Path(source).resolve() == Path(out).resolve():
            raise InputError(f"{option('out', out)} is the source itself. Choose another folder.")
        source = open_source(os.fspath(source), reading)
    console.note(f"Reading {source.kind}")
    if preview or out is None:
        return BuildResult(first_pairs(source))
    return BuildResult(
        _build(
            source,
            Path(out),
            options,
            mask_options,
            checked.workers,
            checked.max_rejected,
            overwrite,
        )
    )


def _text(value: str | int | os.PathLike[str] | None) -> str | None:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return None if value is None else str(value)


def _mask_options(
    masks: str | os.PathLike[str] | MaskOptions | None,
    classnames: str | os.PathLike[str] | None,
    ignore: tuple[int, ...] | None,
) -> MaskOptions | None:
    if masks and not isinstance(masks, MaskOptions):
        return MaskOptions(os.fspath(masks), _text(classnames), ignore)
    if classnames or ignore:
        raise InputError(
            f"{option('classnames')} and {option('ignore')} describe masks. "
            f"Add {option('masks', 'DIR')}. To name numeric labels, edit the shards' "
            "classnames.txt after the build."
        )
    return masks if isinstance(masks, MaskOptions) else None


def _build(
    source: Source,
    out: Path,
    options: BuildOptions,
    masks: MaskOptions | None,
    workers: int | None,
    max_rejected: float,
    overwrite: bool,
) -> dict[str, Any]:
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
            key = sum(sum(journal.shards(each).values()) for each in ("", "train", "val"))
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
