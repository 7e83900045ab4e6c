"""Make a run's steps faster on its device, without changing what they compute."""

from functools import partial

import torch

from vlp.errors import InputError
from vlp.models.image import kernels
from vlp.objectives.base import Objective
from vlp.train.recipe import EngineSettings
from vlp.train.step import toolchain
from vlp.utils import console, host


def compiles(settings: EngineSettings, device: torch.device) -> bool:
    """Whether the run is compiled. `compile=true` is refused where it cannot work."""
    if settings.compile is True and settings.zero_stage == 3:
        raise InputError(
            "ZeRO-3 gathers weights inside each block, which then cannot be compiled. Lower "
            "engine.zero_stage, or set engine.compile=false."
        )
    if not _wants_compiling(settings, device):
        return False
    problem = toolchain.problem(device.type)
    if problem and settings.compile is True:
        raise InputError(
            f"engine.compile=true cannot work here: {problem}. Or set engine.compile=false."
        )
    return problem is None


def _wants_compiling(settings: EngineSettings, device: torch.device) -> bool:
    if settings.compile != "auto":
        return settings.compile
    if device.type != "cuda" or settings.zero_stage == 3:
        return False
    return torch.cuda.get_device_capability(device) >= (8, 0)


def _block_compiler() -> kernels.Tuning:
    """Return `torch.compile`, set up to recompute a checkpointed block by the graph it ran."""
    # Dynamo's LRU cache can pick another graph once a block has met two sizes, so turn it off.
    if set_lru_cache := getattr(torch._C._dynamo.eval_frame, "_set_lru_cache", None):
        set_lru_cache(False)
        host.undo_later(set_lru_cache, True)  # It has no getter, and is on by default.
        return torch.compile
    # torch 2.9 has no such switch. With static shapes, only one graph fits each size.
    return partial(torch.compile, dynamic=False)


def accelerate(objective: Objective, settings: EngineSettings) -> None:
    """Let each module of the objective that has a `tune_kernels` method make itself faster."""
    device = objective.context.device
    compiled = compiles(settings, device)
    if not compiled and _wants_compiling(settings, device):
        console.note(
            f"The run is not compiled, and so is slower: {toolchain.problem(device.type)}."
        )
    tuner = kernels.Tuner(device)
    if compiled:
        tuner = kernels.Tuner(device, torch.compile, _block_compiler())
    for module in objective.modules():
        if tune_kernels := getattr(module, "tune_kernels", None):
            tune_kernels(tuner)
