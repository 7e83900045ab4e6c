"""Rows of cells as a table: which row is the header, and what the columns are called."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import islice

from vlp.data.limits import BadSample
from vlp.data.sources.cells import (
    IMAGE_ENDING,
    Row,
    holds_image,
    is_base64_image,
    is_caption_column,
    is_url,
    simplified,
)
from vlp.data.sources.columns import is_image_column
from vlp.data.sources.formats import Replay, Table, replayable
from vlp.data.sources.records import SourceOptions

Grid = Iterable[tuple[int, list[str]]]

_HEAD_ROWS = 200


def from_grid(
    kind: str,
    grid: Grid,
    options: SourceOptions,
    finds_image: Callable[[object], bool] = lambda _: False,
) -> Table:
    """Make a table from rows of cells, with its header if it has one.

    `finds_image` tells whether a cell is the id of an image file, and so no column's name.
    """
    grid = replayable(grid)

    def filled(start: int = 0) -> Iterator[tuple[int, list[str]]]:
        return islice((row for row in grid if "".join(row[1]).strip()), start, None)

    head = [cells for _, cells in islice(filled(), _HEAD_ROWS)]
    header = _header_index(head, options, finds_image)
    start = 0 if header is None else header + 1
    header_cells = [] if header is None else head[header]
    titles = _trimmed(header_cells)
    width = len(titles)
    if header is None:
        width = _width(cells for _, cells in filled())
    elif len(header_cells) > width:  # The last columns may have values and no name.
        width = max(width, min(len(header_cells), _width(cells for _, cells in filled(start))))
    names: list[str] = []
    for number, title in enumerate([*titles, *[""] * (width - len(titles))], 1):
        title = str(title).strip() or f"column {number}"
        names.append(f"{title} ({number})" if title in names else title)

    def rows() -> Iterator[tuple[int, Row | BadSample]]:
        for line, cells in filled(start):
            if len(cells) > width and len(_trimmed(cells)) > width:
                advice = "put text that holds the separator in quotes"
                yield line, BadSample("too many cells", advice)
            elif not titles or cells[: len(titles)] != titles:  # Joined files repeat their header.
                yield line, {name: cell.strip() for name, cell in zip(names, cells, strict=False)}

    return Table(kind, Replay(rows), names)


def is_usual_name(cell: str) -> bool:
    """Return whether a cell is a usual name for a column of images or of captions."""
    return is_image_column(cell) or is_caption_column(cell)


def _trimmed(cells: list[str]) -> list[str]:
    return cells[: max((i + 1 for i, cell in enumerate(cells) if cell.strip()), default=0)]


def _width(rows: Iterable[list[str]]) -> int:
    """Return the commonest width, so that a row with a stray separator stands out."""
    widths: Counter[int] = Counter()
    fullest = 0
    for cells in rows:
        widths[len(cells)] += 1
        if len(cells) > fullest:
            fullest = max(fullest, len(_trimmed(cells)))
    usual = max(widths, key=lambda width: (widths[width], -width), default=0)
    return min(max(usual, 2), fullest)


def _header_index(
    rows: list[list[str]], options: SourceOptions, finds_image: Callable[[object], bool]
) -> int | None:
    """Find the row of column names, which may stand below a title, or return None."""
    flags = (options.image_column, options.caption_column, options.label_column)
    parts = (part for flag in flags if flag for part in (flag, *flag.split(",")))
    requested = {simplified(part) for part in parts if not part.isdecimal()}

    def known(cells: list[str]) -> int:
        return sum(simplified(cell) in requested or is_usual_name(cell) for cell in cells)

    first_data = _first_data_row(rows, finds_image)
    above = rows[:first_data]
    if any(map(known, above)):
        return max(range(len(above)), key=lambda i: (known(above[i]), len(_trimmed(above[i])), -i))
    if not first_data:
        return None
    # No name is known, so take the fullest row above the data, and the first of several.
    filled = [sum(map(bool, cells)) for cells in above]
    return len(above) - 1 if max(filled) == 1 else filled.index(max(filled))


def _first_data_row(rows: list[list[str]], finds_image: Callable[[object], bool]) -> int | None:
    for index, cells in enumerate(rows):
        if any(holds_image(cell) or is_url(cell) or is_base64_image(cell) for cell in cells):
            return index
    for index, cells in enumerate(rows):
        if sum(map(is_usual_name, cells)) > 1:
            continue
        for place, cell in enumerate(cells):
            if not is_usual_name(cell) and finds_image(cell):
                # The ids above it may be of images that are missing.
                shapes = [re.sub(r"\d+", "0", "".join(row[place : place + 1])) for row in rows]
                return shapes.index(shapes[index])
    # A name may also stand in a cell of JSON.
    return next((at for at, cells in enumerate(rows) if any(map(IMAGE_ENDING.search, cells))), None)
