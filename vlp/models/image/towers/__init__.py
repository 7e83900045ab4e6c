"""One adapter for each library of image towers. A library is imported when it is first used."""

import importlib

from vlp.models.image.towers.base import Tower

_ADAPTERS = {
    "open_clip": ("from_open_clip", "OpenClipTower"),
    "timm": ("from_timm", "TimmTower"),
    "hf": ("from_transformers", "TransformersTower"),
}
LIBRARIES = tuple(_ADAPTERS)


def tower_class(library: str) -> type[Tower]:
    module, name = _ADAPTERS[library]
    return getattr(importlib.import_module(f"{__name__}.{module}"), name)
