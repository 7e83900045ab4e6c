"""From a data set's labels, which may be numbers or WordNet ids, to the names that prompts use."""

import json
import re
import unicodedata
from functools import cache
from itertools import dropwhile
from pathlib import Path

from vlp import console
from vlp.data.examples import Examples
from vlp.data.sources.records import plain_class_name
from vlp.data.sources.text_files import detect_encoding, read_lines
from vlp.errors import InputError, first_line, some

IMAGENET = "imagenet"
_WORDNET_ID = re.compile(r"n\d{8}")
_KEYED_LINES = (
    re.compile(r'"?(?P<label>n\d{8}|\d+)(?:\.0?)?"?\s*[\s,;:]\s*(?P<name>.*[^,;])[,;]*'),
    re.compile(r'(?P<name>.+?)[\t,;:]\s*"?(?P<label>n\d{8}|\d+)"?'),
    re.compile(r'"?(?P<label>[^\t]+?)"?\t\s*(?P<name>.+)'),
)


def _lines(file: str | Path, flag: str) -> list[str]:
    if not (path := Path(file).expanduser()).is_file():
        raise InputError(f"{flag} {file} is not a file. Check the path.")
    encoding, is_certain = detect_encoding(path)
    if not is_certain:
        console.warn(f"{file} is read as {encoding}. If that is wrong, save it as UTF-8.")
    text = "".join(read_lines(path, encoding))
    if re.search("[\0\udc80-\udcff]", text):
        raise InputError(f"{flag} {file} is not whole text. Save it as UTF-8.")
    lines = unicodedata.normalize("NFC", text).replace("\xa0", " ").rstrip("\x1a").splitlines()
    # A spreadsheet saves an empty row as its separators.
    if not (lines := [line.strip() for line in lines if line.strip(",; \t")]):
        raise InputError(f"{flag} {file} is empty. Give one on each line.")
    return lines


def _is_json(file: str | Path, lines: list[str]) -> bool:
    """A template may begin with a brace, but not with a brace and a quote."""
    start = "".join(lines[:2]).replace(" ", "")
    return str(file).lower().endswith(".json") or start.startswith(('["', '{"', "['", "{0:"))


def read_text_list(file: str | Path, flag: str) -> list[str]:
    """The lines that are not blank, or a JSON list."""
    if not _is_json(file, lines := _lines(file, flag)):
        return [_unquoted(line) for line in lines]
    if not isinstance(texts := _from_json("\n".join(lines), file), list):
        raise InputError(f"{flag} {file} is no list. Give one, or a text on each line.")
    return texts


def read_names(file: str | Path) -> list[str] | dict[str, str]:
    """Names in order, or by label. The file has one on each line, or is JSON."""
    if str(file) == IMAGENET and not Path(file).is_file():
        return list(_imagenet().values())
    if _is_json(file, lines := _lines(file, "--classnames")):
        return _from_json("\n".join(lines), file)
    keyed = (_by_label(lines, form, file) for form in _KEYED_LINES)
    return next(filter(None, keyed), None) or [_unquoted(line) for line in lines]


def _by_label(lines: list[str], form: re.Pattern[str], file: object) -> dict[str, str] | None:
    """Where most lines have this form. Those above the first of them are a heading."""
    rows = list(dropwhile(lambda line: not form.fullmatch(line), lines))
    matches = [match for line in rows if (match := form.fullmatch(line))]
    names = {match["label"]: _unquoted(match["name"]) for match in matches}
    if len(names) < len(matches) or 2 * len(names) <= len(lines):  # as in "2 dogs", "2 cats"
        return None
    for line in rows:
        if not (match := form.fullmatch(line)) or "\t" in match["name"]:
            raise InputError(
                f"Most lines of {file} are a label and a name, but not {line!r}. Mend that line, "
                "or give the names as a JSON list."
            )
    return names


def _unquoted(text: str) -> str:
    """As a spreadsheet saves a text that holds a comma."""
    is_quoted = len(text) > 2 and text[0] == text[-1] == '"'
    return text[1:-1].replace('""', '"') if is_quoted else text


def _from_json(text: str, file: object) -> list[str] | dict[str, str]:
    try:
        found = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{file} is not valid JSON: {first_line(error)}. Mend it.") from None
    values = list(found.values()) if isinstance(found, dict) else found
    if values and isinstance(values, list) and all(map(_is_text, values)):
        return found
    # {"0": ["n01440764", "tench"], ...}
    if values and isinstance(found, dict) and all(map(_is_two_texts, values)):
        return {key: name for number, (wnid, name) in found.items() for key in (number, wnid)}
    raise InputError(f"{file} holds no texts. Give a list of them, or a name for each label.")


def _is_text(value: object) -> bool:
    return isinstance(value, str) and bool(value.strip())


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


def _key(label: str) -> int | str:
    return int(label) if label.isdecimal() else unicodedata.normalize("NFC", label)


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
        by_key = {_key(label): name for label, name in names.items()}
        if unnamed := [label for label in used if _key(label) not in by_key]:
            raise InputError(f"{file} has no name for the classes {some(unnamed)}. Add them.")
        return {label: _spoken(by_key[_key(label)]) for label in used}
    if found_names := _in_order(labels, used, [_spoken(name) for name in names], file == IMAGENET):
        _check_order(found_names, file)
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
            if int(used[-1]) <= len(used) < len(names):
                console.warn(
                    f"The {len(used)} classes are taken to be ImageNet's first. A subset that is "
                    "numbered anew, as ImageNet-A may be, needs its own --classnames FILE."
                )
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


def _check_order(names: dict[str, str], file: str) -> None:
    """A list says nothing of its labels, so show how it was read, and refuse what cannot be."""
    spoken = {label: _spoken(label).casefold() for label in names}
    words = {word for word in spoken.values() if not word.isdecimal()}
    for label, name in names.items():
        said = {part.strip() for part in re.split("[,;:]", name.casefold())}
        if said & words and spoken[label] not in said:
            raise InputError(
                f"By its order, {file} names the class {label} '{name}', which is another class. "
                "Sort it as the labels are, or begin each line with its label and a tab."
            )
    if pairs := [f"{k} is '{name}'" for k, name in names.items() if name.casefold() != spoken[k]]:
        console.note(f"By the order of {file}, {some(pairs)}.")


def _of_wordnet_ids(labels: list[str], source: str) -> dict[str, str]:
    from timm.data import ImageNetInfo

    names, others = {}, ImageNetInfo("imagenet-21k").label_descriptions(as_dict=True)
    for label in labels:
        if label not in _imagenet() and label not in others:
            raise InputError(f"{source} has the unknown WordNet id {label}. Give --classnames.")
        names[label] = _imagenet().get(label) or others[label].partition(",")[0]
    return names
