"""Which columns of a table hold the images, which the captions, and which the labels."""

import re
import shlex
import string
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from vlp.data.sources import cells
from vlp.data.sources.cells import Row, holds_image, is_caption_column, is_url, simplified
from vlp.data.sources.records import SourceOptions
from vlp.errors import InputError, abbreviated, clipped, did_you_mean, option

SPLIT_NAMES = frozenset(
    {"train", "training", "trainval", "val", "valid", "validation", "dev", "test", "testing"}
)

_IMAGE_NAMES = re.compile(
    "(image|img|photo|picture|pic|file|jpg|png|webp)?(file)?(name|path|bytes|url|link)?"
    "|(image|img|photo|picture)(s|ids?)"
)
_ID_NAMES = re.compile(r"(?i:(.*[\W_])?(id|uid|uuid|key|sku|hash|md5|sha\d+|split))|.*[a-z]I[dD]")
_LABEL_NAMES = ("label", "class", "classname", "cls", "category")
_UNNAMED = re.compile(r"column \d+")
_TIME = re.compile(r"\d{4}-\d\d-\d\d[T ][\d:.+ -]+(Z|UTC)?")
_PROBED_VALUES = 20
_SHOWN_NAME = 60


def is_image_column(name: str) -> bool:
    """Return whether this is a usual name for a column of images."""
    return simplified(name) not in ("", "name") and bool(_IMAGE_NAMES.fullmatch(simplified(name)))


def is_id_column(name: str) -> bool:
    """Return whether this is a usual name for a column of ids, whose text is never a caption."""
    return bool(_ID_NAMES.fullmatch(name))


@dataclass(frozen=True)
class Columns:
    """The columns that were chosen for each role. Each may be a path into nested JSON."""

    image: str
    captions: list[str]
    template: list[tuple[str, str | None]]  # Each part is literal text, and then a column.
    label: str | None
    group: str | None
    more_images: list[str] = field(default_factory=list)

    def describe(self) -> str:
        """Say in words which columns were chosen."""
        used = self.captions or [column for _, column in self.template if column]
        images = [self.image, *self.more_images]
        roles = {"images": images, "captions": used, "labels": [self.label or ""]}
        return ", ".join(
            f"{role} in {_listed(names, 5)}" for role, names in roles.items() if any(names)
        )


class ListsUrls(InputError):
    """The error for a table whose images are URLs, with its columns of URLs and of captions."""

    def __init__(self, path: object, column: str, caption: str | None) -> None:
        super().__init__(f"{path} lists URLs, and downloading them is img2dataset's job.")
        self.column = column
        self.caption = caption


