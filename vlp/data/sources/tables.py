"""Tables of any file type, as records."""

import ast
import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

from vlp.data.labels.class_names import distinct_classes
from vlp.data.limits import MAX_JSON_DEPTH, BadSample, check_depth
from vlp.data.sources import columns
from vlp.data.sources.columns import Columns, Row
from vlp.data.sources.grids import Grid
from vlp.data.sources.image_finder import ImageFinder
from vlp.data.sources.records import Record, Rejected, Rows, Source, SourceOptions, tidy_captions
from vlp.errors import InputError, first_line

NumberedRows = Iterator[tuple[int, Row | BadSample]]

_HEAD_ROWS = 200
_TRAILING_COMMA = re.compile(r",\s*\}\s*,?\s*$|\}\s*,\s*$")
_SPREADSHEET_ERRORS = {"#N/A", "#REF!", "#VALUE!", "#NAME?", "#DIV/0!", "#NUM!", "#NULL!"}


@dataclass
class Table:
    """Numbered rows of named cells, before any column has been given a role."""

    kind: str
    rows: NumberedRows
    names: list[str] | None = None  # This is None where each row brings its own names.
    # These name the classes of columns that hold class numbers.
    class_names: dict[str, list[str]] | None = None


def from_grid(kind: str, grid: Grid, options: SourceOptions) -> Table:
    """Make a table from rows of cells, with its header if it has one."""
    filled = ((line, cells) for line, cells in grid if any(cell.strip() for cell in cells))
    head = list(islice(filled, _HEAD_ROWS))
    header = _header_index([cells for _, cells in head], options)
    if header is None:
        # Take the commonest width, so that a row with a stray separator stands out.
        widths = [len(_trimmed(cells)) for _, cells in head] or [0]
        width = max(set(widths), key=lambda width: (widths.count(width), -width))
        titles = [""] * max(width, min(2, max(widths)))
    else:
        titles = _trimmed(head[header][1])
        head = head[header + 1 :]
    names: list[str] = []
    for number, title in enumerate((title.strip() for title in titles), 1):
        title = title or f"column {number}"
        names.append(f"{title} ({number})" if title in names else title)

    def rows() -> NumberedRows:
        for line, cells in chain(head, filled):
            if len(cells) > len(names) and len(_trimmed(cells)) > len(names):
                yield (
                    line,
                    BadSample("too many cells", "put text that holds the separator in quotes"),
                )
            elif cells[: len(titles)] != titles:  # Joined files repeat their header.
                yield line, dict(zip(names, map(str.strip, cells), strict=False))

    return Table(kind, rows(), names)


def _trimmed(cells: list[str]) -> list[str]:
    return cells[: max((i + 1 for i, cell in enumerate(cells) if cell.strip()), default=0)]


def _header_index(rows: list[list[str]], options: SourceOptions) -> int | None:
    """Find the row of column names, which may stand below a title, or return None."""
    flags = (options.image_column, options.caption_column, options.label_column)
    requested = {columns.simplified(flag) for flag in flags if flag and not flag.isdecimal()}

    def known(cells: list[str]) -> int:
        return sum(
            columns.simplified(cell) in requested
            or columns.is_image_column(cell)
            or columns.is_caption_column(cell)
            for cell in cells
        )

    def is_data(cells: list[str]) -> bool:
        return any(columns.holds_image(cell) or columns.is_url(cell) for cell in cells)

    first_data = next((index for index, cells in enumerate(rows) if is_data(cells)), None)
    above = rows[:first_data]
    if any(map(known, above)):
        return max(range(len(above)), key=lambda i: (known(above[i]), len(_trimmed(above[i])), -i))
    if first_data is None:
        return 0 if rows and not (options.image_column or "").isdecimal() else None
    # No name is known, so take the fullest row above the data, and the first of several.
    filled = [sum(map(bool, cells)) for cells in above]
    if not above or max(filled) == 1:
        return len(above) - 1 if above else None
    return filled.index(max(filled))


def json_rows(items: Iterator[tuple[int, Any]]) -> NumberedRows:
    """Yield numbered JSON items as rows, with a `BadSample` for each that cannot be one."""
    for line, item in items:
        try:
            check_depth(item)
        except BadSample as problem:
            item = problem
        yield line, item if isinstance(item, dict | BadSample) else BadSample("not a JSON object")


def json_lines(lines: Iterator[str]) -> Iterator[tuple[int, Any]]:
    """Yield each line's number and value, or a `BadSample` where it does not parse."""
    for number, line in enumerate(lines, 1):
        if line.strip():
            try:
                yield number, json.loads(_TRAILING_COMMA.sub("}", line), strict=False)
            except ValueError as error:
                yield number, BadSample("bad JSON", getattr(error, "msg", ""))
            except RecursionError:
                yield number, BadSample("JSON too deep", f"the limit is {MAX_JSON_DEPTH} levels")


