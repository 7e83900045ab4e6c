"""Lines of class names: a plain list, or a table whose other columns hold labels and counts."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import dropwhile

from vlp.errors import InputError
from vlp.utils import console

Names = list[str] | dict[str, str]
"""Class names, in the order of their labels or by label."""

_LABEL = re.compile(r"n\d{8}|/[mg]/0\w+|-?\d+")  # WordNet's ids, Freebase's ids, and numbers.
_FIGURES = re.compile(r"[-+(\[$€£]*\d[\d\s.,:/%)\]eE+-]*|#[0-9a-fA-F]{6}|(?i:true|false)")
_CODE = re.compile(r"[A-Za-z]{0,4}[-_]?\d+|/[mg]/0\w+|\S+://\S+")
_LABEL_FIRST = re.compile(
    r'"?(?P<label>n\d{8}|-?\d+)(?:\.0?)?"?\s*[\s:=)]\s*(?:[-–]\s+)?(?P<name>.*[^,;])[,;]*'
)
_REMARK = re.compile(r"# |sep=.$")  # Excel may name its separator on the first line.
_NUMBERS_LAST = re.compile(r"(?P<name>.*?\S)(?P<numbers>(?:\s+\d+(?:\.\d+)?)+)")
# These are the usual titles of the column of names. An earlier one wins over a later one.
_NAME_TITLES = (
    "(class|display|category)?names?",
    "(?!file|super|parent).+name|title|description|text|words?",
    "(class|category|label)(e?s)?|categories",
)
_LABEL_TITLES = re.compile(
    "(?!.*(super|parent))(.*(id|idx|index|label|code|key|synset|folder|dir|directory|value)"
    "|(class|label|category)?(no|nr|num|number|name)?)"
)


def readings(lines: list[str], file: object) -> list[Names]:
    """Return each way to read these lines, the likeliest first. The data's labels choose one.

    A number after a name, for example, may be a label, a count or the end of the name.
    """
    # A spreadsheet saves an empty row as its separators.
    filled = [line for line in lines if line.strip(",; \t") and not _REMARK.match(line)]
    for separator in "\t;|,":
        if table := _of_table(_rows(filled, separator), separator, file):
            return table
    return _label_first(filled, file) or _of_table(_rows(filled, ":"), ":", file) or _plain(lines)


def of_columns(titles: Sequence[str], rows: list[list[str]], file: object) -> list[Names]:
    """Read a table's column of names, by each column that may hold the labels.

    `titles` is empty if the table has no header.
    """
    width = max(len(titles), *map(len, rows))
    columns = [[row[at] if at < len(row) else "" for row in rows] for at in range(width)]
    titles = [simplified(title) for title in titles[:width]] + ["?"] * (width - len(titles))
    named = _name_column(titles, columns, file)
    names = columns[named]
    others = [at for at in range(width) if at != named and any(columns[at])]
    numbered = [at for at in others if _mostly(_LABEL.fullmatch, columns[at])]
    titled = [at for at in others if titles[at] and _LABEL_TITLES.fullmatch(titles[at])]
    # pandas writes its own row numbers first, so a column that is titled as labels goes before.
    keys = sorted(titled, key=lambda at: at not in numbered) or [
        at for at in numbered if at < named or not columns[at][0].isdecimal()
    ]
    if not keys and named:
        keys = [0] if columns[0] != names and not _mostly(_FIGURES.fullmatch, columns[0]) else []
    if distinct := [at for at in keys if _gives_one_name(columns[at], names)]:
        return [_by_label(columns[at], names, rows, file) for at in distinct]
    if keys and keys[0] in numbered:
        label = Counter(columns[keys[0]]).most_common(1)[0][0]
        raise InputError(f"{file} gives the label '{label[:40]}' several names. Keep one.")
    last = [columns[at] for at in numbered if len(set(columns[at])) == len(names)]
    if runs := [column for column in last if is_run(column)]:
        return [_by_label(runs[0], names, rows, file)]
    if len(last) == len(numbered) == 1:
        return [_by_label(last[0], names, rows, file), names]
    return [names]


def unquoted(text: str) -> str:
    """Remove the quotes that a spreadsheet or a program puts around a text."""
    is_quoted = len(text) > 1 and text[0] == text[-1] and text[0] in "\"'"
    return text[1:-1].replace(2 * text[0], text[0]) if is_quoted else text


def is_run(numbers: Sequence[str]) -> bool:
    """Return whether these are the whole numbers from 0 or from 1, in any order."""
    values = sorted(int(number) for number in numbers if number.isdecimal())
    return any(values == [*range(first, first + len(numbers))] for first in (0, 1))


@lru_cache(4096)
def simplified(name: str) -> str:
    """Return a column's name in lower case, without spaces and punctuation."""
    return re.sub(r"[\W_]", "", name.casefold())