class ColumnSurvey:
    """Sample values of each column of a table, and of each path into its nested cells.

    `rest` holds all rows, for a path that the samples lack. `finds_image` tells whether a value
    names an image file that exists.
    """

    def __init__(
        self,
        path: object,
        names: Sequence[str],
        samples: list[Row],
        rest: Iterable[Row] = (),
        finds_image: Callable[[object], bool] = lambda _: False,
    ) -> None:
        self.path = path
        self.names = list(names)
        self._samples = samples
        self._rest = rest
        self._finds_image = finds_image
        self.values: defaultdict[str, list[Any]] = defaultdict(list)
        nested: defaultdict[str, list[Any]] = defaultdict(list)
        for row in samples:
            for name, value in row.items():
                if cells.is_filled(value):
                    self.values[name].append(value)
                    for leaf, item in cells.leaves(value, name):
                        if leaf != name:
                            nested[leaf].append(item)
        self.nested = [leaf for leaf in nested if leaf not in self.values]
        self.values.update({leaf: nested[leaf] for leaf in self.nested})

    def find(self, wanted: str) -> str | None:
        """Find a column by its name in any case or spacing, by its number from 1, or by a path."""
        if wanted in self.names:
            return wanted
        is_path = "." in wanted or "[" in wanted
        if is_path and (values := self._along(wanted, self._samples)):
            self.values[wanted] = values
            return wanted
        if alike := [name for name in self.names if simplified(name) == simplified(wanted)]:
            return alike[0]
        if wanted.isdecimal() and 1 <= int(wanted) <= len(self.names):
            return self.names[int(wanted) - 1]
        is_late = is_path and any(self._along(wanted, [row]) for row in self._rest)
        return wanted if is_late else None

    def named(self, wanted: str, key: str) -> str:
        """Find the column that the option `key` names, or refuse it."""
        if (column := self.find(wanted)) is not None:
            return column
        known = [clipped(name, _SHOWN_NAME) for name in (*self.names, *self.nested)]
        hint = did_you_mean(wanted, known)
        if all(map(_UNNAMED.fullmatch, self.names)):
            hint = f"It has no header, so give a number from 1 to {len(self.names)}."
        raise InputError(f"{self.path} has no column '{clipped(wanted)}' for {option(key)}. {hint}")

    def all_named(self, wanted: str, key: str) -> list[str]:
        """Find the columns of an option that may name several, with commas between them."""
        is_one = "," not in wanted or any(wanted.casefold() == n.casefold() for n in self.names)
        parts = [wanted] if is_one else [part.strip() for part in wanted.split(",")]
        return list(dict.fromkeys(self.named(part, key) for part in parts))

    def mostly(self, names: Iterable[str], test: Callable[[Any], object]) -> list[str]:
        """Keep the columns in which half or more of the filled cells pass a test."""
        return [
            name
            for name in names
            if (values := self.values[name])
            and 2 * sum(bool(test(v)) for v in values) >= len(values)
        ]

    def finding_images(self, names: Iterable[str]) -> list[str]:
        """Keep the columns that name some image file that exists."""
        return [n for n in names if any(map(self._finds_image, self.values[n][:_PROBED_VALUES]))]

    def texts(self, names: Iterable[str]) -> list[str]:
        """Keep the columns of words, which are not ids, times, files or the names of splits."""
        texts = self.mostly((name for name in names if not is_id_column(name)), _is_text)
        files = self.finding_images(self.mostly(texts, holds_image))
        return [name for name in texts if name not in files]

    def sentences(self, names: Iterable[str]) -> list[str]:
        """Keep the columns of texts that have several words."""
        return self.mostly(self.texts(names), _is_sentence)

    def only(self, candidates: list[str], role: str) -> list[str]:
        """Return at most one column for a role, or ask which is meant."""
        if len(candidates) > 1:
            several = "" if role == "label" else " Commas between names take several."
            raise InputError(
                f"In {self.path}, the {role}s could be in any of these columns: "
                f"{_listed(candidates)}. Choose one with {option(role + '_column')}.{several}"
            )
        return candidates

    @staticmethod
    def _along(path: str, rows: list[Row]) -> list[Any]:
        return [value for row in rows for value in cells.flattened(cells.at_path(row, path))]


def choose(path: Path, names: Sequence[str], head: list[Row], options: SourceOptions) -> Columns:
    """Choose the columns from the options, the columns' names and some of the rows."""
    return choose_in(ColumnSurvey(path, names, head), options, {})


def choose_in(
    survey: ColumnSurvey, options: SourceOptions, class_names: Mapping[str, list[str]]
) -> Columns:
    """Choose the columns of a surveyed table. Those in `class_names` are declared as labels."""
    images = _image_columns(survey, options)
    others = [name for name in survey.names if name not in images]
    if survey.mostly(images[:1], _holds_url):
        texts = [*filter(is_caption_column, others), *survey.sentences(others)]
        raise ListsUrls(survey.path, images[0], next(iter(texts), None))
    if survey.mostly(images[:1], cells.is_base64_image):
        raise InputError(
            f"{survey.path} holds its images in base64, which vlp does not read. Decode them to "
            "files, and name those in the table."
        )
    group = options.group_column and survey.named(options.group_column, "group_column")
    label = options.label_column and survey.named(options.label_column, "label_column")
    template = [
        (text, None if name is None else survey.named(name, "caption_template"))
        for text, name in _template_parts(options)
    ]
    others = [name for name in others if name != label]
    if template or (options.caption_column == "none" and "none" not in survey.names):
        captions = []
    elif options.caption_column:
        captions = survey.all_named(options.caption_column, "caption_column")
    else:
        captions = _usual_captions(survey, [name for name in others if name not in class_names])
        if len(captions) > 1 and not options.image_column:
            survey.only(images, "image")  # Caption 2 may belong to image 2 alone.
    has_captions = bool(captions or template)
    if not label:
        free = [name for name in others if name not in captions]
        label = _label_column(survey, free, class_names, has_captions)
    if not (has_captions or label or options.caption_column):
        captions = _likely_captions(survey, [name for name in others if name != group], images)
    captions = [_text_inside(survey, name) for name in captions]
    return Columns(images[0], captions, template, label or None, group or None, images[1:])


