"""What a cell of a table holds: captions, image names, labels, or JSON that a path leads into."""

import ast
import json
import math
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Any, Self

from vlp.data.images.picture import EXTENSIONS, UNSUPPORTED, is_image_name
from vlp.data.labels.name_lines import simplified
from vlp.data.limits import BadSample, check_depth

Row = dict[str, Any]

_CAPTION_NAMES = re.compile(
    "(image|img)?(caption|title|text|txt|description|alt|alttext|comment|sentence|prompt)s?"
    r"|(caption|sentence|text|description)\d+"
)
_SPREADSHEET_ERRORS = {"#N/A", "#REF!", "#VALUE!", "#NAME?", "#DIV/0!", "#NUM!", "#NULL!"}
_STRING = re.compile(r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\"""")
_ENDINGS = "|".join(sorted(EXTENSIONS | {ending[1:] for ending in UNSUPPORTED}))
IMAGE_ENDING = re.compile(rf"\.(?:{_ENDINGS})(?![^\W_])", re.IGNORECASE)
_AFTER_AN_IMAGE = re.compile(rf"(\.(?:{_ENDINGS}))[\s|;,]+", re.IGNORECASE)
_BASE64 = re.compile(r"data:image/|(b')?([/_]9j[/_]|iVBORw0KGgo|UklGR|R0lGOD)[\w+/-]{40}")
_ANSWERERS = ("gpt", "assistant", "model")
_ASKERS = ("human", "user", "system")


class SheetCell(str):
    """An xlsx cell as the sheet shows it, where that is not its `plain` value.

    A `problem` rejects the row if the cell is used.
    """

    plain: str
    problem: tuple[str, str] | None

    def __new__(cls, shown: str, plain: str, problem: tuple[str, str] | None = None) -> Self:
        cell = super().__new__(cls, shown.strip())
        cell.plain = plain
        cell.problem = problem
        return cell

    def strip(self, chars: str | None = None) -> str:
        """Return the cell itself, which is trimmed already."""
        return self if chars is None else super().strip(chars)


class Repeated(list[Any]):
    """The values of a key that a JSON object has more than once."""


def is_caption_column(name: str) -> bool:
    """Return whether this is a usual name for a column of captions."""
    return bool(_CAPTION_NAMES.fullmatch(simplified(name)))


def is_url(value: object) -> bool:
    """Return whether a cell is an HTTP or HTTPS URL."""
    return isinstance(value, str) and value.lstrip().lower().startswith(("http://", "https://"))


def is_base64_image(value: object) -> bool:
    """Return whether a cell is an image that is written out in base64."""
    return isinstance(value, str) and bool(_BASE64.match(value.lstrip()))


def is_embedded(value: object) -> bool:
    """Return whether a cell is a file's bytes, bare or in the dict that Hugging Face stores."""
    return isinstance(value.get("bytes") if isinstance(value, dict) else value, bytes)


def holds_image(value: object) -> bool:
    """Return whether a cell is an image's file name or its bytes, or several of those."""
    value = parsed(value)
    if isinstance(value, list):
        return any(map(holds_image, value))
    if isinstance(value, dict):
        return is_embedded(value) or holds_image(value.get("path"))
    if isinstance(value, str):
        name = value.strip().rstrip("|;,").lower()
        return (is_image_name(name) or name.endswith(UNSUPPORTED)) and not is_url(value)
    return isinstance(value, bytes)


def split_image_names(text: str) -> list[str]:
    """Split a cell such as `a.jpg|b.jpg` after each image's name."""
    return _AFTER_AN_IMAGE.sub("\\1\0", text).rstrip("\0").split("\0")


def parsed(value: Any) -> Any:
    """Return the list or object that a text spells in JSON or Python, or else the value itself."""
    if not (isinstance(value, str) and value[:1] + value[-1:] in ("[]", "{}")):
        return value
    for parse in (json.loads, _list_of_strings, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError, BadSample):
            if isinstance(container := parse(value), list | dict):
                check_depth(container)
                json.dumps(container)  # Python also parses texts such as [...].
                return container
    return value


def _list_of_strings(text: str) -> list[str]:
    """Parse each string by itself, since Python would join NumPy's ['a' 'b'] into one."""
    if not re.fullmatch(r"\[(?:[\s,]|None|nan)*+\]", _STRING.sub("", text)):
        raise ValueError(text)
    return [ast.literal_eval(string) for string in _STRING.findall(text)]


def speaker(value: object) -> str | None:
    """Return who speaks, if the value is a turn of a conversation."""
    name = value.get("from", value.get("role")) if isinstance(value, dict) else None
    return name if name in (*_ANSWERERS, *_ASKERS) else None


def at_path(row: Row, path: str) -> Any:
    """Return a row's cell, or what a path such as `notes.*.text` or `notes.0.text` leads to."""
    return row[path] if path in row else _follow(row, _steps(path))


@lru_cache(256)
def _steps(path: str) -> tuple[str, ...]:
    return tuple(re.sub(r"\[(\*|-?\d+)\]", r".\1", path.replace("[]", "[*]")).split("."))


def _follow(value: Any, steps: tuple[str, ...]) -> Any:
    if not steps:
        return value
    value = parsed(value)
    if isinstance(value, dict):
        if steps[0] == "*":
            return [_follow(item, steps[1:]) for item in value.values()]
        for taken in range(len(steps), 0, -1):  # A key may have dots of its own.
            if (key := ".".join(steps[:taken])) in value:
                return _follow(value[key], steps[taken:])
    elif isinstance(value, list):
        if re.fullmatch(r"-?\d+", steps[0]):
            index = int(steps[0])
            return _follow(value[index], steps[1:]) if -len(value) <= index < len(value) else None
        rest = steps[1:] if steps[0] == "*" else steps
        return [_follow(item, rest) for item in value if speaker(item) not in _ASKERS]
    return None


def leaves(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    """Yield each value inside a cell with its path. Conversations and images stay whole."""
    value = parsed(value)
    if isinstance(value, dict) and not is_embedded(value):
        for key, item in value.items():
            yield from leaves(item, f"{path}.{key}")
    elif isinstance(value, list) and not any(map(speaker, value)):
        for item in value:
            yield from leaves(item, f"{path}.*" if isinstance(item, dict) else path)
    elif is_filled(value):
        yield path, value


def is_filled(value: object) -> bool:
    """Return whether a cell holds anything. pandas writes NaN for a cell that does not."""
    return value not in (None, "", [], {}) and not (isinstance(value, float) and math.isnan(value))


def flattened(value: Any) -> list[Any]:
    """Return the filled values of a cell, which may be a list, even one written out as text."""
    if isinstance(items := parsed(value), list):
        return [each for item in items for each in flattened(item)]
    return [value] if is_filled(value) else []


def plain_text(value: object) -> str:
    """Return a cell as a name or an id: without a sheet's number format, and 7.0 as 7."""
    if isinstance(value, SheetCell):
        if value.problem:
            raise BadSample(*value.problem)
        return value.plain
    return _text(int(value) if isinstance(value, float) and value.is_integer() else value)


def _text(value: object) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    return json.dumps(json_safe(value)).strip('"') if is_filled(value) else ""


def cell_texts(value: object) -> list[str]:
    """Return a cell's captions: one, a list, an object's text, or a conversation's answers.

    A list or an object may be written out as text, as pandas and Label Studio do in CSV.
    """
    if isinstance(value, str):
        if isinstance(value, SheetCell) and value.problem:
            raise BadSample(*value.problem)
        if value in _SPREADSHEET_ERRORS:
            raise BadSample("spreadsheet error", value)
        inner = parsed(value)
        if inner is value or any(isinstance(item, int | float) for item in inner):
            return [value]
        return cell_texts(inner) or ([] if value == "[]" else [value])
    if isinstance(value, list):
        return [text for item in value for text in cell_texts(item)]
    if isinstance(value, dict):
        if role := speaker(value):
            said = value.get("value", value.get("content"))
            return cell_texts(said) if role in _ANSWERERS else []
        keys = [key for key in value if key == "raw" or is_caption_column(str(key))]
        return cell_texts(value[keys[0]]) if keys else []
    return [_text(value)]


def cell_labels(value: object) -> list[Any] | None:
    """Return the labels of a cell that is a list, or None for any other cell."""
    if isinstance(value, str) and re.fullmatch(r"\[[\d\s]+\]", value):
        value = [int(number) for number in value[1:-1].split()]  # NumPy writes no commas.
    if not isinstance(value := parsed(value), list):
        return None
    return flattened(value)


def json_safe(value: Any) -> Any:
    """Convert a value for standard JSON, which has no NaN, bytes or dates."""
    if isinstance(value, str):
        return value.plain if isinstance(value, SheetCell) else value
    if isinstance(value, dict):
        return {str(name): json_safe(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [json_safe(item) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, bytes):
        return value.hex()
    return value if value is None or isinstance(value, int) else str(value)