def _mostly(test: Callable[[str], object], cells: Sequence[str]) -> bool:
    return 2 * sum(bool(test(cell)) for cell in cells) > len(cells)


def _differ(names: Sequence[str]) -> bool:
    """Return whether names can do without their numbers, as "stage 1" and "stage 2" cannot."""
    return 2 * len(set(names)) > len(names)


def _rows(lines: list[str], separator: str) -> list[list[str]]:
    """Split lines into cells, which keep any space at their start."""
    try:
        rows = list(csv.reader(map("{}\n".format, lines), delimiter=separator, strict=True))
    except csv.Error:
        rows = [line.split(separator) for line in lines]
    return [row for row in rows if any(cell.strip() for cell in row)]


def _cell(text: str) -> str:
    # A spreadsheet may save the label 3 as 3.0.
    return re.sub(r"^(\d+)\.0?$", r"\1", unquoted(text.strip()).replace("\n", " "))


def _cells(row: list[str], separator: str) -> list[str]:
    """Clean a row's cells. A comma and a space between two texts lie inside a name."""
    cells: list[str] = []
    for cell in row:
        goes_on = separator == "," and cell.startswith(" ") and cells
        if goes_on and not (_is_number(_cell(cells[-1])) or _is_number(_cell(cell))):
            cells[-1] += f",{cell}"
        else:
            cells.append(cell)
    return [_cell(cell) for cell in cells]


def _is_number(cell: str) -> bool:
    return bool(_LABEL.fullmatch(cell) or _FIGURES.fullmatch(cell))


def _titled(titles: Sequence[str]) -> list[int]:
    """Return the columns whose titles may stand for names, the likeliest first."""
    numbered = [*enumerate(map(simplified, titles))]
    return [at for form in _NAME_TITLES for at, title in numbered if re.fullmatch(form, title)]


def _is_header(cells: list[str]) -> bool:
    return len(cells) > 1 and bool(_titled(cells)) and not any(map(_is_number, cells))


def _of_table(rows: list[list[str]], separator: str, file: object) -> list[Names]:
    """Read rows as a table, if they have a header or a column of numbers. Titles may precede it."""
    start = next((at for at, row in enumerate(rows) if sum(map(bool, row)) > 1), len(rows))
    header = [_cell(cell) for cell in rows[start]] if start < len(rows) else []
    below = [row for row in rows[start + 1 :] if row != rows[start]]
    if _is_header(header) and 2 * sum(len(row) > 1 for row in below) > len(below):
        return of_columns(header, [_fitted(row, header, separator) for row in below], file)
    cleaned = [_cells(row, separator) for row in rows]
    body = list(dropwhile(lambda row: not _has_number(row), cleaned))
    if 2 * sum(map(_has_number, body)) > len(rows):
        if not _is_number(body[0][0]) and not _differ([row[0] for row in body]):
            return []
        above = cleaned[: -len(body)]
        return of_columns(above[-1] if above and len(above[-1]) > 1 else [], body, file)
    if separator == "\t" and 2 * sum(len(row) > 1 and all(row[:2]) for row in cleaned) > len(rows):
        body = cleaned[start:]
        is_keyed = _differ([row[1] for row in body if row[1:]])
        return of_columns(["label", "name"] if is_keyed else ["name"], body, file)
    return []


def _fitted(row: list[str], header: list[str], separator: str) -> list[str]:
    """Clean a row's cells. Those that the header lacks come from separators inside the name."""
    spare = max(at for at, cell in enumerate(row, 1) if cell.strip()) - len(header)
    if spare > 0:
        at = _titled(header)[0]
        row = [*row[:at], separator.join(row[at : at + spare + 1]), *row[at + spare + 1 :]]
    return [_cell(cell) for cell in row]


def _has_number(row: list[str]) -> bool:
    return len(row) > 1 and any(map(_is_number, row))


def _name_column(titles: list[str], columns: list[list[str]], file: object) -> int:
    filled = [at for at, column in enumerate(columns) if any(column)]
    texts = [at for at in filled if not _mostly(_is_number, columns[at])]
    words = [at for at in texts if not _mostly(_CODE.fullmatch, columns[at])] or texts
    is_word = [at in words or (titles[at] == "name" and not words) for at in range(len(titles))]
    if titled := [at for at in _titled(titles) if at in filled and is_word[at]]:
        return titled[0]
    if not words and titles == ["?", "?"] and len(filled) == 2:  # Angles or digits are names too.
        return 1
    if not words:
        raise InputError(f"{file} has no column of names. Add one, with the title `name`.")
    # A column of groups repeats itself, and a column of names does not.
    best = max(words, key=lambda at: len(set(columns[at]) - {""}))
    if len(words) > 1:
        console.warn(
            f"{file} has several columns of text, and the names are taken from column {best + 1}. "
            "To choose another, add a header that calls it `name`."
        )
    return best


