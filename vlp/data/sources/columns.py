"""Which column of a table holds the images, which the captions, and which the labels."""

import re
import shlex
import string
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vlp.data.images.picture import UNSUPPORTED, is_image_name
from vlp.data.sources.records import SourceOptions
from vlp.errors import InputError, abbreviated, did_you_mean, option

Row = dict[str, Any]

_IMAGE_NAMES = re.compile(
    "(image|img|photo|picture|pic|file|jpg|png|webp)?(file)?(name|path|bytes|url|link)?|imageid"
)
_CAPTION_NAMES = re.compile(
    "(image|img)?(caption|title|text|txt|description|alt|alttext|comment|sentence|prompt)s?"
)
_NUMBERED_CAPTION = re.compile(r"(caption|sentence|text|description)\d+")
_LABEL_NAMES = ("label", "class", "classname", "cls", "category")


def simplified(name: str) -> str:
    """Return a column's name in lower case, without spaces and punctuation."""
    return re.sub(r"[\W_]", "", name.casefold())


def is_image_column(name: str) -> bool:
    """Return whether this is a usual name for a column of images."""
    return simplified(name) not in ("", "name") and bool(_IMAGE_NAMES.fullmatch(simplified(name)))


def is_caption_column(name: str) -> bool:
    """Return whether this is a usual name for a column of captions."""
    return any(p.fullmatch(simplified(name)) for p in (_CAPTION_NAMES, _NUMBERED_CAPTION))


def is_url(value: object) -> bool:
    """Return whether a cell is an HTTP or HTTPS URL."""
    return isinstance(value, str) and value.lstrip().lower().startswith(("http://", "https://"))


def holds_image(value: object) -> bool:
    """Return whether a cell is an image's file name or its bytes."""
    if isinstance(value, dict):  # Hugging Face stores an image as a dict.
        return isinstance(value.get("bytes"), bytes) or holds_image(value.get("path"))
    if isinstance(value, str):
        name = value.strip().lower()
        return (is_image_name(name) or name.endswith(UNSUPPORTED)) and not is_url(value)
    return isinstance(value, bytes)


@dataclass(frozen=True)
class Columns:
    """The columns that were chosen for each role."""

    image: str
    captions: list[str]
    template: list[tuple[str, str | None]]  # Each part is literal text, and then a column.
    label: str | None
    group: str | None

    def describe(self) -> str:
        """Say in words which columns were chosen."""
        used = self.captions or [column for _, column in self.template if column]
        roles = {"images": [self.image], "captions": used, "labels": [self.label or ""]}
        return ", ".join(
            f"{role} in {abbreviated(names, 5)}" for role, names in roles.items() if any(names)
        )


