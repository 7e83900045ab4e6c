"""JSON and JSON Lines, in whichever shape they hold their rows."""

import json
import re
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from vlp.data.limits import MAX_JSON_DEPTH, BadSample, check_depth
from vlp.data.sources.cells import IMAGE_ENDING, Repeated, Row, holds_image, is_caption_column
from vlp.data.sources.columns import SPLIT_NAMES, is_image_column
from vlp.data.sources.formats.grids import is_usual_name
from vlp.errors import InputError, first_line

_TRAILING_COMMA = re.compile(r",\s*+\}\s*+,?\s*+$|\}\s*+,\s*+$")
_SAMPLED_ITEMS = 200
_MOST_OTHER_KEYS = 2
_MOST_FIELDS = 30  # An object with more keys is a mapping, even if one of them is `image`.


def _keeping_repeats(pairs: list[tuple[str, Any]]) -> Row:
    """Make an object that keeps each value of a repeated key, where `json` keeps the last."""
    if len(result := dict(pairs)) < len(pairs):
        by_key: dict[str, list[Any]] = {}
        for key, value in pairs:
            by_key.setdefault(key, []).append(value)
        for key, values in by_key.items():
            if values.count(values[0]) < len(values):
                are_lists = all(isinstance(value, list) for value in values)
                result[key] = Repeated(
                    [v for each in values for v in each] if are_lists else values
                )
    return result


_DECODER = json.JSONDecoder(strict=False, object_pairs_hook=_keeping_repeats)


def json_lines(lines: Iterable[str]) -> Iterator[tuple[int, Any]]:
    """Yield each line's number and value, or a `BadSample` where it does not parse."""
    for number, line in enumerate(lines, 1):
        if line.strip():
            yield number, _line_value(line)


def _line_value(line: str) -> Any:
    try:
        try:
            return _DECODER.decode(line)
        except ValueError:
            return _DECODER.decode(_TRAILING_COMMA.sub("}", line))
    except ValueError as error:
        return BadSample("bad JSON", getattr(error, "msg", ""))
    except RecursionError:
        return BadSample("JSON too deep", f"the limit is {MAX_JSON_DEPTH} levels")


def json_document(path: object, lines: Iterable[str], head: list[str]) -> Any:
    """Parse a file as JSON, or return None if it is JSON Lines. `head` is its first full lines.

    Several values in a row, as `jq` prints them, make a list.
    """
    whole = [
        not isinstance(_line_value(line), BadSample) and line.startswith(("{", "["))
        for line in (head if len(head) > 1 else [])
    ]
    may_be_lines = bool(whole) and 2 * sum(whole) >= len(whole)
    if may_be_lines and (whole[0] or not head[0].startswith(("{", "["))):
        return None
    text = "".join(lines)
    documents = []
    at = 0
    try:
        while at < len(text):
            if text[at].isspace():
                at += 1
            else:
                document, at = _DECODER.raw_decode(text, at)
                documents.append(document)
    except ValueError as error:
        if may_be_lines and not head[0].startswith("["):
            return None
        raise InputError(
            f"{path} is not valid JSON: {first_line(error)}. Mend it there."
        ) from error
    except RecursionError as error:
        raise InputError(f"{path} is nested deeper than the limit of {MAX_JSON_DEPTH}.") from error
    return documents[0] if len(documents) == 1 and documents[0] is not None else documents


def json_rows(items: Iterable[tuple[int, Any]]) -> Iterator[tuple[int, Row | BadSample]]:
    """Yield numbered JSON items as rows, with a `BadSample` for each that cannot be one."""
    rows: list[Any]
    for line, item in items:
        try:
            check_depth(item)
        except BadSample as problem:
            item = problem
        if isinstance(item, dict) and holds_image(next(iter(item), None)):
            rows = _keyed(item)
        elif isinstance(item, list) and item and all(isinstance(each, dict) for each in item):
            rows = item
        elif isinstance(item, list) and item:
            rows = [{f"column {number}": cell for number, cell in enumerate(item, 1)}]
        elif isinstance(item, str) and holds_image(item):
            rows = [{"image": item}]
        else:
            rows = [item if isinstance(item, dict | BadSample) else BadSample("not a JSON object")]
        for row in rows:
            yield line, row