def _gives_one_name(labels: list[str], names: list[str]) -> bool:
    return len(set(labels)) == len(set(zip(labels, names, strict=True)))


def _by_label(
    labels: list[str], names: list[str], rows: list[list[str]], file: object
) -> dict[str, str]:
    are_numbers = _mostly(_LABEL.fullmatch, labels)
    for label, row in zip(labels, rows, strict=True):
        if len(row) < 2 or not (_LABEL.fullmatch(label) if are_numbers else label):
            raise _odd_line(",".join(row), file)
    return dict(zip(labels, names, strict=True))


def _odd_line(line: str, file: object) -> InputError:
    return InputError(
        f"Most lines of {file} are a label and a name, but not {line[:80]!r}. Mend that line, "
        "or give the names as a JSON list."
    )


def _label_first(lines: list[str], file: object) -> list[Names]:
    """Read lines such as `7 cat`, if most have that form. Earlier lines are a heading."""
    if sum(map(str.isdecimal, lines)) == 1:  # One class may have an empty name.
        lines = [f'{line} ""' if line.isdecimal() else line for line in lines]
    body = list(dropwhile(lambda line: not _LABEL_FIRST.fullmatch(line), lines))
    matches = [match for line in body if (match := _LABEL_FIRST.fullmatch(line))]
    labels = [match["label"] for match in matches]
    names = [unquoted(match["name"]) for match in matches]
    # Labels repeat where names only begin with a number, as "2 dogs" and "2 cats" do.
    are_keyed = len(set(labels)) == len(labels) and _differ(names)
    if 2 * len(labels) <= len(lines) or not any(names) or not are_keyed:
        return []
    for line in body:
        if not _LABEL_FIRST.fullmatch(line):
            raise _odd_line(line, file)
    keys = [labels]
    # ImageNet's lists have a WordNet id beside the number.
    second = [match for name in names if (match := _LABEL_FIRST.fullmatch(name))]
    if len(second) == len(names) and "n" in labels[0] + second[0]["label"]:
        keys.append([match["label"] for match in second])
        names = [match["name"] for match in second]
    bare, numbers = _numbers_last(names)
    names = bare if _are_columns(bare, numbers) else names
    return [dict(zip(column, names, strict=True)) for column in keys]


def _numbers_last(names: list[str]) -> tuple[list[str], list[list[str]]]:
    """Split off the numbers that end every name. Both lists are empty unless that can be done."""
    matches = [match for name in names if (match := _NUMBERS_LAST.fullmatch(name))]
    if len(matches) < max(2, len(names)):
        return [], []
    numbers = [match["numbers"].split() for match in matches]
    count = min(map(len, numbers))
    bare = [unquoted(name.rsplit(None, count)[0]) for name in names]
    return (bare, [each[-count:] for each in numbers]) if _differ(bare) else ([], [])


def _are_columns(bare: list[str], numbers: list[list[str]]) -> bool:
    """Return whether last numbers are columns, and not the ends of names such as "Boeing 747"."""
    if not bare:
        return False
    avoid_spaces = not any(" " in name for name in bare) and re.search("[_/]", "".join(bare))
    return len(numbers[0]) > 1 or bool(avoid_spaces)


def _plain(lines: list[str]) -> list[Names]:
    """Read a name on each line. An empty line is nothing, or else a class that has no name."""
    kept = [line.strip(",; \t") for line in lines if not _REMARK.match(line)]
    names = [unquoted(line) for line in kept if line]
    bare, numbers = _numbers_last([f'"" {name}' if name.isdecimal() else name for name in names])
    labels = [each[-1] for each in numbers]
    if bare and is_run(labels):
        return [dict(zip(labels, bare, strict=True))]
    lists = [bare if _are_columns(bare, numbers) else names]
    if len(names) > 2 and re.fullmatch(
        "(class|label|category)?names?|classes", simplified(names[0])
    ):
        lists.insert(0, names[1:])
    elif len(names) > 2 and simplified(names[0]) in ("class", "label", "labels", "category"):
        lists.append(names[1:])
    if len(kept) - len(names) == 1:
        lists.append([unquoted(line) for line in kept])
    is_keyed = bare and len(set(labels)) == len(labels) and len(numbers[0]) == 1
    return [*lists, *([dict(zip(labels, bare, strict=True))] if is_keyed else [])]
