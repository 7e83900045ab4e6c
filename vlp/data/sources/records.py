"""What every source yields: a record, or a rejection, for each of its rows."""

import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from vlp.data.images.file_slice import FileSlice
from vlp.data.limits import BadSample, check_caption
from vlp.errors import InputError, option

COLUMN_OPTIONS = ("image_column", "caption_column", "caption_template", "label_column")

# A rejection's text is part of a build's fingerprint, so it is stored in one spelling.
_ENCODING_DETAIL = "name the file's with --encoding"


class Origin(NamedTuple):
    """Where in a shard a sample lies."""

    url: str
    shard_name: str
    key: str
    start: int  # This is the first byte of its image.


@dataclass(slots=True)
class Record:
    """One usable row of a source: an image, with any captions, label and other columns."""

    name: str  # This is what the source calls the image.
    image: FileSlice | bytes
    captions: list[str] = field(default_factory=list)
    label: str | None = None
    extras: dict[str, Any] = field(default_factory=dict)
    line: int | None = None  # Lines of the source file are counted from 1.
    rewrites: list[str] = field(default_factory=list)
    identity: str | None = None  # Records that share this are one image. By default it is the name.
    # These are the sample's other files, such as masks, by suffix.
    members: dict[str, FileSlice | bytes] = field(default_factory=dict)
    labels: Sequence[str] = ()  # A row may list several. They are in its extras too.
    is_from_shard: bool = False  # Its image is then bytes or a slice, by where the shard lies.
    origin: Origin | None = None
    side: str | None = None  # A split keeps records that share this together, in place of groups.


class Rejected(NamedTuple):
    """A row that cannot be used, as `rejected.jsonl` lists it."""

    line: int | None
    source: str
    reason: str
    detail: str = ""

    def advice(self) -> str:
        """Return the detail for a message, with any option spelled as the caller would give it."""
        if self.detail == _ENCODING_DETAIL:
            return f"name the file's with {option('encoding')}"
        return self.detail


Rows = Iterator[Record | Rejected]


@dataclass(frozen=True)
class SourceOptions:
    """How to read a source where it cannot be told from the file alone."""

    images: str | None = None
    image_column: str | None = None
    caption_column: str | None = None
    caption_template: str | None = None
    label_column: str | None = None
    group_column: str | None = None
    encoding: str | None = None
    sheet: str | None = None
    split: str | None = None
    rewrites: tuple[str, ...] = ()
    delimiter: str | None = None
    where: Sequence[str] = ()  # Each is FIELD=VALUE or FIELD!=VALUE.
    caption_ending: str | None = None
    skip_damaged: bool = False  # Samples of shards that fail their checksum are only rejected.

    def __post_init__(self) -> None:
        where = [self.where] if isinstance(self.where, str) else self.where or ()
        if not (isinstance(where, list | tuple) and all(isinstance(each, str) for each in where)):
            raise InputError(f"{option('where')} takes texts of the form FIELD=VALUE.")
        object.__setattr__(self, "where", tuple(where))


def refuse_options(source: object, kind: str, options: SourceOptions, *names: str) -> None:
    """Refuse any of these options, since a source of this kind would ignore it."""
    for name in names:
        if getattr(options, name):
            raise InputError(
                f"{option(name)} does not apply to {source}, which is {kind}. Leave it out."
            )


@dataclass
class Source:
    """An open source, whose rows can be iterated once."""

    kind: str  # Messages describe the source with these words.
    rows: Rows
    classes: list[str] | None = None  # The names are in label order, where the source fixes that.
    files: tuple[str, ...] = ()  # A build must not replace these shards, which the source reads.
    # This is the masks' legend, as the text of the file beside the shards.
    legend: str | None = None
    templates: str | None = None  # These are CLIP_benchmark's prompt templates, one on each line.
    # These count, by reason, the rows left out on purpose and the captions that look wrong.
    left_out: dict[str, int] = field(default_factory=dict)
    doubtful: Counter[str] = field(default_factory=Counter)
    caption_hint: str = ""  # If there are no captions, this says how to get some.


def tidy_captions(texts: Iterable[str]) -> list[str]:
    """Trim captions, compose their accents (macOS stores them apart), and drop empty ones."""
    captions = []
    for text in texts:
        check_caption(text)
        if not text.isascii():
            try:
                text.encode()
            except UnicodeEncodeError as error:
                raise BadSample("bad text encoding", _ENCODING_DETAIL) from error
            text = unicodedata.normalize("NFC", text).replace("\xa0", " ")
        if text := text.replace("\r\n", "\n").replace("\r", "\n").replace("\0", "").strip():
            captions.append(text)
    return captions
