"""CSV, TSV and lines of a name and a text, as rows of cells with their line numbers."""

import csv
import re
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice, takewhile

from vlp.data.images.picture import is_image_name
from vlp.data.limits import RaisedLimit
from vlp.data.sources.cells import IMAGE_ENDING, flattened, holds_image, split_image_names
from vlp.data.sources.formats import replayable
from vlp.data.sources.formats.grids import is_usual_name
from vlp.errors import InputError, option
from vlp.utils.text_io import MAX_LINE_CHARACTERS

Cells = Iterator[tuple[int, list[str]]]

_SEPARATORS = "\t,;|"
_SPELLED = {"tab": "\t", "\\t": "\t", "space": " ", "comma": ",", "semicolon": ";"}
_SEP_LINE = re.compile(r'"?sep=(.)"?[,;\t]*\s*', re.IGNORECASE)
_NAME_THEN_TEXT = re.compile(rf"([^\t,;|]+?{IMAGE_ENDING.pattern}|\S+)(?:\s+(.*))?", re.IGNORECASE)
_ID = re.compile(r"[\w/-]*\d[\w/-]*")
_HEAD_LINES = 200
_ROWS_AT_ONCE = 256
_MAX_LINES_IN_A_CELL = 1000
_long_cells_allowed = RaisedLimit(csv.field_size_limit, csv.field_size_limit, MAX_LINE_CHARACTERS)


@dataclass(frozen=True)
class Dialect:
    """How a file's lines are split into cells."""

    separator: str
    skipped_lines: int = 0  # Excel's `sep=` line is no row.
    invalid_line: int | None = None  # The first row that breaks CSV's quoting starts here.
    is_name_then_text: bool = False  # Only the first space of a line separates.


class _InvalidCsv(Exception):
    def __init__(self, line: int) -> None:
        self.line = line


def dialect_of(
    lines: Iterable[str],
    delimiter: str | None = None,
    finds_image: Callable[[object], bool] = lambda _: False,
) -> Dialect:
    """Find a file's separator, unless it is given, and check the quoting of the whole file."""
    head = list(islice(lines, _HEAD_LINES))
    stated = _SEP_LINE.fullmatch(head[0]) if head else None
    skipped = int(bool(stated))
    head = head[skipped:]
    separator = _SPELLED.get(delimiter.lower(), delimiter) if delimiter else stated and stated[1]
    separator = separator or _likeliest_separator(head, finds_image)
    if len(separator) != 1 or separator in '"\r\n':
        raise InputError(
            f"{option('delimiter', delimiter)} is no separator. Give one character, tab or space."
        )
    if separator == " " and not _is_spaced_table(islice(lines, skipped, None)):
        return Dialect(separator, skipped, is_name_then_text=True)
    try:
        deque(_valid_rows(islice(lines, skipped, None), separator, skipped), 0)
    except _InvalidCsv as error:
        return Dialect(separator, skipped, error.line)
    return Dialect(separator, skipped)


def delimited(text: Iterable[str], dialect: Dialect | None = None) -> Cells:
    """Split lines into cells. A valid file gives what Python's `csv` gives."""
    if dialect is None:
        text = replayable(text)
        dialect = dialect_of(text)
    lines = islice(text, dialect.skipped_lines, None)
    numbered = enumerate(lines, 1 + dialect.skipped_lines)
    if dialect.is_name_then_text:
        return ((number, _name_and_text(line)) for number, line in numbered)
    if dialect.invalid_line:
        return _mended_rows(numbered, dialect.separator)
    return _valid_rows(lines, dialect.separator, dialect.skipped_lines)


def _valid_rows(lines: Iterable[str], separator: str, skipped: int = 0) -> Cells:
    reader = csv.reader(lines, delimiter=separator, strict=True, skipinitialspace=True)
    start = 1 + skipped
    while True:
        rows = []
        # The limit is the whole process's, so it is not kept raised across a `yield`.
        with _long_cells_allowed:
            try:
                for cells in islice(reader, _ROWS_AT_ONCE):
                    rows.append((start, cells))
                    start = reader.line_num + 1 + skipped
            except csv.Error as error:
                raise _InvalidCsv(start) from error
        if not rows:
            return
        yield from rows


