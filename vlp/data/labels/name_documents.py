"""Class names or templates in JSON, in YAML or in a Python literal."""

import ast
import json
import re
from collections import Counter
from typing import Any

import yaml

from vlp.data.labels.name_lines import Names, of_columns
from vlp.errors import InputError, abbreviated, did_you_mean, first_line

_ASSIGNMENT = re.compile(r"\w+\s*=\s*(?=[\[{(])")
# A template may begin with a brace, but not with a quote or a colon too.
_START = re.compile(r"""[\[(]\s*["']|\[\s*[\[{]|\{\s*(["']|\d+\s*:)""")


def parse(text: str, file: str) -> list[Any] | dict[Any, Any] | None:
    """Return the list or the mapping that a file holds, or None if it is lines of text."""
    text = text.strip()
    if assignment := _ASSIGNMENT.match(text):
        text = text[assignment.end() :]
    is_yaml = file.lower().endswith((".yaml", ".yml"))
    if not (is_yaml or file.lower().endswith(".json") or _START.match(text)):
        return None
    try:
        # This loader keeps every value as text, so that a class may be called "no".
        document = yaml.load(text, yaml.BaseLoader) if is_yaml else _literal(text)
    except (ValueError, RecursionError, yaml.YAMLError) as error:
        kind = "YAML" if is_yaml else "JSON"
        raise InputError(f"{file} is not valid {kind}: {first_line(error)}. Mend it.") from error
    if isinstance(document, list | dict | tuple):
        return list(document) if isinstance(document, tuple) else document
    if is_yaml:
        return None
    raise _no_texts(file)


def chosen(document: Any, file: str, key: str | None, usual: tuple[str, ...]) -> Any:
    """Return the part of a document that holds the texts.

    That is the one at `key`, whose dots reach into nested objects, or else the one that has a
    `usual` key, or else the only one.
    """
    is_one_key = isinstance(document, dict) and key in document
    for step in [] if key is None else [key] if is_one_key else key.split("."):
        known = [str(each) for each in document] if isinstance(document, dict) else []
        if step not in known:
            hint = did_you_mean(step, known) if known else f"Leave out '#{key}'."
            raise InputError(f"{file} has no key '{step}'. {hint}")
        document = [*document.values()][known.index(step)]
    while isinstance(document, dict) and not _is_by_label(document):
        inner = [name for name, value in document.items() if isinstance(value, list | dict)]
        if not inner:
            break
        inner = [name for name in usual if name in inner][:1] or inner
        if len(inner) > 1:
            example = f"{key}.{inner[0]}" if key else inner[0]
            raise InputError(
                f"{file} holds several lists: {abbreviated(inner, 8)[:200]}. Choose one, as in "
                f"'{file}#{example}'."
            )
        key = f"{key}.{inner[0]}" if key else str(inner[0])
        document = document[inner[0]]
    return document


def readings(document: Any, file: str) -> list[Names]:
    """Return the names of a list or a mapping, once for each kind of label that it has."""
    is_mapping = isinstance(document, dict)
    labels = [str(label) for label in document] if is_mapping else []
    values = list(document.values()) if is_mapping else document
    if not (isinstance(values, list) and any(value != "" for value in values)):
        raise _no_texts(file)
    if is_mapping and all(type(value) is int for value in values):  # It maps names to labels.
        return of_columns(["name", "id"], [[str(n), str(v)] for n, v in document.items()], file)
    if all(isinstance(value, str) for value in values):
        names = [value.strip() for value in values]
        return [dict(zip(labels, names, strict=True)) if is_mapping else names]
    if all(isinstance(value, dict) and value for value in values):
        titles = list(dict.fromkeys(title for value in values for title in value))
        rows = [[_text(value.get(title)) for title in titles] for value in values]
        titles = [str(title) for title in titles]
    elif all(isinstance(value, list | tuple) and value for value in values):
        # Keras's index of ImageNet is {"0": ["n01440764", "tench"], ...}.
        titles = []
        rows = [[_text(cell) for cell in value] for value in values]
    else:
        raise _no_texts(file)
    if is_mapping:
        titles = titles and ["key", *titles]
        rows = [[label, *row] for label, row in zip(labels, rows, strict=True)]
    return of_columns(titles, rows, file)


def _literal(text: str) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        try:
            return ast.literal_eval(text)
        except (ValueError, SyntaxError, TypeError, MemoryError):
            raise error from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping = dict(pairs)
    if any(mapping[key] != value for key, value in pairs):
        repeated = Counter(key for key, _ in pairs).most_common(1)[0][0]
        raise ValueError(f"the key '{repeated[:40]}' has several values")
    return mapping


def _is_by_label(document: dict[Any, Any]) -> bool:
    return all(re.fullmatch(r"n\d{8}|-?\d+", str(key)) for key in document)


def _text(value: object) -> str:
    return str(value).strip() if isinstance(value, str | int | float) else ""


def _no_texts(file: str) -> InputError:
    return InputError(f"{file} holds no texts. Give a list of them, or a name for each label.")
