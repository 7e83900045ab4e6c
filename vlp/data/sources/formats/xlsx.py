"""A sheet of an xlsx workbook, as rows of cells with their numbers."""

import operator
import re
import warnings
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import IO, Any

from vlp.data.sources.cells import SheetCell, holds_image
from vlp.data.sources.formats import number_formats
from vlp.errors import InputError, abbreviated, did_you_mean, first_line, option
from vlp.utils.text_io import MAX_LINE_CHARACTERS

_HEAD_ROWS = 200
_ENDS_OF_CELLS = (b"c>", b"si>", b"/>")
_DAMAGE = (
    *(zipfile.BadZipFile, zlib.error, EOFError, OSError),
    *(SyntaxError, LookupError, ValueError, TypeError),
)


def sheet(
    path: Path | str, name: str | None, file: IO[bytes] | None = None
) -> Iterator[tuple[int, list[str]]]:
    """Yield the rows of a sheet: the named one, or else the one that names images.

    The workbook is read from `file` if that is open already.
    """
    with nullcontext(file) if file else open(path, "rb") as book, warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="openpyxl")  # They are about styles and charts.
        try:
            _refuse_huge_cells(path, book)
            rows = _rows(path, name, book)
        except InputError:
            raise
        except _DAMAGE as error:
            raise InputError(
                f"{path} is not a whole xlsx workbook: {first_line(error)}. Save it again."
            ) from error
    width = max(map(len, rows), default=0)
    return enumerate((cells + [""] * (width - len(cells)) for cells in rows), 1)


def _refuse_huge_cells(path: object, file: IO[bytes]) -> None:
    """Look through large parts in pieces, since the parser would hold a whole cell in memory."""
    with zipfile.ZipFile(file) as book:
        for part in book.infolist():
            if part.file_size > MAX_LINE_CHARACTERS and part.filename.endswith((".xml", ".rels")):
                with book.open(part) as content:
                    while len(piece := content.read(MAX_LINE_CHARACTERS)) == MAX_LINE_CHARACTERS:
                        if not any(end in piece for end in _ENDS_OF_CELLS):
                            raise InputError(
                                f"{path} has a cell of over {MAX_LINE_CHARACTERS:,} bytes. Check "
                                "the export that made it."
                            )


def _stored_cells(sheet: Any) -> Iterator[list[Any]]:
    """Yield each row's cells, without the fillers that a styled cell far to the right brings."""
    from openpyxl.cell.read_only import EMPTY_CELL

    return (list(filter(partial(operator.is_not, EMPTY_CELL), row)) for row in sheet.iter_rows())


def _sheets(file: IO[bytes], with_formulas: bool = False) -> dict[str, Any]:
    import openpyxl

    book = openpyxl.load_workbook(file, read_only=True, data_only=not with_formulas)
    for each in book.worksheets:
        each.reset_dimensions()  # Some writers state a size that leaves rows out.
    return {each.title: each for each in book.worksheets}


def _rows(path: object, name: str | None, file: IO[bytes]) -> list[list[str]]:
    sheets = _sheets(file)
    name = name or _sheet_with_images(path, sheets)
    if name not in sheets:
        raise InputError(f"{path} has no sheet '{name}'. {did_you_mean(name, sheets)}")
    # XlsxWriter stores 0 for each formula, and asks that the spreadsheet compute it.
    unset = (None, 0) if _awaits_computing(file) else (None,)
    rows: list[dict[int, str]] = []
    doubtful = set()
    for row in _stored_cells(sheets[name]):
        rows.append(
            {
                cell.column: _cell_text(cell.value, cell.number_format or "General")
                for cell in row
                if cell.value is not None
            }
        )
        doubtful |= {c.coordinate for c in row if c.value in unset and c.data_type == "n"}
    for row in _stored_cells(_sheets(file, with_formulas=True)[name]) if doubtful else ():
        for cell in row:
            if cell.data_type == "f" and cell.coordinate in doubtful:
                advice = f"cell {cell.coordinate}; open the workbook in a spreadsheet and save it"
                problem = "formula without a value", advice
                rows[cell.row - 1][cell.column] = SheetCell("=", "", problem)
    return [[row.get(n, "") for n in range(1, max(row, default=0) + 1)] for row in rows]


def _awaits_computing(file: IO[bytes]) -> bool:
    with zipfile.ZipFile(file) as book:
        names = [name for name in book.namelist() if name.endswith("/workbook.xml")]
        return any(re.search(rb'fullCalcOnLoad="(1|true)"', book.read(name)) for name in names)


def _sheet_with_images(path: object, sheets: dict[str, Any]) -> str:
    heads = {
        title: [
            value
            for row in each.iter_rows(max_row=_HEAD_ROWS, values_only=True)
            for value in row
            if value is not None
        ]
        for title, each in sheets.items()
        if each.sheet_state == "visible"
    }
    filled = [title for title, values in heads.items() if values]
    candidates = [title for title in filled if any(map(holds_image, heads[title]))] or filled
    if len(candidates) > 1:
        raise InputError(
            f"{path} has the sheets {abbreviated(candidates, 10)}. "
            f"Choose one with {option('sheet')}."
        )
    return (candidates or list(sheets))[0]


def _cell_text(value: Any, code: str) -> str:
    if isinstance(value, str) and "_x" in value:  # xlsx writes control characters in this way.
        value = re.sub("_x([0-9A-F]{4})_", lambda number: chr(int(number[1], 16)), value)
    plain = number_formats.plain(value)
    if value is None or isinstance(value, bool) or (code == "General" and isinstance(value, str)):
        return plain
    shown = number_formats.shown(value, code)
    # The zeros of 007 are part of an id.
    is_padded = re.fullmatch("0+", code) and plain.isdecimal()
    return shown if shown == plain or is_padded else SheetCell(shown, plain)
