"""Import the class of a user's tower or head, but only from a module that the user has named.

A stored model holds `module:Class` as text. Importing a module runs it, so a downloaded folder must
not be able to choose one.
"""

import importlib
from collections.abc import Iterable

from torch import nn

from vlp.errors import InputError, first_line, option

AllowImport = str | Iterable[str]
"""The name of a Python module that may be imported, or several names."""

_LAYERS = "torch.nn"  # These are always allowed, as timm's and open_clip's architectures are.


def is_class_path(name: str) -> bool:
    """Whether `name` has the form `package.module:Class`."""
    module, _, attribute = name.partition(":")
    return all(part.isidentifier() for part in (*module.split("."), attribute))


def module_of(path: str) -> str:
    """Return the part of `module:Class` before the colon."""
    return path.partition(":")[0]


def path_of(kind: type) -> str:
    """Return the `module:Class` under which a class is stored."""
    is_layer = getattr(nn, kind.__name__, None) is kind
    return f"{_LAYERS if is_layer else kind.__module__}:{kind.__qualname__}"


def module_names(allow_import: AllowImport | None) -> list[str]:
    """Return the allowed modules as a list. `module:Class` stands for its module."""
    if allow_import is None:
        return []
    names = list(allow_import) if isinstance(allow_import, Iterable) else [allow_import]
    names = [allow_import] if isinstance(allow_import, str) else names
    if not all(isinstance(name, str) for name in names):
        raise InputError(
            f"{option('allow_import')} takes the names of Python modules, as in "
            f"{option('allow_import', repr('my_tower'))}."
        )
    return [module_of(name) for name in names]


def is_allowed(path: str, allow_import: AllowImport) -> bool:
    """Whether the module of `path` is named exactly. A package does not stand for its modules."""
    return module_of(path) in (_LAYERS, *module_names(allow_import))


def not_allowed(path: str, what: str) -> InputError:
    """Return the error which says that `what`, such as "The model's tower", needs permission."""
    module = module_of(path)
    return InputError(
        f"{what} is the class {path}, and importing the module '{module}' would run its code. "
        f"If you trust that module, add {option('allow_import', repr(module))}."
    )


def import_class(path: str, allow_import: AllowImport, what: str) -> type[nn.Module]:
    """Import the `nn.Module` subclass at `module:Class`, if its module is allowed."""
    if not is_class_path(path):
        raise InputError(f"{what} is {path!r:.200}, which does not have the form module:Class.")
    if not is_allowed(path, allow_import):
        raise not_allowed(path, what)
    module, _, name = path.partition(":")
    try:
        kind = getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError) as error:
        raise InputError(
            f"Cannot import {path}: {first_line(error)}. Check the name, and that the module's "
            "folder is on PYTHONPATH."
        ) from error
    if not (isinstance(kind, type) and issubclass(kind, nn.Module)):
        raise InputError(f"{path} is not a subclass of torch.nn.Module.")
    # Trust in a module does not extend to every class that it imports from other packages.
    if kind.__module__.partition(".")[0] != module.partition(".")[0]:
        raise InputError(f"{path} is only imported there. Name it as {path_of(kind)}.")
    return kind
