"""Delimited text and xlsx sheets, as rows of cells with their line numbers."""

import csv
import datetime
import re
import zipfile
from collections import deque
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path

from vlp.data.images.picture import is_image_name
from vlp.data.limits import RaisedLimit
from vlp.errors import InputError, abbreviated, did_you_mean, first_line, option
from vlp.utils.text_io import MAX_LINE_CHARACTERS

Grid = Iterator[tuple[int, list[str]]]

_SEPARATORS = "\t,;|"
_HEAD_LINES = 200
_ID = re.compile(r"[\w/-]*\d[\w/-]*")
_MAX_LINES_IN_A_CELL = 1000
_long_cells_allowed = RaisedLimit(csv.field_size_limit, csv.field_size_limit, MAX_LINE_CHARACTERS)


def delimited(text: Iterator[str]) -> Grid:
    """Split lines of CSV or TSV into cells. The separator is stated or guessed."""
    lines = enumerate(text, 1)
    head = list(islice(lines, _HEAD_LINES))
    if head and (stated := re.fullmatch(r'"?sep=(.)"?[,;\t]*\s*', head[0][1], re.IGNORECASE)):
        separator = stated[1]
        head = head[1:]
    else:
        separator = max(_SEPARATORS, key=lambda candidate: _fit(head, candidate))
    return _rows(chain(head, lines), separator)


def _fit(head: list[tuple[int, str]], separator: str) -> tuple[bool, int, int]:
    """Score a separator. A good one sets image names apart, and gives rows of one width."""
    rows = [cells for _, cells in _rows(iter(head), separator) if any(cells)]
    widths = [len(cells) for cells in rows]
    usual = max(set(widths) - {1}, key=lambda width: (widths.count(width), -width), default=None)
    if usual is None:
        return False, 0, 0
    named = sum(len(cells) > 1 and _names_image(cells, strictly=True) for cells in rows)
    split = sum(width > 1 for width in widths)
    return split >= len(rows) / 2, named, split + widths.count(usual)


def _names_image(cells: list[str], strictly: bool = False) -> bool:
    return any(
        is_image_name(cell.strip()) and not (strictly and any(s in cell for s in _SEPARATORS))
        for cell in cells
    )


def _rows(lines: Iterator[tuple[int, str]], separator: str) -> Grid:
    """Yield rows by CSV's quoting. Where that fails, quotes are text and a line is a row."""
    ahead: deque[tuple[int, str]] = deque()
    padding = re.compile(rf'" +(?={re.escape(separator)}|[\r\n]*$)')

    def upcoming() -> Iterator[str]:
        for index in range(_MAX_LINES_IN_A_CELL):
            if index == len(ahead):
                ahead.extend(islice(lines, 1))
            if index == len(ahead):
                return
            yield ahead[index][1]

    def quoted(texts: Iterator[str], bare: list[str]) -> tuple[list[str], int] | None:
        """Return the next row's cells and how many lines they take, or None if it is not CSV."""
        reader = csv.reader(texts, delimiter=separator, strict=True, skipinitialspace=True)
        try:
            with _long_cells_allowed:
                cells = next(reader)
        except csv.Error:
            return None
        # A stray quote must not swallow the rows below it.
        below = [text.split(separator) for _, text in islice(ahead, 1, reader.line_num)]
        if _names_image(bare) and any(len(row) > 1 and _names_image(row) for row in below):
            return None
        if below and all(len(row) == len(bare) and _ID.fullmatch(row[0]) for row in [bare, *below]):
            return None
        return cells, reader.line_num

    while (line := next(upcoming(), None)) is not None:
        number = ahead[0][0]
        cells = line.rstrip("\r\n").split(separator)
        taken = 1
        if '"' in line:
            unpadded = (padding.sub('"', text) for text in upcoming())
            cells, taken = quoted(upcoming(), cells) or quoted(unpadded, cells) or (cells, 1)
        for _ in range(taken):
            ahead.popleft()
        yield number, cells


def sheet(path: Path, name: str | None) -> Grid:
    """Yield the rows of an xlsx sheet: the named one, or else the one that names images."""
    import openpyxl

    with path.open("rb") as file:
        try:
            book = openpyxl.load_workbook(file, read_only=True, data_only=True)
        except (zipfile.BadZipFile, KeyError, ValueError, SyntaxError, OSError) as error:
            raise InputError(
                f"{path} is not a whole xlsx workbook: {first_line(error)}. Save it again."
            ) from error
        sheets = {each.title: each for each in book.worksheets}
        for each in sheets.values():
            each.reset_dimensions()  # Some writers state a size that leaves rows out.
        if name is None:
            name = _sheet_with_images(path, sheets)
        if name not in sheets:
            raise InputError(f"{path} has no sheet '{name}'. {did_you_mean(name, sheets)}")
        for number, row in enumerate(sheets[name].iter_rows(), 1):
            yield number, [_cell_text(cell.value, cell.number_format) for cell in row]


def _sheet_with_images(path: Path, sheets: dict) -> str:
    heads = {
        title: [
            [str(value) for value in row if value is not None]
            for row in each.iter_rows(max_row=_HEAD_LINES, values_only=True)
        ]
        for title, each in sheets.items()
        if each.sheet_state == "visible"
    }
    filled = [title for title, rows in heads.items() if any(rows)]
    candidates = [title for title in filled if any(map(_names_image, heads[title]))] or filled
    if len(candidates) > 1:
        raise InputError(
            f"{path} has the sheets {abbreviated(candidates, 10)}. "
            f"Choose one with {option('sheet')}."
        )
    return (candidates or list(sheets))[0]


def _cell_text(value: object, number_format: str | None) -> str:
    """Return what the spreadsheet shows: 7 in the format 000 is 007."""
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float) and float(value).is_integer():
        zeros = re.fullmatch("0+", number_format or "")
        return str(int(value)).zfill(len(zeros[0]) if zeros else 0)
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value.date().isoformat()
    if isinstance(value, str) and "_x" in value:  # xlsx writes control characters in this way.
        return re.sub("_x([0-9A-F]{4})_", lambda code: chr(int(code[1], 16)), value)
    return "" if value is None else str(value)