def choose(path: Path, names: Sequence[str], head: list[Row], options: SourceOptions) -> Columns:
    """Choose the columns from the options, the columns' names and the first rows."""

    def named(wanted: str, key: str) -> str:
        """Find a column by its name in any case or spacing, or by its number from 1."""
        matches = [name for name in names if name == wanted]
        matches = matches or [name for name in names if simplified(name) == simplified(wanted)]
        if matches:
            return matches[0]
        if wanted.isdecimal() and 1 <= int(wanted) <= len(names):
            return names[int(wanted) - 1]
        raise InputError(
            f"{path} has no column '{wanted}' for {option(key)}. {did_you_mean(wanted, names)}"
        )

    def share(name: str, test: Any) -> float:
        values = [row[name] for row in head if row.get(name) not in (None, "")]
        return sum(map(test, values)) / max(1, len(values))

    def only(candidates: list[str], role: str) -> list[str]:
        if len(candidates) > 1:
            raise InputError(
                f"In {path}, the {role}s could be in any of these columns: "
                f"{abbreviated(candidates, 10)}. Choose one with {option(role + '_column')}."
            )
        return candidates

    if options.image_column:
        images = [named(options.image_column, "image_column")]
    else:
        holding = [name for name in names if share(name, holds_image) >= 0.5]
        embedded = [name for name in holding if share(name, _is_embedded) >= 0.5]
        usual = [name for name in names if is_image_column(name) and share(name, is_url) < 0.5]
        addresses = [name for name in names if share(name, is_url) >= 0.5]
        holding = embedded or [name for name in holding if name in usual] or holding
        images = (
            only(holding or ([] if addresses and not options.images else usual), "image")
            or addresses[:1]
        )
    if not images:
        raise InputError(
            f"Found no column of image files in {path}; its columns are {abbreviated(names, 10)}. "
            f"Name it with {option('image_column')}."
        )
    others = [name for name in names if name != images[0]]
    if share(images[0], is_url) >= 0.5:
        raise _use_img2dataset(path, images[0], next(filter(is_caption_column, others), None))

    group = options.group_column and named(options.group_column, "group_column")
    label = options.label_column and named(options.label_column, "label_column")
    template = [
        (text, None if field is None else named(field, "caption_template"))
        for text, field in _template_parts(options)
    ]
    if template or (options.caption_column == "none" and "none" not in names):
        captions = []
    elif options.caption_column:
        captions = [named(options.caption_column, "caption_column")]
    else:
        captions = [name for name in others if is_caption_column(name) and name != label]
        captions = [name for name in captions if share(name, bool)] or captions
        stems = {simplified(name).rstrip(string.digits) for name in captions}
        if len(stems) > 1 or not any(_NUMBERED_CAPTION.fullmatch(simplified(n)) for n in captions):
            only(captions, "caption")
    if not label and not captions and not template:
        label = next((name for name in others if simplified(name) in _LABEL_NAMES), None)
        if not (label or options.caption_column):
            texts = [name for name in others if name != group and share(name, _is_text) >= 0.5]
            sentences = [name for name in texts if share(name, _is_sentence) >= 0.5]
            captions = only(sentences or texts, "caption")
    return Columns(images[0], captions, template, label or None, group or None)


def _is_embedded(value: object) -> bool:
    return isinstance(value.get("bytes") if isinstance(value, dict) else value, bytes)


def _is_text(value: object) -> bool:
    if isinstance(value, list):
        return any(map(_is_text, value))
    is_word = isinstance(value, str) and any(c.isalpha() for c in value)
    return is_word and not (is_url(value) or holds_image(value))


def _is_sentence(value: object) -> bool:
    return isinstance(value, list) or (isinstance(value, str) and " " in value.strip())


def _template_parts(options: SourceOptions) -> list[tuple[str, str | None]]:
    template = options.caption_template
    if template is None:
        return []
    name = option("caption_template")
    if options.caption_column:
        raise InputError(f"Give {name} or {option('caption_column')}, not both.")
    try:
        parts = [(text, field) for text, field, _, _ in string.Formatter().parse(template)]
    except ValueError as error:
        raise InputError(f"{name}: {error}. Write '{{brand}} {{title}}'.") from error
    if not any(field for _, field in parts):
        raise InputError(f"{name} names no column. Write '{{brand}} {{title}}'.")
    return parts


def _use_img2dataset(path: Path, column: str, caption: str | None) -> InputError:
    first = ""
    if re.fullmatch(r"column \d+", column):
        column = "url"
        caption = "caption"
        first = "Add a header line that names `url` and `caption`. "
    command = ["img2dataset", "--url_list", str(path), "--input_format", path.suffix[1:].lower()]
    command += ["--url_col", column, *(["--caption_col", caption] if caption else [])]
    command += ["--resize_mode", "keep_ratio"]
    command += ["--output_format", "webdataset", "--output_folder", "shards"]
    return InputError(
        f"{path} lists URLs, and downloading them is img2dataset's job; vlp trains on its output "
        f"as it is. {first}Run:\n{shlex.join(command)}"
    )