def from_parquet(paths: list[Path]) -> Table:
    """Open Parquet files as one table, with any class names that Hugging Face stored."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    def opened(path: Path) -> pq.ParquetFile:
        try:
            return pq.ParquetFile(path)
        except (pa.ArrowException, OSError) as error:
            raise InputError(f"{path} is not a whole Parquet file: {first_line(error)}.") from error

    def rows() -> Iterator[Row]:
        for path in paths:
            for batch in opened(path).iter_batches(256):
                yield from batch.to_pylist()

    schema = opened(paths[0]).schema_arrow
    described = json.loads((schema.metadata or {}).get(b"huggingface", b"{}"))
    features = described.get("info", {}).get("features", {})
    class_names = {
        name: distinct_classes(feature["names"])
        for name, feature in features.items()
        if isinstance(feature, dict) and "names" in feature
    }
    return Table("Parquet", enumerate(rows(), 1), schema.names, class_names)


def read_table(path: Path, table: Table, options: SourceOptions) -> Source:
    """Choose a table's columns, and return its rows as a source."""
    head = list(islice(table.rows, _HEAD_ROWS))
    good = [row for _, row in head if isinstance(row, dict)]
    if not good:
        why = f" Line {head[0][0]}: {head[0][1]}." if head else ""
        raise InputError(f"{path} has no rows to read.{why} Check the export that made it.")
    names = table.names or list(dict.fromkeys(name for row in good for name in row))
    chosen = columns.choose(path, names, good, options)
    classes = (table.class_names or {}).get(chosen.label or "")
    finder = ImageFinder(path, options.images)

    def records() -> Rows:
        for line, row in chain(head, table.rows):
            try:
                if isinstance(row, BadSample):
                    raise row
                yield _record(row, line, chosen, finder, classes)
            except BadSample as problem:
                typed = row.get(chosen.image) if isinstance(row, dict) else ""
                name = typed if isinstance(typed, str) else ""
                yield Rejected(line, name, problem.reason, problem.detail)

    return Source(f"{table.kind}: {chosen.describe()}", records(), classes)


def _record(
    row: Row, line: int, chosen: Columns, finder: ImageFinder, classes: list[str] | None
) -> Record:
    cell = row.get(chosen.image)
    data, typed = (cell.get("bytes"), cell.get("path")) if isinstance(cell, dict) else (cell, cell)
    if isinstance(data, bytes):
        record = Record(typed if isinstance(typed, str) and typed else f"row {line}", data)
    else:
        record = Record(*finder.find(_text(typed)))
    record.line = line
    if chosen.template:
        cells = (
            cell_texts(row.get(column or "")) if column else [] for _, column in chosen.template
        )
        values = [", ".join(texts).strip() for texts in cells]
        joined = "".join(text + v for (text, _), v in zip(chosen.template, values, strict=True))
        record.captions = tidy_captions([re.sub(" +", " ", joined)] if any(values) else [])
    else:
        record.captions = tidy_captions(t for c in chosen.captions for t in cell_texts(row.get(c)))
    if (chosen.captions or chosen.template) and not record.captions:
        raise BadSample("no caption")
    if chosen.label:
        label = row.get(chosen.label)
        if classes and isinstance(label, int):
            label = classes[label] if 0 <= label < len(classes) else None
        record.label = next(iter(tidy_captions([_text(label)])), None)
        if record.label is None:
            raise BadSample("no label")
    used = {chosen.image, chosen.label, *chosen.captions} - {chosen.group}
    record.extras = {name: json_safe(value) for name, value in row.items() if name not in used}
    return record


def _text(value: object) -> str:
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    return value if isinstance(value, str) else json.dumps(value, default=str).strip('"')


def cell_texts(value: object) -> list[str]:
    """Return a cell's captions: one, or a list, even a list that pandas wrote out as text."""
    if isinstance(value, str) and re.match(r"""\[\s*["'].*["']\s*\]$|\[\]$""", value, re.DOTALL):
        # Python would join NumPy's ['a' 'b'] into one string.
        with_commas = re.sub(r"""(?<=[^\\,\s]["'])\s+(?=["'])""", ", ", value)
        for parse, text in ((json.loads, value), (ast.literal_eval, with_commas)):
            try:
                value = parse(text)
                break
            except (ValueError, SyntaxError, RecursionError, MemoryError):
                continue
    if isinstance(value, list):
        return [text for item in value for text in cell_texts(item)]
    if isinstance(value, dict):
        inner = [
            item for name, item in value.items() if name == "raw" or columns.is_caption_column(name)
        ]
        return cell_texts(inner[:1])
    if isinstance(value, str) and value in _SPREADSHEET_ERRORS:
        raise BadSample("spreadsheet error", value)
    return [_text(value)]


def json_safe(value: Any) -> Any:
    """Convert a value for standard JSON, which has no NaN, bytes or dates."""
    if isinstance(value, dict):
        return {str(name): json_safe(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [json_safe(item) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, bytes):
        return value.hex()
    return value if value is None or isinstance(value, str | int) else str(value)
