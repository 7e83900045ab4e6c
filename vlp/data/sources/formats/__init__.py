"""File formats, each read as a `Table` whose columns have no roles yet."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Generic, TypeVar

from vlp.data.limits import BadSample
from vlp.data.sources.cells import Row

T = TypeVar("T")

NumberedRows = Iterable[tuple[int, Row | BadSample]]


class Replay(Generic[T]):
    """Items that are read afresh for each pass, so that a large file is never held in memory."""

    def __init__(self, start: Callable[[], Iterable[T]]) -> None:
        self._start = start

    def __iter__(self) -> Iterator[T]:
        return iter(self._start())


def replayable(items: Iterable[T]) -> Iterable[T]:
    """Return items that can be iterated many times. An iterator's are kept in memory."""
    return list(items) if isinstance(items, Iterator) else items


@dataclass
class Table:
    """Numbered rows of named cells, before any column has been given a role."""

    kind: str
    rows: NumberedRows
    names: list[str] | None = None  # This is None where each row brings its own names.
    # These name the classes of columns that hold class numbers.
    class_names: dict[str, list[str]] | None = None
    # These are the same rows, where most may lack their embedded files and so are quick to read.
    light_rows: NumberedRows | None = None
    img2dataset_format: str | None = None  # This is None if img2dataset cannot read the file.
