"""From a data set's labels, which may be numbers or WordNet ids, to the names that prompts use."""

import json
import re
from functools import cache
from pathlib import Path

from vlp import console
from vlp.data.examples import Examples
from vlp.data.sources.records import plain_class_name
from vlp.data.sources.text_files import read_lines
from vlp.errors import InputError, first_line, some

IMAGENET = "imagenet"
_WORDNET_ID = re.compile(r"n\d{8}")
_KEYED_LINE = re.compile(r"([^\t]+)\t\s*(.+)|(n\d{8}|\d+)\s*[\s,;:]\s*(.+)")


def read_text_list(file: str | Path, flag: str) -> list[str]:
    """The lines that are not blank."""
    if not Path(file).expanduser().is_file():
        raise InputError(f"{flag} {file} does not exist. Check the path.")
    lines = [line.strip(" \t\r\n\xa0\x1a") for line in read_lines(Path(file).expanduser())]
    if not any(lines):
        raise InputError(f"{flag} {file} is empty. Give one on each line.")
    return [line for line in lines if line]


def read_names(file: str | Path) -> list[str] | dict[str, str]:
    """Names in order, or by label. The file has one on each line, or is JSON."""
    if str(file) == IMAGENET and not Path(file).exists():
        return list(_imagenet().values())
    lines = read_text_list(file, "--classnames")
    if lines[0].startswith(("[", "{")):
        return _from_json("\n".join(lines), file)
    pairs = [[g for g in m.groups() if g] for line in lines if (m := _KEYED_LINE.fullmatch(line))]
    if len(pairs) < len(lines) or len(dict(pairs)) < len(lines):  # as in "2 dogs", "2 cats"
        return [_unquoted(line) for line in lines]
    return {label: _unquoted(name) for label, name in pairs}


def _unquoted(text: str) -> str:
    """As a spreadsheet saves a name that holds a comma."""
    is_quoted = len(text) > 2 and text[0] == text[-1] == '"'
    return text[1:-1].replace('""', '"') if is_quoted else text


def _from_json(text: str, file: object) -> list[str] | dict[str, str]:
    try:
        found = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{file} is not valid JSON: {first_line(error)}. Mend it.") from None
    values = list(found.values()) if isinstance(found, dict) else found
    if values and all(isinstance(value, str) and value.strip() for value in values):
        return found
    # {"0": ["n01440764", "tench"], ...}
    if isinstance(found, dict) and all(_is_two_texts(value) for value in values):
        return {key: name for number, (wnid, name) in found.items() for key in (number, wnid)}
    raise InputError(f"{file} holds no class names. Give a list of them, or a name for each label.")


def _is_two_texts(value: object) -> bool:
    return isinstance(value, list) and [*map(type, value)] == [str, str]


@cache
def _imagenet() -> dict[str, str]:
    """open_clip's name for each WordNet id, in the order of ImageNet's class numbers."""
    from open_clip import IMAGENET_CLASSNAMES
    from timm.data import ImageNetInfo

    return dict(zip(ImageNetInfo().label_names(), IMAGENET_CLASSNAMES, strict=True))


def _spoken(label: str) -> str:
    return plain_class_name(label).replace("_", " ")


def class_names(examples: Examples, file: str | None) -> dict[str, str] | None:
    """Each class's label and name, in order; None for numbers that nothing names."""
    return names_of(examples.classes, examples.used_classes, examples, file)


def names_of(
    labels: list[str], present: set[str], examples: Examples, file: str | None
) -> dict[str, str] | None:
    """`present` are the labels that some image has."""
    numbered = all(label.isdecimal() for label in labels)
    if numbered:
        labels = sorted(labels, key=int)
    if file is None and numbered and (found := examples.beside("classnames.txt")):
        console.note(f"The class names come from {found}.")
        file = str(found)
    if file is None and numbered and [*map(int, labels)] == [*range(1000)] and labels[0] in present:
        console.warn("Classes 0 to 999 are taken to be ImageNet's. --classnames gives other names.")
        file = IMAGENET
    if all(map(_WORDNET_ID.fullmatch, labels)) and file in (None, IMAGENET):
        return _of_wordnet_ids(labels, examples.source)
    if file is None:
        return None if numbered else {label: _spoken(label) for label in labels}

    names = read_names(file)
    used = [label for label in labels if label in present] if numbered else labels
    if isinstance(names, dict):
        keys = {
            label: label if label in names or not numbered else str(int(label)) for label in labels
        }
        if unnamed := [label for label in used if keys[label] not in names]:
            raise InputError(f"{file} has no name for the classes {some(unnamed)}. Add them.")
        return {label: _spoken(names[key]) for label, key in keys.items() if key in names}
    if found_names := _in_order(labels, used, [_spoken(name) for name in names], file == IMAGENET):
        return found_names
    raise InputError(
        f"{file} has {len(names):,} names, and {examples.source} has {len(used):,} classes. Give "
        f"one for each: {some(used)}."
    )


def _in_order(
    labels: list[str], used: list[str], names: list[str], may_be_subset: bool
) -> dict[str, str] | None:
    if all(label.isdecimal() for label in labels):
        if may_be_subset and int(used[-1]) < len(names):
            return {label: names[int(label)] for label in used}
        from_one = labels[1:] if int(labels[0]) == 0 and labels[0] not in used else labels
        fitting = [each for each in (labels, from_one, used) if len(each) == len(names)]
        return dict(zip(fitting[0], names, strict=True)) if fitting else None
    if len(labels) < len(names) == 1000 and set(labels) <= _imagenet().keys():
        by_id = dict(zip(_imagenet(), names, strict=True))
        return {label: by_id[label] for label in labels}
    if may_be_subset or len(labels) != len(names):
        return None
    by_spelling = {name.casefold(): name for name in names}
    if sorted(by_spelling) == sorted(_spoken(label).casefold() for label in labels):
        return {label: by_spelling[_spoken(label).casefold()] for label in labels}  # in any order
    return dict(zip(labels, names, strict=True))


def _of_wordnet_ids(labels: list[str], source: str) -> dict[str, str]:
    from timm.data import ImageNetInfo

    names, others = {}, ImageNetInfo("imagenet-21k").label_descriptions(as_dict=True)
    for label in labels:
        if label not in _imagenet() and label not in others:
            raise InputError(f"{source} has the unknown WordNet id {label}. Give --classnames.")
        names[label] = _imagenet().get(label) or others[label].partition(",")[0]
    return names
