"""Files of class names or templates: a text on each line, a label and a name, or JSON."""

import json
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from functools import cache
from itertools import dropwhile
from pathlib import Path

from vlp.errors import InputError, first_line, option
from vlp.utils import console
from vlp.utils.text_io import detect_encoding, read_lines

IMAGENET = "imagenet"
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
    """Return whether the lines are JSON. A template may begin with a brace, but not a quote too."""
    start = "".join(lines[:2]).replace(" ", "")
    return str(file).lower().endswith(".json") or start.startswith(('["', '{"', "['", "{0:"))


def read_text_list(file: str | Path, flag: str) -> list[str]:
    """Read a file's non-blank lines, or its JSON list. Messages call the file `flag`."""
    if not _is_json(file, lines := _lines(file, flag)):
        return [_unquoted(line) for line in lines]
    if not isinstance(texts := _from_json("\n".join(lines), file), list):
        raise InputError(f"{flag} {file} is no list. Give one, or a text on each line.")
    return texts


def read_names(file: str | Path) -> list[str] | dict[str, str]:
    """Read class names, in order or by label. The file has one on each line, or is JSON."""
    if str(file) == IMAGENET and not Path(file).is_file():
        return list(imagenet_names().values())
    if _is_json(file, lines := _lines(file, option("classnames"))):
        return _from_json("\n".join(lines), file)
    keyed = (_by_label(lines, form, file) for form in _KEYED_LINES)
    return next(filter(None, keyed), None) or [_unquoted(line) for line in lines]


def _by_label(lines: list[str], form: re.Pattern[str], file: object) -> dict[str, str] | None:
    """Return the names by label if most lines have this form. Earlier lines are a heading."""
    rows = list(dropwhile(lambda line: not form.fullmatch(line), lines))
    matches = [match for line in rows if (match := form.fullmatch(line))]
    names = {match["label"]: _unquoted(match["name"]) for match in matches}
    # Labels repeat where names only begin with a number, as "2 dogs" and "2 cats" do.
    if len(names) < len(matches) or 2 * len(names) <= len(lines):
        return None
    for line in rows:
        if not (match := form.fullmatch(line)) or "\t" in match["name"]:
            raise InputError(
                f"Most lines of {file} are a label and a name, but not {line!r}. Mend that line, "
                "or give the names as a JSON list."
            )
    return names


def _unquoted(text: str) -> str:
    """Remove the quotes that a spreadsheet puts around a text that holds a comma."""
    is_quoted = len(text) > 2 and text[0] == text[-1] == '"'
    return text[1:-1].replace('""', '"') if is_quoted else text


def _from_json(text: str, file: object) -> list[str] | dict[str, str]:
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{file} is not valid JSON: {first_line(error)}. Mend it.") from error
    values = list(document.values()) if isinstance(document, dict) else document
    if values and isinstance(values, list) and all(map(_is_text, values)):
        return document
    # Keras's index of ImageNet is {"0": ["n01440764", "tench"], ...}.
    if values and isinstance(document, dict) and all(map(_is_two_texts, values)):
        return {key: name for number, (wnid, name) in document.items() for key in (number, wnid)}
    raise InputError(f"{file} holds no texts. Give a list of them, or a name for each label.")


def _is_text(value: object) -> bool:
    return isinstance(value, str) and bool(value.strip())


def _is_two_texts(value: object) -> bool:
    return isinstance(value, list) and [*map(type, value)] == [str, str]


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