def caption_hint(survey: ColumnSurvey, used: Iterable[str | None] = ()) -> str:
    """Write the advice to take captions from an unused column of text, if there is one."""
    spare = [name for name in (*survey.names, *survey.nested) if name not in used]
    texts = [name for name in survey.texts(spare) if _names_captions(name)]
    if not (texts := texts or survey.sentences(spare)):
        return ""
    flag = option("caption_column", shlex.quote(clipped(texts[0], _SHOWN_NAME)))
    return f"There is text in {_listed(texts, 3)}. To use it, add {flag}."


def _image_columns(survey: ColumnSurvey, options: SourceOptions) -> list[str]:
    if options.image_column:
        return survey.all_named(options.image_column, "image_column")
    names = survey.names
    if holding := survey.mostly(names, holds_image):
        return _among_images(survey, holding)
    addresses = survey.mostly(names, _holds_url)
    if addresses and not options.images:
        return [*filter(is_image_column, addresses), *addresses][:1]
    objects = survey.mostly(names, lambda value: isinstance(value, dict))
    rest = [name for name in names if name not in (*addresses, *objects)]
    if usual := [name for name in rest if is_image_column(name)]:
        return survey.only(survey.finding_images(usual) or usual, "image")
    if holding := survey.mostly(survey.nested, holds_image):
        return _among_images(survey, holding)
    ids = [n for n in rest if not is_caption_column(n) and simplified(n) not in _LABEL_NAMES]
    images = (
        survey.only(survey.finding_images(ids), "image")
        or survey.mostly(names, cells.is_base64_image)
        or addresses
        or survey.mostly(survey.nested, _holds_url)
    )
    if not images:
        one = f"It is read as one column; see {option('delimiter')}. " if len(names) == 1 else ""
        raise InputError(
            f"Found no column of image files in {survey.path}. {one}Give the images' folder with "
            f"{option('images')}, and if need be one of these with {option('image_column')}: "
            f"{_listed(n.removeprefix('column ') for n in names)}."
        )
    return images[:1]


def _among_images(survey: ColumnSurvey, holding: list[str]) -> list[str]:
    """Choose among columns that all hold images. Those that differ by a number go together."""
    holding = survey.mostly(holding, _holds_bytes) or holding
    if len(holding) > 1:  # A caption may end in a file's name.
        wordy = [*filter(is_caption_column, holding), *survey.mostly(holding, _is_sentence)]
        real = survey.finding_images(wordy)
        holding = [name for name in holding if name in real or name not in wordy] or holding
    best = [name for name in holding if is_image_column(name)] or holding
    if len({*map(_unnumbered, best)}) > 1 or _UNNAMED.fullmatch(best[0]):
        return survey.only(best, "image")
    return [name for name in holding if _unnumbered(name) == _unnumbered(best[0])]


def _usual_captions(survey: ColumnSurvey, names: list[str]) -> list[str]:
    captions = [name for name in names if is_caption_column(name)]
    captions = [name for name in captions if survey.values[name]] or captions
    return survey.only(captions, "caption") if len({*map(_unnumbered, captions)}) > 1 else captions


