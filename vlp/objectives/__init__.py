"""The registry of methods. A new one is a file, a line here and a `tiny/` recipe."""

import importlib

from vlp.errors import InputError, nearest
from vlp.objectives.base import Objective

OBJECTIVES = {
    "superclass": "vlp.objectives.superclass:SuperClass",
    "clip": "vlp.objectives.clip:Clip",
    "siglip": "vlp.objectives.siglip:SigLip",
    "superclip": "vlp.objectives.superclip:SuperClip",
    "cappa": "vlp.objectives.cappa:CapPa",
    "lit": "vlp.objectives.lit:Lit",
}


def objective_class(name: str) -> type[Objective]:
    """A registered name, or the import path `module:Class`."""
    module, _, attribute = OBJECTIVES.get(name, name).partition(":")
    if not (module and attribute):
        raise InputError(f"There is no objective '{name}'. {nearest(name, OBJECTIVES)}")
    try:
        found = getattr(importlib.import_module(module), attribute)
    except (ModuleNotFoundError, AttributeError) as error:
        raise InputError(
            f"Cannot import the objective {name}: {error}. Check PYTHONPATH."
        ) from None
    if not (isinstance(found, type) and issubclass(found, Objective)):
        raise InputError(f"{name} is not a subclass of vlp.objectives.base.Objective.")
    return found
