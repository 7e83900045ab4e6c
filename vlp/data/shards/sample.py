"""One webdataset sample: its image, captions, metadata and label."""

import json
from typing import Any

from vlp.data.images.picture import EXTENSIONS
from vlp.data.limits import BadSample, check_depth
from vlp.data.shards.tar import Buffer, Member


class Sample:
    """The members of one sample, each in its role. `KEY.jpg` wins over `KEY.depth.png`."""

    def __init__(self, buffer: Buffer, group: list[Member]) -> None:
        self.buffer, self.key, self._group = buffer, group[0].key, group
        self.roles: dict[str, Member] = {}
        self._metadata: dict[str, Any] | None = None
        for member in sorted(group, key=lambda member: member.name.count(".")):
            extension = member.extension
            self.roles.setdefault("image" if extension in EXTENSIONS else extension, member)

    @property
    def image(self) -> bytes:
        if "image" not in self.roles:
            raise BadSample("no image")
        return self.roles["image"].read(self.buffer)

    def member(self, suffix: str) -> bytes | None:
        """The content of `KEY.suffix`."""
        name = f"{self.key}.{suffix}"
        return next((each.read(self.buffer) for each in self._group if each.name == name), None)

    def _text(self, role: str) -> str:
        try:
            return self.roles[role].read(self.buffer).decode("utf-8-sig")
        except UnicodeDecodeError:
            raise BadSample("bad text encoding", f"its .{role} is not UTF-8") from None

    def metadata(self) -> dict[str, Any]:
        if self._metadata is None:
            self._metadata = self._read_metadata()
        return self._metadata

    def _read_metadata(self) -> dict[str, Any]:
        if "json" not in self.roles:
            return {}
        text = self._text("json")
        try:
            value = json.loads(text)
        except (ValueError, RecursionError):
            raise BadSample("bad JSON") from None
        if text.count("[") + text.count("{") > 32:
            check_depth(value)
        return value if isinstance(value, dict) else {}

    def captions(self, field: str | None = None) -> list[str]:
        """Those in the JSON's `field`; by default its `captions`, the `.txt`, or its `caption`."""
        metadata = self.metadata()
        if field is not None:
            value: Any = metadata
            for name in [field] if field in metadata else field.split("."):
                value = value.get(name) if isinstance(value, dict) else None
            return texts(value)
        if found := texts(metadata.get("captions")):
            return found
        role = next((role for role in ("txt", "text", "caption") if role in self.roles), None)
        return texts(self._text(role).strip() if role else metadata.get("caption"))

    def label(self) -> int | None:
        try:
            return int(self._text("cls")) if "cls" in self.roles else None
        except ValueError:
            raise BadSample("bad label", "its .cls is not a number") from None

    def class_number(self, classes: int) -> int:
        if (label := self.label()) is None or not 0 <= label < classes:
            raise BadSample("no label" if label is None else "bad label")
        return label


def texts(value: object) -> list[str]:
    """The non-empty strings of a JSON value that is a string or a list."""
    items = value if isinstance(value, list) else [value]
    return [item for item in items if isinstance(item, str) and item.strip()]
