"""What every source yields: a record, or a rejection, for each of its rows."""

import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from vlp.data.images.file_slice import FileSlice
from vlp.data.limits import MAX_CAPTION_CHARACTERS, BadSample
from vlp.errors import option

# A rejection's text is part of a build's fingerprint, so it is stored in one spelling.
_ENCODING_DETAIL = "name the file's with --encoding"


@dataclass(slots=True)
class Record:
    name: str  # what the source calls the image
    image: FileSlice | bytes
    captions: list[str] = field(default_factory=list)
    label: str | None = None
    extras: dict[str, Any] = field(default_factory=dict)
    line: int | None = None  # in the source file, counted from 1
    rewrites: list[str] = field(default_factory=list)
    identity: str | None = None  # records that share it are one image; by default, the name
    members: dict[str, FileSlice | bytes] = field(default_factory=dict)  # a shard's other files


class Rejected(NamedTuple):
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


@dataclass
class Source:
    kind: str  # in words, for the summary
    rows: Rows
    classes: list[str] | None = None  # in label order, where the source fixes that
    files: tuple[str, ...] = ()  # shards that it reads, which a build must not replace
    legend: str | None = None  # of its masks, as the text of the file beside the shards


def tidy_captions(texts: Iterable[str]) -> list[str]:
    """Trimmed, composed (macOS stores accents apart), and without the empty ones."""
    captions = []
    for text in texts:
        if len(text) > MAX_CAPTION_CHARACTERS:
            raise BadSample(
                "caption too long", f"the limit is {MAX_CAPTION_CHARACTERS:,} characters"
            )
        if not text.isascii():
            try:
                text.encode()
            except UnicodeEncodeError:
                raise BadSample("bad text encoding", _ENCODING_DETAIL) from None
            text = unicodedata.normalize("NFC", text).replace("\xa0", " ")
        if text := text.replace("\r\n", "\n").replace("\r", "\n").replace("\0", "").strip():
            captions.append(text)
    return captions
