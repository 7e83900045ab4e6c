"""One webdataset sample: its image, captions, metadata and label."""

import json
from collections.abc import Mapping
from functools import cached_property
from itertools import accumulate
from typing import Any

from vlp.data.images.picture import EXTENSIONS
from vlp.data.limits import BadSample, check_caption, check_depth
from vlp.data.shards.tar import Buffer, Member
from vlp.utils import checksums

_TEXT_ROLES = ("txt", "text", "caption", "json", "cls")


def nested_value(fields: Mapping[str, Any], field: str) -> Any:
    """Return a field's value, or None. Dots in its name reach into nested objects."""
    value: Any = fields
    for name in [field] if field in fields else field.split("."):
        value = value.get(name) if isinstance(value, Mapping) else None
    return value


class Sample:
    """The members of one sample, each in its role. `KEY.jpg` wins over `KEY.depth.png`.

    With `caption_lines`, each line of the `.txt` is a caption of its own.
    """

    def __init__(self, buffer: Buffer, group: list[Member], caption_lines: bool = False) -> None:
        self.buffer = buffer
        self._caption_lines = caption_lines
        self.key = group[0].key if group else ""
        self._group = group
        self.roles: dict[str, Member] = {}
        self._metadata: dict[str, Any] | None = None
        for member in sorted(group, key=lambda member: member.name.count(".")):
            extension = member.extension
            self.roles.setdefault("image" if extension in EXTENSIONS else extension, member)

    @classmethod
    def of(cls, contents: dict[str, bytes], caption_lines: bool = False) -> "Sample":
        """Make a sample from the contents of its members, by their extensions."""
        starts = accumulate(map(len, contents.values()), initial=0)
        group = [
            Member(f"sample.{extension}", start, start, len(content))
            for (extension, content), start in zip(contents.items(), starts, strict=False)
        ]
        return cls(b"".join(contents.values()), group, caption_lines)

    def text_members(self) -> dict[str, bytes]:
        """Return the contents of the members that hold captions, metadata or a label."""
        roles = self.roles
        return {role: roles[role].read(self.buffer) for role in _TEXT_ROLES if role in roles}

    @property
    def image(self) -> bytes:
        """The bytes of the sample's image file."""
        if "image" not in self.roles:
            raise BadSample("no image")
        return self.roles["image"].read(self.buffer)

    @cached_property
    def image_key(self) -> int:
        """A hash of the image's bytes, by which its features are cached."""
        return checksums.content_key(self.image)

    def member(self, suffix: str) -> bytes | None:
        """Return the content of the member `KEY.suffix`, or None."""
        name = f"{self.key}.{suffix}"
        return next((each.read(self.buffer) for each in self._group if each.name == name), None)

    def _text(self, role: str) -> str:
        try:
            return self.roles[role].read(self.buffer).decode("utf-8-sig")
        except UnicodeDecodeError as error:
            raise BadSample("bad text encoding", f"its .{role} is not UTF-8") from error

    def metadata(self) -> dict[str, Any]:
        """Return the sample's JSON object, which is empty if there is none."""
        if self._metadata is None:
            self._metadata = self._read_metadata()
        return self._metadata

    def _read_metadata(self) -> dict[str, Any]:
        if "json" not in self.roles:
            return {}
        text = self._text("json")
        try:
            value = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise BadSample("bad JSON") from error
        if text.count("[") + text.count("{") > 32:
            check_depth(value)
        return value if isinstance(value, dict) else {}

    def built_from(self) -> str | None:
        """Return the image's name before the build, or None if another tool wrote the sample."""
        metadata = self.metadata()
        name = metadata.get("source")  # Other tools' `source` may name a site or a data set.
        return name if isinstance(name, str) and "captions" in metadata else None

    def name_in(self, shard_name: str) -> str:
        """Return what sources and lists of keys call the image of this sample of a shard."""
        return self.built_from() or f"{shard_name}/{self.roles['image'].name}"

    def captions(self, field: str | None = None) -> list[str]:
        """Return the captions in the JSON's `field`, whose dots reach into nested objects.

        By default they are the JSON's `captions`, or else the `.txt`, or else the JSON's `caption`.
        """
        captions = self._captions(field)
        for caption in captions:
            check_caption(caption)
        return captions

    def _captions(self, field: str | None) -> list[str]:
        metadata = self.metadata()
        if field is not None:
            return texts(nested_value(metadata, field))
        if listed := texts(metadata.get("captions")):
            return listed
        role = next((role for role in ("txt", "text", "caption") if role in self.roles), None)
        if role and self._caption_lines:
            return texts([line.strip() for line in self._text(role).splitlines()])
        return texts(self._text(role).strip() if role else metadata.get("caption"))

    def label(self) -> int | None:
        """Return the number in the sample's `.cls`, or None."""
        try:
            return int(self._text("cls")) if "cls" in self.roles else None
        except ValueError as error:
            raise BadSample("bad label", "its .cls is not a number") from error

    def class_number(self, classes: int) -> int:
        """Return the label. Raises `BadSample` if it is missing or not below `classes`."""
        if (label := self.label()) is None or not 0 <= label < classes:
            raise BadSample("no label" if label is None else "bad label")
        return label


def texts(value: object) -> list[str]:
    """Return the non-empty strings of a JSON value that is a string or a list."""
    items = value if isinstance(value, list) else [value]
    return [item for item in items if isinstance(item, str) and item.strip()]