def _likely_captions(survey: ColumnSurvey, names: list[str], images: list[str]) -> list[str]:
    """Find the captions by their content, where no column has a usual name for them."""
    nested = [name for name in survey.nested if name not in images]
    likely = (
        survey.sentences(names)
        or [name for name in survey.texts(nested) if _names_captions(name)]
        or survey.texts(names)
        or survey.sentences(nested)
    )
    return survey.only(likely, "caption")


def _text_inside(survey: ColumnSurvey, name: str) -> str:
    """Return the path to the text in a column of objects. Any other column is its own path."""
    inside = survey.texts(leaf for leaf in survey.nested if leaf.startswith(f"{name}."))
    is_mixed = any(
        leaf == name for value in survey.values[name] for leaf, _ in cells.leaves(value, name)
    )
    if is_mixed or not inside:
        return name
    usual = [leaf for leaf in inside if _names_captions(leaf)]
    (leaf,) = survey.only(usual or survey.sentences(inside) or inside, "caption")
    return name if usual and leaf.rpartition(".")[0] in (name, f"{name}.*") else leaf


def _label_column(
    survey: ColumnSurvey, names: list[str], class_names: Mapping[str, list[str]], has_captions: bool
) -> str | None:
    # Hugging Face gives the label -1 to every image of a split whose labels are secret.
    secret = [name for name in class_names if all(value == -1 for value in survey.values[name])]
    declared = [name for name in class_names if name not in secret and not is_id_column(name)]
    usual = [name for name in names if simplified(name) in _LABEL_NAMES and name not in secret]
    lists = [name for name in names if simplified(name) == "labels" and name not in secret]
    usual += [name for name in lists if survey.sentences(names) in ([], [name])]
    usual.sort(key=lambda name: name not in declared)
    declared = declared or [name for name in class_names if name not in secret]
    if has_captions:
        declared = [name for name in usual if name in declared][:1] or declared
        return declared[0] if len(declared) == 1 else None
    if usual and (usual[0] in declared or not declared):
        return usual[0]
    if survey.names == ["column 1", "column 2"] and names == ["column 2"]:
        declared = survey.mostly(names, lambda value: re.fullmatch(r"-?\d+", str(value)))
    return next(iter(survey.only(declared, "label")), None)


def _listed(names: Iterable[str], most: int = 8) -> str:
    return abbreviated((clipped(name, _SHOWN_NAME) for name in names), most)


def _unnumbered(name: str) -> str:
    return re.sub(r"\d+", "", simplified(name))


def _names_captions(path: str) -> bool:
    last = path.rpartition(".")[2]
    return last == "raw" or is_caption_column(last)


def _holds_url(value: object) -> bool:
    return any(map(is_url, cells.flattened(value)))


def _holds_bytes(value: object) -> bool:
    return any(map(cells.is_embedded, cells.flattened(value)))


def _is_text(value: object) -> bool:
    if isinstance(value := cells.parsed(value), list):
        return any(cells.speaker(item) or _is_text(item) for item in value)
    if not (isinstance(value, str) and any(c.isalpha() for c in value)):
        return False
    is_file = (holds_image(value) or is_url(value)) and len(value.split()) < 2
    is_other = cells.is_base64_image(value) or _TIME.fullmatch(value)
    return not (is_file or is_other or value.casefold() in SPLIT_NAMES)


def _is_sentence(value: object) -> bool:
    return isinstance(value, list) or (isinstance(value, str) and len(value.split()) > 1)


def _template_parts(options: SourceOptions) -> list[tuple[str, str | None]]:
    template = options.caption_template
    if template is None:
        return []
    name = option("caption_template")
    if options.caption_column:
        raise InputError(f"Give {name} or {option('caption_column')}, not both.")
    try:
        parts = [(text, column) for text, column, _, _ in string.Formatter().parse(template)]
    except ValueError as error:
        raise InputError(f"{name}: {error}. Write '{{brand}} {{title}}'.") from error
    if not any(column for _, column in parts):
        raise InputError(f"{name} names no column. Write '{{brand}} {{title}}'.")
    return parts
