"""The registry of training methods. A new method needs a file, a line here and a tiny recipe."""

import importlib
from typing import TYPE_CHECKING, Any

from vlp.config.settings import validated
from vlp.errors import InputError, did_you_mean
from vlp.objectives.base import Objective, ObjectiveSettings
from vlp.utils.lazy import lazy_exports

if TYPE_CHECKING:
    from vlp.objectives.superclass_loss import SuperClassLoss

__all__ = [
    "OBJECTIVES",
    "Objective",
    "ObjectiveSettings",
    "SuperClassLoss",
    "objective_class",
    "objective_settings",
]
__getattr__ = lazy_exports(__name__, SuperClassLoss="superclass_loss")

OBJECTIVES = {
    "superclass": "vlp.objectives.superclass:SuperClass",
    "clip": "vlp.objectives.clip:Clip",
    "siglip": "vlp.objectives.siglip:SigLip",
    "superclip": "vlp.objectives.superclip:SuperClip",
    "cappa": "vlp.objectives.cappa:CapPa",
    "lit": "vlp.objectives.lit:Lit",
    "head": "vlp.objectives.head:Head",
    "frozen_pair": "vlp.objectives.frozen_pair:FrozenPair",
    "distil": "vlp.objectives.distil:Distil",
    "simclr": "vlp.objectives.simclr:SimClr",
    "dcl": "vlp.objectives.dcl:Dcl",
    "dclw": "vlp.objectives.dcl:Dclw",
    "moco": "vlp.objectives.moco:Moco",
    "mocov3": "vlp.objectives.mocov3:MocoV3",
    "align_uniform": "vlp.objectives.align_uniform:AlignUniform",
    "byol": "vlp.objectives.byol:Byol",
    "simsiam": "vlp.objectives.simsiam:SimSiam",
    "barlow": "vlp.objectives.barlow:Barlow",
    "ocl": "vlp.objectives.ocl:Ocl",
    "mae": "vlp.objectives.mae:Mae",
    "dino": "vlp.objectives.dino:Dino",
    "ibot": "vlp.objectives.ibot:Ibot",
    "slotcon": "vlp.objectives.slotcon:SlotCon",
    "slotmim": "vlp.objectives.slotmim:SlotMim",
    "cgssl": "vlp.objectives.cgssl:CgSsl",
    "linear_probe": "vlp.objectives.linear_probe:LinearProbe",
    "finetune": "vlp.objectives.finetune:FineTune",
    "upernet": "vlp.objectives.upernet:UperNet",
    "maskrcnn": "vlp.objectives.maskrcnn:MaskRcnn",
    "llava": "vlp.objectives.llava:Llava",
    "sum": "vlp.objectives.weighted_sum:WeightedSum",
}


def objective_class(name: str) -> type[Objective]:
    """Return the objective with this registered name, or at the import path `module:Class`."""
    module, _, attribute = OBJECTIVES.get(name, name).partition(":")
    if not (module and attribute):
        raise InputError(f"There is no objective '{name}'. {did_you_mean(name, OBJECTIVES)}")
    try:
        objective = getattr(importlib.import_module(module), attribute)
    except (ModuleNotFoundError, AttributeError) as error:
        raise InputError(
            f"Cannot import the objective {name}: {error}. Check PYTHONPATH."
        ) from error
    if not (isinstance(objective, type) and issubclass(objective, Objective)):
        raise InputError(f"{name} is not a subclass of vlp.objectives.base.Objective.")
    return objective


def objective_settings(section: dict[str, Any], prefix: str) -> ObjectiveSettings:
    """Validate a recipe's `objective` section. `prefix` goes before each key in an error."""
    return validated(objective_class(str(section["name"])).Settings, section, prefix)
