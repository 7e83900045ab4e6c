"""Tables of results as Markdown and CSV, in which a cell's text stays text."""

import csv
import io
import re
from collections.abc import Iterable, Sequence

_MARKUP = re.compile(r"([\\`*\[\]<>|&]|(?<!\w)_|_(?!\w))")


def plain(text: str) -> str:
    """Escape text so that Markdown shows these very characters, on one line."""
    return _MARKUP.sub(r"\\\1", " ".join(text.split()))


def markdown(rows: Sequence[Sequence[str]]) -> str:
    """Return a Markdown table whose header is the first row."""
    cells = [[plain(cell) for cell in row] for row in rows]
    lines = [cells[0], ["---"] * len(cells[0]), *cells[1:]]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def csv_text(rows: Iterable[Sequence[object]]) -> str:
    """Return the rows as CSV.

    Text that begins as a formula does gets an apostrophe, since a spreadsheet would run it.
    """
    return "".join(map(_csv_line, rows))


def _csv_line(row: Sequence[object]) -> str:
    text = io.StringIO()
    # With its own line end, the writer quotes a cell that holds either of that end's characters.
    csv.writer(text).writerow(
        f"'{c}" if isinstance(c, str) and c.lstrip()[:1] in tuple("=+-@") else c for c in row
    )
    return text.getvalue().removesuffix("\r\n") + "\n"
