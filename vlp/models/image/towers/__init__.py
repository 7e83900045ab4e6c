"""One adapter for each library of image towers. A library is imported when it is first used."""

import importlib

from vlp.models.image.towers.base import Tower

_ADAPTERS = {
    "open_clip": ("from_open_clip", "OpenClipTower"),
    "timm": ("from_timm", "TimmTower"),
    "hf": ("from_transformers", "TransformersTower"),
    "module": ("from_module", "ModuleTower"),
}
LIBRARIES = ("open_clip", "timm", "hf")
"""The prefixes of published names. A class of one's own is named `module:Class` instead."""


def tower_class(library: str) -> type[Tower]:
    """Import and return the adapter for the `library` of an `ImageSpec`."""
    module, name = _ADAPTERS[library]
    return getattr(importlib.import_module(f"{__name__}.{module}"), name)
