"""What runs the backward pass and the update: DeepSpeed, or plain PyTorch in one process."""

import importlib.util
import sys

import torch

from vlp.errors import InputError
from vlp.train.engine.plain import Engine
from vlp.train.recipe import EngineSettings

__all__ = ["Engine", "choose_engine"]


def choose_engine(settings: EngineSettings, device: torch.device, world: int) -> type[Engine]:
    """Return the class of the engine that the settings ask for, or refuse what cannot run."""
    usable = _deepspeed_runs_on(device)
    if settings.name == "deepspeed" and not usable:
        raise InputError(
            "DeepSpeed is not installed or not for this device. Set engine.name=torch."
        )
    if usable and settings.name != "torch":
        from vlp.train.engine.deepspeed import DeepSpeedEngine

        return DeepSpeedEngine
    if world > 1 or settings.zero_stage not in (0, "auto") or settings.deepspeed:
        raise InputError(
            "The plain PyTorch engine runs one process without ZeRO. Use engine.name=deepspeed on "
            "Linux, or leave out the launcher, engine.zero_stage and engine.deepspeed."
        )
    return Engine


def _deepspeed_runs_on(device: torch.device) -> bool:
    if device.type == "mps" or importlib.util.find_spec("deepspeed") is None:
        return False
    if "deepspeed" not in sys.modules:
        return True
    from vlp.train.engine.deepspeed import is_set_up_for

    # DeepSpeed serves one kind of device in a process, and an earlier call may have chosen it.
    return is_set_up_for(device)
