"""Keep the import paths of earlier releases working, from the one table in `table.py`.

A module that is gone is replaced by an empty stand-in. It, and any module that has lost a name,
gets a `__getattr__` that follows the table. So no other source file carries an old name.
"""

import importlib
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

from vlp.moved.table import MOVED


def _new_place(old_module: str, name: str) -> tuple[str, str]:
    """The module and the name that stand for `old_module:name` today."""
    module, _, new_name = MOVED.get(f"{old_module}:{name}", f":{name}").partition(":")
    return f"vlp.{module or MOVED.get(old_module, old_module)}", new_name


_OLD_MODULES = {f"vlp.{old.partition(':')[0]}" for old in MOVED}
# Each row is today's module, a class in it, and the new and the old name of that class's member.
_MEMBERS = [
    (module, *new_name.split("."), old.rpartition(".")[2])
    for old in MOVED
    if "." in old.partition(":")[2]
    for module, new_name in [_new_place(*old.split(":"))]
]
_SERVED = _OLD_MODULES | {module for module, *_ in _MEMBERS}


class _OldMember:
    """The old name of a method or an attribute. It follows a subclass's override of the new one."""

    def __init__(self, new_name: str) -> None:
        self.new_name = new_name

    def __get__(self, instance: object, owner: type) -> Any:
        return getattr(owner if instance is None else instance, self.new_name)

    def __set__(self, instance: object, value: object) -> None:
        setattr(instance, self.new_name, value)


def _serve_old_names(module: ModuleType) -> None:
    for holder, class_name, new_name, old_name in _MEMBERS:
        if holder == module.__name__:
            setattr(getattr(module, class_name), old_name, _OldMember(new_name))
    if module.__name__ not in _OLD_MODULES:
        return
    lazy_export = vars(module).get("__getattr__")

    def look_up(name: str) -> Any:
        if lazy_export and name in vars(module)["__all__"]:
            return lazy_export(name)
        place, new_name = _new_place(module.__name__.removeprefix("vlp."), name)
        is_unmoved = (place, new_name) == (module.__name__, name)
        # `from package import submodule` asks for an attribute first, and must be told no.
        if is_unmoved or name.startswith("__") or _is_submodule(module, name):
            raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(place), new_name)

    vars(module)["__getattr__"] = look_up


def _is_submodule(package: ModuleType, name: str) -> bool:
    full_name, path = f"{package.__name__}.{name}", vars(package).get("__path__")
    return full_name in _OLD_MODULES or bool(path and PathFinder.find_spec(full_name, path))


class _SourceLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        _serve_old_names(module)


class _Finder:
    """An import hook that answers only for the table's modules, and loads their stand-ins."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in _SERVED:
            return None
        spec = PathFinder.find_spec(name, path)
        # A folder with nothing but stale bytecode in it is found too, and has no origin.
        if spec and spec.origin:
            if isinstance(spec.loader, SourceFileLoader):
                spec.loader = _SourceLoader(name, spec.origin)
            return spec
        is_package = any(old.startswith(f"{name}.") for old in _OLD_MODULES)
        return ModuleSpec(name, self, is_package=is_package)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        _serve_old_names(module)
        if not hasattr(module, "__path__"):  # `from module import *` reads this list.
            old = module.__name__.removeprefix("vlp.")
            names = set(dir(importlib.import_module(f"vlp.{MOVED[old]}")))
            names |= {row.partition(":")[2] for row in MOVED if row.startswith(f"{old}:")}
            vars(module)["__all__"] = [n for n in sorted(names) if n[0] != "_" and "." not in n]


def install() -> None:
    """Add the import hook. `import vlp` does this."""
    sys.meta_path.insert(0, _Finder())
    for name in _SERVED & sys.modules.keys():
        _serve_old_names(sys.modules[name])
