"""What the tools' Parquet files share."""

import json
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any


def is_of_kind(path: Path, kind: str) -> bool:
    """Whether a file is Parquet, and its metadata marks it as this kind of output."""
    import pyarrow.parquet as pq

    try:
        return kind.encode() in (pq.read_schema(path).metadata or {})
    except (OSError, ValueError):
        return False


def utf8(text: str | None) -> str | None:
    """Escape the bytes that are not UTF-8, which a file's or a folder's name may hold."""
    return text and text.encode(errors="backslashreplace").decode()


class TypedColumns:
    """The fields of some rows as typed columns. Those of mixed or nested values become JSON."""

    def __init__(self, rows: Iterable[Mapping[str, Any]], taken: Collection[str]) -> None:
        """Look at every row. A field whose name is `taken` gets `_column` after it."""
        import pyarrow as pa

        kinds: dict[str, set[type]] = {}
        for row in rows:
            for name, value in row.items():
                is_huge = type(value) is int and abs(value) >= 2**63
                kinds.setdefault(name, set()).add(object if is_huge else type(value))
        plain = {str: pa.string(), bool: pa.bool_(), int: pa.int64(), float: pa.float64()}
        self._fields: dict[str, tuple[str, type]] = {}
        for name, seen in kinds.items():
            seen = {float} if (seen := seen - {type(None)}) == {int, float} else seen
            column = str(utf8(name))
            while column in taken or column in self._fields or (column != name and column in kinds):
                column += "_column"
            self._fields[column] = name, next(iter(seen)) if len(seen) == 1 else object
        self.types = {
            name: plain.get(kind, pa.string()) for name, (_, kind) in self._fields.items()
        }

    def of(self, rows: Sequence[Mapping[str, Any]]) -> dict[str, list[Any]]:
        """Return the values of some of the rows, by column."""
        return {
            column: [_cell(row.get(name), kind) for row in rows]
            for column, (name, kind) in self._fields.items()
        }


def _cell(value: Any, kind: type) -> Any:
    if value is None or kind in (bool, int, float):
        return None if value is None else kind(value)
    return utf8(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))