def _likeliest_separator(head: list[str], finds_image: Callable[[object], bool]) -> str:
    grids = {separator: _head_rows(head, separator) for separator in _SEPARATORS}
    fits = {separator: _fit(rows) for separator, rows in grids.items()}
    best = max(fits, key=fits.__getitem__)
    header_names, _, naming_share, _, starting_share = fits[best]
    if header_names or starting_share > 0.5:
        return best
    # No separator follows an image's name at the start of the lines, but a space may.
    spaced = [cells for line in head if len(cells := _name_and_text(line)) > 1]
    named = [cells for cells in spaced if _is_only_images(cells[0])]
    if len(named) / max(1, sum(bool(line.strip()) for line in head)) >= max(0.5, naming_share):
        return " "
    if naming_share > 0.5:
        return best
    ids = (cell for cells in grids[best][:20] for cell in cells)
    starts_with_id = any(finds_image(cells[0]) for cells in spaced[:20])
    return " " if starts_with_id and not any(map(finds_image, ids)) else best


def _head_rows(head: list[str], separator: str) -> list[list[str]]:
    try:
        rows = list(_valid_rows(head, separator))
    except _InvalidCsv:  # The head may also end inside a cell.
        rows = list(_mended_rows(enumerate(head), separator))
    return [cells for _, cells in rows if "".join(cells).strip()]


def _fit(rows: list[list[str]]) -> tuple[int, bool, float, float, float]:
    """Score a separator. A good one sets a header's names and the images apart, at one width."""
    split = [cells for cells in rows if len(cells) > 1]
    if not split:
        return 0, False, 0, 0, 0
    above_data = takewhile(lambda cells: not any(map(IMAGE_ENDING.search, cells)), rows[:10])
    as_usual = max(Counter(map(len, split)).values())
    # One word of a title may look like a column's name.
    names = max((sum(map(is_usual_name, cells)) for cells in above_data), default=0)
    return (
        names if names > 1 else 0,
        2 * len(split) >= len(rows),
        sum(any(map(_is_only_images, cells)) for cells in split) / len(rows),
        (len(split) + as_usual) / len(rows),
        sum(_is_only_images(cells[0]) for cells in split) / len(rows),
    )


def _is_only_images(cell: str) -> bool:
    names = [name for item in flattened(cell.strip()) for name in split_image_names(str(item))]
    return bool(names) and all(holds_image(n) and {*n}.isdisjoint(_SEPARATORS) for n in names)


def _name_and_text(line: str) -> list[str]:
    match = _NAME_THEN_TEXT.fullmatch(line.strip())
    return [cell for cell in match.groups() if cell] if match else []


def _is_spaced_table(lines: Iterable[str]) -> bool:
    """Return whether every space separates, as with quoted texts, numbers or a wide header."""
    widths = set()
    has_header = None
    has_words = False
    try:
        for _, cells in _valid_rows((line.strip() + "\n" for line in lines), " "):
            if cells:
                widths.add(len(cells))
                has_header = (
                    any(map(is_usual_name, cells[:1])) if has_header is None else has_header
                )
                has_words = has_words or any(c.isalpha() for cell in cells[1:] for c in cell)
                if len(widths) > 1 or (len(cells) > 2 and has_words and not has_header):
                    return False
    except _InvalidCsv:
        return False
    return True


def _mended_rows(lines: Iterator[tuple[int, str]], separator: str) -> Cells:
    """Yield an invalid file's rows. Where quoting fails, quotes are text and a line is a row."""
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


def _names_image(cells: list[str]) -> bool:
    return any(is_image_name(cell.strip()) for cell in cells)