def items_of(document: Any, room: int = 3) -> list[Any]:
    """Return the rows of a parsed file, looking up to `room` levels down for them."""
    if isinstance(document, list):
        return document
    if not (isinstance(document, dict) and document and room):
        return [document]
    inner: Row = {key: value for key, value in document.items() if isinstance(value, list | dict)}
    if 2 * sum(map(holds_image, document)) > len(document):
        return _keyed(document)
    if _is_one_row(document, inner):
        return [document]
    if isinstance(names := document.get("columns"), list) and isinstance(inner.get("data"), list):
        rows = inner["data"]  # pandas calls this layout "split".
        if all(isinstance(row, list) for row in rows):
            return [dict(zip(map(str, names), row, strict=False)) for row in rows]
    lists = _lists_of_rows(inner)
    splits = [key for key in inner if key.casefold() in SPLIT_NAMES]
    # Beside the usual splits there may be others, and a few objects that describe the file.
    if splits and 2 * len(splits) >= len(inner) - _MOST_OTHER_KEYS:
        return [
            _in_split(key, item)
            for key in inner
            if key in splits or (key in lists and _names_images(inner[key][0]))
            for item in items_of(inner[key], room - 1)
        ]
    if len(inner) == len(document) and (by_column := _transposed(document)):
        return by_column
    naming = [key for key in lists if _names_images(inner[key][0])]
    if len(naming) > 1:  # These are splits with unusual names.
        return [_in_split(key, row) for key in naming for row in inner[key]]
    if len(naming or lists) == 1:
        return inner[(naming or lists)[0]]
    wrapped = [value for value in inner.values() if isinstance(value, dict) and _is_keyed(value)]
    if len(wrapped) == 1 and len(inner) <= 1 + _MOST_OTHER_KEYS:
        return items_of(wrapped[0], room - 1)
    return _keyed(document)


def _in_split(name: str, item: Any) -> Any:
    item = {"image": item} if isinstance(item, str) else item
    return {"split": name, **item} if isinstance(item, dict) else item


def _is_one_row(document: Row, inner: Row) -> bool:
    plain = {key: value for key, value in document.items() if key not in inner}
    if any(map(holds_image, plain.values())):
        return len(document) <= 1 + _MOST_OTHER_KEYS or any(map(is_usual_name, document))
    if _lists_of_rows(inner) or len(document) > _MOST_FIELDS:
        return False
    has_photos = any(map(is_caption_column, plain)) and any(map(holds_image, inner.values()))
    return has_photos or any(map(is_image_column, plain))


def _lists_of_rows(inner: Row) -> list[str]:
    return [k for k, v in inner.items() if isinstance(v, list) and v and isinstance(v[0], dict)]


def _names_images(row: Row) -> bool:
    return any(is_image_column(key) or holds_image(value) for key, value in row.items())


def _is_keyed(value: Row) -> bool:
    """Return whether an object's keys are those of rows, and not those of one row's fields."""
    keys = list(islice(value, _SAMPLED_ITEMS))
    are_rows = all(isinstance(value[key], dict) for key in keys)
    are_images = all(map(IMAGE_ENDING.search, keys))
    return bool(keys) and (are_rows or are_images) and not any(map(is_usual_name, keys))


def _keyed(document: Row) -> list[Row]:
    """Make rows of an object whose keys are images' names, their stems, or other ids."""
    rows = []
    for key, values in document.items():
        for value in values if isinstance(values, Repeated) else [values]:
            parts = value if isinstance(value, list) and value else [value]
            if all(isinstance(part, dict) for part in parts):
                rows += [{_key_column(key, part): key, **part} for part in parts]
            else:
                rows.append({"image": key, "label" if type(value) is int else "caption": value})
    return rows


def _key_column(key: str, row: Row) -> str:
    if holds_image(key) or not any(
        is_image_column(name) or (holds_image(value) and not is_caption_column(name))
        for name, value in row.items()
    ):
        return "image"
    return "key"


def _transposed(document: Row) -> list[Row]:
    """Turn a column for each key, as pandas writes by default, into rows. Others give none."""
    columns = {k: dict(enumerate(v)) if isinstance(v, list) else v for k, v in document.items()}
    first = next(iter(columns.values()))
    if any(is_usual_name(str(key)) for key in first) or any(
        isinstance(cell, dict) and _names_images(cell) for cell in first.values()
    ):
        return []
    has_images = any(
        is_image_column(name) or (len(cells) > 1 and all(map(holds_image, cells.values())))
        for name, cells in columns.items()
    )
    is_by_image = any(map(is_caption_column, columns)) and not has_images
    if not (has_images or is_by_image):
        return []
    keys = dict.fromkeys(key for cells in columns.values() for key in cells)
    return [
        ({"image": key} if is_by_image and isinstance(key, str) else {})
        | {name: cells.get(key) for name, cells in columns.items()}
        for key in keys
    ]
