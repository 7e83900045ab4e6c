"""Exports that a package imports on first use, so that `vlp --help` does not wait for torch."""

import importlib
from collections.abc import Callable
from typing import Any


def lazy_exports(package: str, **modules: str) -> Callable[[str], Any]:
    """Return a package's `__getattr__`. Each keyword is a name, with the submodule that has it.

    The package also lists the names in `__all__`, and imports them under `TYPE_CHECKING`.
    """

    def look_up(name: str) -> Any:
        if name not in modules:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{package}.{modules[name]}"), name)

    return look_up
