"""The base class of what the API's functions return."""

import inspect
from pathlib import Path
from typing import Any

_REQUIRED = object()


class TypedResult(dict[str, Any]):
    """A result whose fields are typed attributes, and which is also the dict that `--json` prints.

    A subclass annotates its fields as a dataclass would. A default stands for a key that may be
    absent. A field of type `Path` is stored as text, so that `json.dumps` takes the result.
    """

    def __init_subclass__(cls) -> None:
        for name, kind in inspect.get_annotations(cls).items():
            if hasattr(dict, name):
                raise TypeError(f"{cls.__name__}.{name} would hide a method of dict.")
            is_path = kind in (Path, Path | None)
            setattr(cls, name, _field(name, vars(cls).get(name, _REQUIRED), is_path))


def _field(name: str, default: object, is_path: bool) -> property:
    def read(result: TypedResult) -> object:
        value = result.get(name, default)
        if value is _REQUIRED:
            raise AttributeError(f"This {type(result).__name__} has no '{name}'.")
        return Path(value) if is_path and value is not None else value

    return property(read)
