"""Recognise what the user has, and read it as records."""

import json
import re
import shlex
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import Any

from vlp.data.images.picture import is_image_name
from vlp.data.limits import MAX_JSON_DEPTH, BadSample
from vlp.data.shards.locate import looks_like_shards
from vlp.data.sources import annotations, dialogues, grids, img2dataset, tables
from vlp.data.sources.columns import is_url
from vlp.data.sources.folders import read_folder
from vlp.data.sources.from_shards import read_shards
from vlp.data.sources.records import Record, Rejected, Rows, Source, SourceOptions, tidy_captions
from vlp.data.sources.tables import Table
from vlp.errors import InputError, abbreviated, did_you_mean, first_line, option
from vlp.utils.text_io import read_lines

__all__ = ["Record", "Rejected", "Source", "SourceOptions", "open_source"]

_METADATA_FILES = ("metadata.jsonl", "metadata.csv", "metadata.tsv", "metadata.parquet")
_TABLE_OPTIONS = ("image_column", "caption_column", "caption_template", "label_column", "sheet")
_NOT_TABLES = {
    b"\xd0\xcf\x11\xe0": "an old or an encrypted Excel file. Save it as xlsx or CSV",
    b"\x1f\x8b": "compressed. Unpack it first",
    b"%PDF": "a PDF. Give a table or a folder",
}


def open_source(source: str, options: SourceOptions | None = None) -> Source:
    """Recognise a table, an annotation file, a folder or shards, and open it as a `Source`."""
    options = options or SourceOptions()
    opened = _recognise(source, options)
    for path in options.rewrites:
        if not Path(path).is_file():
            raise InputError(f"{option('rewrites', path)} does not exist. Check the path.")
        opened.rows = _with_rewrites(opened.rows, Path(path), options.encoding)
    return opened


def _recognise(source: str, options: SourceOptions) -> Source:
    path = Path(source).expanduser()
    names = {entry.name.lower(): entry for entry in path.iterdir()} if path.is_dir() else {}
    if metadata := next((names[name] for name in _METADATA_FILES if name in names), None):
        return _read_file(metadata, options)
    if looks_like_shards(source):
        _refuse_options(source, "shards", replace(options, caption_column=None), "images", "split")
        return read_shards(source, options)
    if not path.exists():
        raise InputError(f"{source} does not exist. Check the path.")
    if downloads := img2dataset.download_folders(path):
        unused = replace(options, caption_column=None)
        _refuse_options(source, img2dataset.KIND, unused, "images", "split")
        return img2dataset.read_downloads(downloads, options.caption_column)
    if not path.is_dir():
        return _read_file(path, options)
    if parquet := sorted(entry for name, entry in names.items() if name.endswith(".parquet")):
        parquet = _of_split(parquet, options.split)
        return tables.read_table(parquet[0], tables.from_parquet(parquet), options)
    _refuse_options(source, "a folder of images", options, "split")
    return read_folder(path, options.encoding)


def _of_split(paths: list[Path], wanted: str | None) -> list[Path]:
    """Keep the files of the wanted splits, which Hugging Face names SPLIT-0-of-4.parquet."""
    splits = {path: re.sub(r"(-\d+(-of-.*)?)?$", "", path.stem, count=1) for path in paths}
    known = set(splits.values())
    if wanted is None and len(known) > 1 and known & {"train", "test", "val", "validation"}:
        raise InputError(
            f"{paths[0].parent} holds the splits {abbreviated(sorted(known), 10)}. "
            f"Choose with {option('split')}."
        )
    chosen = set(wanted.split(",")) if wanted else known
    for split in chosen - known:
        raise InputError(f"{paths[0].parent} has no split '{split}'. {did_you_mean(split, known)}")
    return [path for path in paths if splits[path] in chosen]


def _refuse_options(source: object, kind: str, options: SourceOptions, *more: str) -> None:
    for name in (*_TABLE_OPTIONS, *more):
        if getattr(options, name):
            raise InputError(
                f"{option(name)} does not apply to {source}, which is {kind}. Leave it out."
            )


def _read_file(path: Path, options: SourceOptions) -> Source:
    with path.open("rb") as file:
        start = file.read(4)
    for mark, what in _NOT_TABLES.items():
        if start.startswith(mark):
            raise InputError(f"{path} is {what}.")
    if is_image_name(path.name):
        raise InputError(f"{path} is one image. Give its folder, or a table that names it.")
    if start == b"PAR1":
        opened: Table | Source = tables.from_parquet([path])
    elif start == b"PK\x03\x04":
        opened = tables.from_grid("xlsx", grids.sheet(path, options.sheet), options)
    else:
        opened = _read_text(path, options)
    if isinstance(opened, Source):
        _refuse_options(path, f"a file of {opened.kind}", options)
    if options.split and opened.kind != "Karpathy splits":
        raise InputError(
            f"{option('split')} is for Karpathy's JSON, and {path} is not that. Leave it out."
        )
    return opened if isinstance(opened, Source) else tables.read_table(path, opened, options)


