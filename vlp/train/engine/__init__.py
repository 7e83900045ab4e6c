"""What runs the backward pass and the update: DeepSpeed, or plain PyTorch in one process."""

import importlib.util

import torch

from vlp.errors import InputError
from vlp.train.engine.plain import Engine
from vlp.train.recipe import EngineSettings

__all__ = ["Engine", "choose_engine"]


def choose_engine(settings: EngineSettings, device: torch.device, world: int) -> type[Engine]:
    usable = importlib.util.find_spec("deepspeed") is not None and device.type != "mps"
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
