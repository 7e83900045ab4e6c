"""Recognise what one file holds, and open it as a source."""

from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import IO, Any

from vlp.data.images.picture import is_image_name
from vlp.data.sources import annotations, dialogues, repositories, tables
from vlp.data.sources.cells import is_url
from vlp.data.sources.formats import Replay, Table, arrow, delimited, grids, json_files, xlsx
from vlp.data.sources.image_finder import ImageFinder
from vlp.data.sources.records import COLUMN_OPTIONS, Rows, Source, SourceOptions, refuse_options
from vlp.errors import InputError
from vlp.utils import console
from vlp.utils.text_io import MAX_LINE_CHARACTERS, TextFile, line_too_long

_HEAD_LINES = 50
_UNPACK = "compressed. Unpack it first"
_NOT_TABLES = {
    b"\xd0\xcf\x11\xe0": "an old or an encrypted Excel file. Save it as xlsx or CSV",
    b"\x1f\x8b": _UNPACK,
    b"\xfd7zXZ": _UNPACK,
    b"\x28\xb5\x2f\xfd": _UNPACK,
    b"BZh91AY": _UNPACK,
    b"%PDF": "a PDF. Give a table or a folder",
    b"version https://git-lfs": "only a Git LFS pointer. Run `git lfs pull`",
}


def read_file(path: Path | str, options: SourceOptions, also: tuple[Path, ...] = ()) -> Source:
    """Open a table or an annotation file, which may be a pipe, compressed or remote.

    `also` holds more folders in which its images may be.
    """
    refuse_options(path, "a file", options, "caption_ending")
    with ExitStack() as stack:
        file = stack.enter_context(repositories.open_file(path))
        opened = _recognise(path, file, options, also)
        kind = "a text file" if opened.kind == "table" else f"a file of {opened.kind}"
        for name, owner in (("sheet", "xlsx"), ("delimiter", "table")):
            if opened.kind != owner:
                refuse_options(path, kind, options, name)
        if isinstance(opened, Source):
            given = _without_none(options) if opened.kind == "conversations" else options
            refuse_options(path, kind, given, *COLUMN_OPTIONS)
        else:
            opened = tables.read_table(path, opened, options, also)
        opened.rows = _closing(opened.rows, stack.pop_all())
    return opened


def _without_none(options: SourceOptions) -> SourceOptions:
    return replace(options, caption_column=None) if options.caption_column == "none" else options


def _closing(rows: Rows, stack: ExitStack) -> Rows:
    with stack:
        yield from rows


def _recognise(
    path: Path | str, file: IO[bytes], options: SourceOptions, also: tuple[Path, ...]
) -> Table | Source:
    start = file.read(32)
    for mark, what in _NOT_TABLES.items():
        if start.startswith(mark):
            raise InputError(f"{path} is {what}.")
    if is_image_name(str(path)):
        raise InputError(f"{path} is one image. Give its folder, or a table that names it.")
    if start.startswith((arrow.PARQUET_MARK, b"ARROW1", arrow.ARROW_MARKS[1])):
        return arrow.from_parquet([path], lambda _: _again(file))
    probe = ImageFinder(path, options.images, also)
    if start.startswith(b"PK\x03\x04"):
        return grids.from_grid("xlsx", xlsx.sheet(path, options.sheet, file), options, probe.finds)
    return _read_text(path, TextFile(file, path, options.encoding), options, probe)


def _again(file: IO[bytes]) -> IO[bytes]:
    """Return a handle on the same file that can be closed by itself."""
    handle = open(file.fileno(), "rb", buffering=0, closefd=False)  # noqa: SIM115
    handle.seek(0)
    return handle


def _read_text(
    path: Path | str, lines: TextFile, options: SourceOptions, probe: ImageFinder
) -> Table | Source:
    head = list(islice(filter(None, map(str.strip, lines)), _HEAD_LINES))
    if not head:
        raise InputError(f"{path} is empty. Check the export that made it.")
    ending = Path(str(path).lower().removesuffix(".gz")).suffix
    is_named_table = ending in (".csv", ".tsv")
    if ending in (".json", ".jsonl", ".ndjson") or _starts_as_json(head, is_named_table):
        return _read_json(path, lines, head, options)
    if all(is_url(line) and len(line.split()) == 1 and "," not in line for line in head):
        raise tables.img2dataset_advice(path, "txt")
    tokens = [*map(annotations.is_token_line, head)]
    if 2 * sum(tokens) > len(head) and (tokens[0] or not is_named_table) and not options.delimiter:
        return annotations.flickr_tokens(path, lines, options)
    dialect = delimited.dialect_of(lines, options.delimiter, probe.finds)
    if dialect.invalid_line:
        console.warn(
            f"{path} is not valid CSV, first on line {dialect.invalid_line:,}. Quotes that do not "
            "enclose a whole cell are read as text."
        )
    grid = Replay(lambda: delimited.delimited(lines, dialect))
    table = grids.from_grid("table", grid, options, probe.finds)
    table.img2dataset_format = {",": "csv", "\t": "tsv"}.get(dialect.separator)
    return table


def _starts_as_json(head: list[str], is_named_table: bool) -> bool:
    if not head[0].startswith(("{", "[{")) and head[0] != "[":
        return False
    _, value = next(json_files.json_lines(head))
    return not is_named_table or isinstance(value, dict | list) or len(head[0]) <= 2


def _read_json(
    path: Path | str, lines: TextFile, head: list[str], options: SourceOptions
) -> Table | Source:
    document = json_files.json_document(path, lines, head)
    if document is None:
        if max(map(len, lines)) > MAX_LINE_CHARACTERS:
            raise line_too_long(path)
        return _of_items(path, "JSON Lines", Replay(lambda: json_files.json_lines(lines)), options)
    images = document.get("images") if isinstance(document, dict) else None
    if isinstance(images, list) and images and isinstance(first := images[0], dict):
        if isinstance(document.get("annotations"), list) and {"id", "file_name"} <= set(first):
            return annotations.coco(path, document, options)
        if {"filename", "sentences"} <= set(first):
            return annotations.karpathy(path, document, options)
    items = json_files.items_of(document)
    return _of_items(path, "JSON", Replay(lambda: enumerate(items, 1)), options)


def _of_items(
    path: Path | str, kind: str, items: Iterable[tuple[int, Any]], options: SourceOptions
) -> Table | Source:
    """Read JSON items as conversations or as a table. Naming a column forces a table."""
    names_a_column = any(getattr(_without_none(options), name) for name in COLUMN_OPTIONS)
    first_items = (item for _, item in islice(items, _HEAD_LINES))
    if not names_a_column and any(map(dialogues.is_dialogue_alone, first_items)):
        votes = [dialogues.is_dialogue_alone(item) for _, item in items]
        if 2 * sum(votes) > len(votes):
            source = dialogues.dialogues(path, items, options)
            return replace(source, caption_hint="") if options.caption_column else source
    rows = Replay(lambda: json_files.json_rows(items))
    return Table(kind, rows, img2dataset_format="json" if kind == "JSON" else "jsonl")