def _read_text(path: Path, options: SourceOptions) -> Table | Source:
    lines = read_lines(path, options.encoding)
    head = list(islice(lines, 50))
    filled = [line.strip() for line in head if line.strip()]
    lines = chain(head, lines)
    if not filled:
        raise InputError(f"{path} is empty. Check the export that made it.")
    if all(is_url(line) and len(line.split()) == 1 and "," not in line for line in filled):
        raise InputError(
            f"{path} lists URLs, and downloading them is img2dataset's job; vlp trains on its "
            f"output as it is. Run:\nimg2dataset --url_list {shlex.quote(str(path))} "
            "--resize_mode keep_ratio --output_format webdataset --output_folder shards"
        )
    if sum(bool(annotations.TOKEN_LINE.fullmatch(line)) for line in filled) > len(filled) / 2:
        return annotations.flickr_tokens(path, lines, options)
    suffix = path.suffix.lower()
    if suffix in (".json", ".jsonl", ".ndjson") or filled[0].startswith(("{", "[{")):
        return _read_json(path, filled, lines, options)
    return tables.from_grid("table", grids.delimited(lines), options)


def _read_json(
    path: Path, head: list[str], lines: Iterator[str], options: SourceOptions
) -> Table | Source:
    whole_lines = sum(line.startswith("{") and line.endswith("}") for line in head)
    if len(head) > 1 and whole_lines >= len(head) / 2 and not head[0].startswith("["):
        return _of_items(path, "JSON Lines", tables.json_lines(lines), options)
    try:
        documents = _json_documents("".join(lines))
    except ValueError as error:
        raise InputError(
            f"{path} is not valid JSON: {first_line(error)}. Mend it there."
        ) from error
    except RecursionError as error:
        raise InputError(f"{path} is nested deeper than the limit of {MAX_JSON_DEPTH}.") from error
    document = documents[0] if len(documents) == 1 else documents
    if isinstance(document, dict):
        lists = [
            v for v in document.values() if isinstance(v, list) and v and isinstance(v[0], dict)
        ]
        if any(document.get("images") is each for each in lists):
            first = document["images"][0]
            if isinstance(document.get("annotations"), list) and {"id", "file_name"} <= set(first):
                return annotations.coco(path, document, options)
            if {"filename", "sentences"} <= set(first):
                return annotations.karpathy(path, document, options)
        if document and all(map(is_image_name, document)):  # {"a.jpg": "a caption", ...}
            document = [
                {"image": name, **(value if isinstance(value, dict) else {"caption": value})}
                for name, value in document.items()
            ]
        elif by_column := _transposed(document):
            document = by_column
        elif len(lists) == 1 and not any(is_image_name(str(v)) for v in document.values()):
            document = lists[0]
    items = document if isinstance(document, list) else [document]
    return _of_items(path, "JSON", enumerate(items, 1), options)


def _of_items(
    path: Path, kind: str, items: Iterator[tuple[int, Any]], options: SourceOptions
) -> Table | Source:
    """Read JSON items as conversations or as a table. Naming a column forces a table."""
    head = list(islice(items, 8))
    names_a_column = any(getattr(options, name) for name in _TABLE_OPTIONS)
    if not names_a_column and 2 * sum(dialogues.is_dialogue_alone(item) for _, item in head) > len(
        head
    ):
        return dialogues.dialogues(path, chain(head, items), options)
    return Table(kind, tables.json_rows(chain(head, items)))


def _transposed(document: dict[str, Any]) -> list[dict[str, Any]]:
    """Turn a column for each key, as pandas writes by default, into rows. Others give none."""
    columns = {k: dict(enumerate(v)) if isinstance(v, list) else v for k, v in document.items()}
    if not all(isinstance(column, dict) for column in columns.values()):
        return []
    images = (
        c
        for c in columns.values()
        if any(isinstance(v, str) and is_image_name(v) for v in c.values())
    )
    return [{name: column.get(row) for name, column in columns.items()} for row in next(images, {})]


def _json_documents(text: str) -> list[Any]:
    """Parse one JSON value, or several in a row, as `jq` prints them."""
    decoder = json.JSONDecoder(strict=False)
    documents = []
    at = 0
    while at < len(text):
        if text[at].isspace():
            at += 1
        else:
            document, at = decoder.raw_decode(text, at)
            documents.append(document)
    return documents


def _with_rewrites(rows: Rows, path: Path, encoding: str | None) -> Rows:
    """Add LaCLIP's rewrites, where line N of the file rewrites the caption of row N."""
    for number, (row, line) in enumerate(zip_longest(rows, read_lines(path, encoding)), 1):
        if row is None and not line.strip():
            continue
        if row is None or line is None:
            raise InputError(
                f"{path} has {'more' if row is None else 'fewer'} lines than the source has rows "
                f"(they part at {number:,}). A rewrite file needs one line for each row."
            )
        if isinstance(row, Record):
            try:
                row.rewrites += tidy_captions([line])
            except BadSample as problem:
                row = Rejected(row.line, row.name, problem.reason, f"in its rewrite in {path.name}")
        yield row
