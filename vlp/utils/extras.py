"""The libraries that only one of vlp's extras installs."""

import importlib
from typing import Any

from vlp.errors import InputError


def imported(module: str, feature: str, extra: str) -> Any:
    """Import a module, or raise an error that says which extra the `feature` needs."""
    library = module.partition(".")[0]
    try:
        importlib.import_module(library)
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(f"{feature} needs {library}. Run: pip install 'vlp[{extra}]'") from error
