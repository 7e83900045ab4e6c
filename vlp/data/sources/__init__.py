"""Recognise what the user has, and read it as records."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path

from vlp.data.limits import BadSample
from vlp.data.shards import benchmark, storage
from vlp.data.shards.locate import looks_like_shards
from vlp.data.sources import caption_checks, columns, img2dataset, repositories, tables
from vlp.data.sources.cells import Row
from vlp.data.sources.files import read_file
from vlp.data.sources.folders import SPLIT_FOLDERS, holds_images, read_folder
from vlp.data.sources.formats.arrow import from_parquet
from vlp.data.sources.from_shards import read_shards
from vlp.data.sources.records import (
    COLUMN_OPTIONS,
    Record,
    Rejected,
    Rows,
    Source,
    SourceOptions,
    refuse_options,
    tidy_captions,
)
from vlp.data.sources.row_filter import RowFilter, is_split_column, wanted_splits
from vlp.errors import InputError, did_you_mean, option, options_renamed
from vlp.utils import console
from vlp.utils.text_io import read_lines

__all__ = ["Record", "Rejected", "Source", "SourceOptions", "open_source"]

_METADATA_FILES = [f"metadata.{ending}" for ending in ("jsonl", "csv", "tsv", "parquet")]
_METADATA_FILES += [f"{name}.gz" for name in _METADATA_FILES]
_FILE_OPTIONS = ("sheet", "delimiter")
_NOT_FOR_CAPTION_FIELDS = [name for name in COLUMN_OPTIONS if name != "caption_column"]
_NOT_FOR_SAMPLES = (*_NOT_FOR_CAPTION_FIELDS, *_FILE_OPTIONS, "images", "caption_ending")
_SURVEYED_SAMPLES = 200


def open_source(source: str, options: SourceOptions | None = None) -> Source:
    """Recognise a table, an annotation file, a folder or shards, and open it as a `Source`."""
    options = options or SourceOptions()
    opened = _recognise(source, options)
    opened.rows = caption_checks.checked(opened.rows, storage.shown(source), opened.doubtful)
    for path in options.rewrites:
        if not Path(path).exists() or Path(path).is_dir():
            raise InputError(f"{option('rewrites', path)} does not exist. Check the path.")
        opened.rows = _with_rewrites(opened.rows, Path(path), options.encoding)
    return opened


def _recognise(source: str, options: SourceOptions) -> Source:
    path = Path(source).expanduser()
    if path.is_dir():
        return _read_directory(path, options)
    if repositories.is_table_name(source) and not path.exists():
        paths = repositories.matching(source)
        if all(map(repositories.is_columnar, paths)):
            return _read_columnar(storage.shown(source), paths, options)
        if len(paths) > 1:
            raise InputError(f"{storage.shown(source)} names {len(paths):,} tables. Give one.")
        return read_file(paths[0], options)
    if looks_like_shards(source):
        return _read_shards(source, options)
    if not path.exists():
        raise InputError(f"{source} does not exist. Check the path.")
    if repositories.is_columnar(path) and path.is_file():
        img2dataset.refuse_side_file(path)
        return _read_columnar(source, [path], options)
    return read_file(path, options)


def _read_directory(path: Path, options: SourceOptions) -> Source:
    names = {entry.name.lower(): entry for entry in path.iterdir()}
    if metadata := next((names[name] for name in _METADATA_FILES if name in names), None):
        return read_file(metadata, options)
    if looks_like_shards(str(path)):
        return _read_shards(str(path), options)
    if downloads := img2dataset.download_folders(path):
        refuse_options(path, img2dataset.KIND, options, *_NOT_FOR_SAMPLES)
        opened = img2dataset.read_downloads(downloads, options.caption_column)
        return _chosen_by_json(str(path), opened, options)
    if found := repositories.columnar_files(path):
        return _read_columnar(path, [*found], options, (path, path / "images"))
    wanted = wanted_splits(options)
    folders = {n: names[n] for n in (*SPLIT_FOLDERS, *wanted, "data") if n in names}
    folders = {name: entry for name, entry in folders.items() if entry.is_dir()}
    splits = sorted(SPLIT_FOLDERS & folders.keys())
    if len(wanted) == 1 and wanted[0] in folders:
        return _read_directory(folders[wanted[0]], replace(options, split=None))
    if wanted and splits:
        hint = did_you_mean(wanted[0], splits) if len(wanted) == 1 else "Give one at a time."
        raise InputError(f"{path} has no split '{options.split}'. {hint}")
    if len(splits) > 1 and not holds_images(path):
        raise InputError(
            f"{path} holds the splits {', '.join(splits)}. Choose with {option('split')}."
        )
    inner = folders.get(splits[0] if len(splits) == 1 else "data")
    is_root = inner and (repositories.is_repository(path) or benchmark.shard_count(str(inner)))
    if inner and len(splits) < 2 and is_root and _is_a_data_set(inner):
        console.note(f"The data of {path} is taken to be {inner}.")
        return _read_directory(inner, options)
    reads_json = (options.caption_ending or "").lower().endswith("json")
    may_name_captions = reads_json or options.caption_column == "none"
    unused = _NOT_FOR_CAPTION_FIELDS if may_name_captions else COLUMN_OPTIONS
    refuse_options(path, "a folder of images", options, *unused, *_FILE_OPTIONS, "split", "where")
    return read_folder(path, options.encoding, options)


def _is_a_data_set(folder: Path) -> bool:
    """Return whether a folder holds shards, splits or a metadata file, and not just images."""
    has_marks = any((folder / name).exists() for name in (*_METADATA_FILES, *SPLIT_FOLDERS))
    return has_marks or looks_like_shards(str(folder))


def _read_columnar(
    source: Path | str, paths: list[Path | str], options: SourceOptions, also: tuple[Path, ...] = ()
) -> Source:
    refuse_options(source, "Parquet or Arrow", options, *_FILE_OPTIONS, "caption_ending")
    chosen, gave_splits = repositories.of_split(source, paths, options)
    table = from_parquet(chosen, repositories.open_file)
    # Files that are all called `train` may hold every split, with a column to tell them apart.
    if not gave_splits or (chosen == paths and any(map(is_split_column, table.names or []))):
        return tables.read_table(chosen[0], table, options, also)
    with options_renamed(split="where"):
        return tables.read_table(chosen[0], table, replace(options, split=None), also)


def _read_shards(source: str, options: SourceOptions) -> Source:
    refuse_options(storage.shown(source), "shards", options, *_NOT_FOR_SAMPLES)
    if options.split and (folder := benchmark.split_folder(source, options.split)):
        source = folder
        options = replace(options, split=None)
    return _chosen_by_json(source, read_shards(source, options), options)


def _chosen_by_json(source: str, opened: Source, options: SourceOptions) -> Source:
    """Choose samples by their JSON as they pass, and note any text in it that is not used."""
    row_filter = RowFilter(storage.shown(source), options)

    def chosen(rows: Rows) -> Rows:
        uncaptioned: list[Row] = []
        for row in rows:
            if isinstance(row, Record):
                if not row_filter.count({"label": row.label, **row.extras}):
                    continue
                if not row.captions and len(uncaptioned) < _SURVEYED_SAMPLES:
                    uncaptioned.append(row.extras)
            yield row
        opened.left_out |= row_filter.check()
        names = list(dict.fromkeys(name for extras in uncaptioned for name in extras))
        survey = columns.ColumnSurvey(source, names, uncaptioned)
        # A field of shards is a path without lists, and COCO's objects are no captions.
        lists = survey.mostly(names, lambda value: isinstance(value, list))
        nested = [leaf for leaf in survey.nested if "*" in leaf]
        opened.caption_hint = columns.caption_hint(survey, [*lists, *nested, "label", "source"])

    opened.rows = chosen(opened.rows)
    return opened


def _with_rewrites(rows: Rows, path: Path, encoding: str | None) -> Rows:
    """Add LaCLIP's rewrites, where line N of the file rewrites the caption of row N."""
    pairs = zip_longest(_by_line(rows), read_lines(path, encoding))
    for number, (group, line) in enumerate(pairs, 1):
        if group is None and not line.strip():
            continue
        if group is None or line is None:
            raise InputError(
                f"{path} has {'more' if group is None else 'fewer'} lines than the source has rows "
                f"(they part at {number:,}). A rewrite file needs one line for each row."
            )
        for row in group:
            if isinstance(row, Record):
                try:
                    row.rewrites += tidy_captions([line])
                except BadSample as problem:
                    detail = f"in its rewrite in {path.name}"
                    row = Rejected(row.line, row.name, problem.reason, detail)
            yield row


def _by_line(rows: Rows) -> Iterator[list[Record | Rejected]]:
    """Group the records of each row, which has several if it names several images."""
    group: list[Record | Rejected] = []
    for row in rows:
        if group and (row.line is None or row.line != group[0].line):
            yield group
            group = []
        group.append(row)
    if group:
        yield group
