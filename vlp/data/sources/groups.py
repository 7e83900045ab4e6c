"""Groups of samples that show one thing, such as the photos of a product."""

from collections.abc import Mapping
from typing import Any

from vlp.data.shards.sample import nested_value
from vlp.data.sources.cells import simplified
from vlp.utils import checksums


def is_named(name: str, column: str) -> bool:
    """Whether a field is the one that the user typed, in any case or as its column's number."""
    return simplified(name) in (simplified(column), f"column{column}")


def group_in(fields: Mapping[str, Any], column: str) -> str | None:
    """Return a name for the group that a sample's fields put it in, or None if it is in none."""
    named = (value for name, value in fields.items() if is_named(name, column))
    value = next(named, nested_value(fields, column))
    return None if value in (None, "") else f"group {value}"


def group_number(group: str | None, position: int) -> int:
    """Return an int64 that is equal within a group. A sample in none has its position's own."""
    return checksums.content_key((group or f"alone {position}").encode(errors="surrogatepass"))
