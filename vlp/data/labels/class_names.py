"""Files of class names or templates, and the wording of a class name in a prompt."""

import io
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from vlp.data.labels import name_documents, name_lines
from vlp.data.labels.name_lines import Names
from vlp.errors import InputError, option
from vlp.utils import console
from vlp.utils.text_io import TextFile

IMAGENET = "imagenet"
_NAME_KEYS = ("id2label", "names", "classnames", "class_names", "classes", "categories", "labels")
_TEXT_KEYS = ("templates", "prompts", "words")
_NUMBERED = re.compile(r"(?P<number>n\d{8}|\d+)(?P<mark>[\s._)-]+)(?P<name>[^\W\d_].*)")
# Places and SUN397 file each class under its initial, as in /a/airfield.
_BY_INITIAL = re.compile(r"/?(\w)/(?=\1)|/")


def read_text_list(file: str | Path, flag: str, encoding: str | None = None) -> list[str]:
    """Read a file's non-blank lines, or its JSON list. Messages call the file `flag`."""
    path, key, text = _read(file, flag, encoding, has_option=False)
    if (document := name_documents.parse(text, path)) is None and key is None:
        lines = (line.strip() for line in text.splitlines() if line.strip(",; \t"))
        return [name_lines.unquoted(line) for line in lines]
    texts, *_ = name_documents.readings(
        name_documents.chosen(document, path, key, _TEXT_KEYS), path
    )
    if not isinstance(texts, list):
        raise InputError(f"{flag} {file} is no list. Give one, or a text on each line.")
    return [text for text in texts if text]


def read_names(file: str | Path, encoding: str | None = None) -> Names:
    """Read class names, in order or by label. The file is lines, a table, JSON or YAML."""
    return name_readings(file, encoding)[0]


def name_readings(file: str | Path, encoding: str | None = None) -> list[Names]:
    """Return each way to read a file of class names, the likeliest first.

    `FILE#KEY` chooses among the lists of a JSON or YAML file.
    """
    if str(file) == IMAGENET and not Path(file).is_file():
        return [list(imagenet_names().values())]
    path, key, text = _read(file, option("classnames"), encoding, has_option=True)
    if (document := name_documents.parse(text, path)) is None and key is None:
        return name_lines.readings([line.strip(" ") for line in text.splitlines()], path)
    return name_documents.readings(name_documents.chosen(document, path, key, _NAME_KEYS), path)


def decoded(data: bytes, name: object, encoding: str | None = None, has_option: bool = True) -> str:
    """Return the text of a file of names or templates.

    `encoding` is often meant for the table beside such a file, so it leaves valid UTF-8 alone.
    `has_option` says whether the user can give one, for the warning about a guess.
    """
    is_utf8 = not re.search("[\0\x1b\ufffd]", data.decode(errors="replace"))
    lines = TextFile(io.BytesIO(data), name, None if is_utf8 else encoding, quiet=not has_option)
    if lines.is_guess and not has_option:
        console.warn(f"{name} is read as {lines.encoding}. If that is wrong, save it as UTF-8.")
    text = "".join(lines)
    if re.search("[\0\udc80-\udcff]", text):
        raise InputError(f"{name} is not whole text. Save it as UTF-8.")
    return text.rstrip("\x1a")


def _read(
    file: str | Path, flag: str, encoding: str | None, has_option: bool
) -> tuple[str, str | None, str]:
    """Return a file's name, any key that follows it after a `#`, and its text."""
    name, mark, key = str(file).rpartition("#")
    if not mark or Path(file).expanduser().exists():
        name = str(file)
        key = ""
    if not (path := Path(name).expanduser()).is_file():
        raise InputError(f"{flag} {file} is not a file. Check the path.")
    text = decoded(path.read_bytes(), name, encoding, has_option)
    if not text.strip(",; \t\r\n\xa0"):
        raise InputError(f"{flag} {file} is empty. Give one on each line.")
    return name, key or None, unicodedata.normalize("NFC", text).replace("\xa0", " ")


def spoken_names(names: Iterable[str]) -> list[str]:
    """Word a set of class names for prompts: `001.Grey_Heron` becomes "Grey Heron".

    A leading number goes only where it numbers the classes, so "3 wheeler" keeps its own.
    """
    plain = [plain_class_name(name) for name in names]
    matches = [_NUMBERED.fullmatch(name) for name in plain]
    if _number_the_classes([match for match in matches if match], len(plain)):
        plain = [m["name"] if m else name for m, name in zip(matches, plain, strict=True)]
    paths = [_BY_INITIAL.match(name) for name in plain]
    if 2 * sum(map(bool, paths)) > len(plain):
        plain = [
            name[path.end() :].replace("/", " ") if path else name
            for path, name in zip(paths, plain, strict=True)
        ]
    return [name.replace("_", " ") for name in plain]


def _number_the_classes(matches: list[re.Match[str]], classes: int) -> bool:
    numbers = [match["number"] for match in matches]
    # Without their numbers, "20_kmh" and "30_kmh" would be one class. ImageNet has two cranes.
    stay_apart = len({match["name"] for match in matches}) >= 0.9 * len(matches)
    if 2 * len(matches) <= classes or not stay_apart:
        return False
    if any(re.match(r"n|0\d", number) for number in numbers):
        return True
    are_marked = all(match["mark"] not in (" ", "-") for match in matches)
    are_distinct = len(set(numbers)) == classes
    return are_distinct and (are_marked or name_lines.is_run(numbers))


@cache
def imagenet_names() -> dict[str, str]:
    """Return open_clip's name for each WordNet id, in the order of ImageNet's classes."""
    from open_clip import IMAGENET_CLASSNAMES
    from timm.data import ImageNetInfo

    return dict(zip(ImageNetInfo().label_names(), IMAGENET_CLASSNAMES, strict=True))


def distinct_classes(names: Iterable[str]) -> list[str]:
    """Number repeated names, so that ImageNet's two "missile" classes stay apart.

    The second becomes "missile #2".
    """
    seen: Counter[str] = Counter()
    distinct = []
    for name in names:
        seen[name] += 1
        distinct.append(name if seen[name] == 1 else f"{name} #{seen[name]}")
    return distinct


def plain_class_name(name: str) -> str:
    """Remove the number that `distinct_classes` gave to a repeated name."""
    return re.sub(r" #\d+$", "", name)
