"""`build_shards`, which turns any source into shuffled shards with the same bytes every time."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from pydantic import Field, PositiveInt

from vlp.config.settings import Settings, validated
from vlp.data.build.encode import ImageOptions
from vlp.data.build.job import BuildOptions, run_build
from vlp.data.build.preview import first_pairs
from vlp.data.build.results import BuildResult
from vlp.data.sources import Source, SourceOptions, open_source
from vlp.data.sources.with_masks import MaskOptions
from vlp.errors import FLAGS, InputError, option
from vlp.utils import console, host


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
        group_column: Rows with one value of this column match each other, and no split parts them.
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
    reading = reading or replace(source_keywords, group_column=options.group_column)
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
        run_build(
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
