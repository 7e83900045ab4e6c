"""Make a run's steps faster on its device, without changing what they compute."""

import ctypes
import importlib.util
import os
import platform
import shutil

import torch

from vlp.errors import InputError
from vlp.models import kernels
from vlp.models.assistant import Assistant
from vlp.models.image import ImageEncoder
from vlp.models.token_head import TokenHead
from vlp.objectives.base import Objective
from vlp.train.recipe import EngineSettings

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # of glibc's mallopt


def reuse_freed_memory() -> None:
    """glibc gives each large block back to the kernel, and pays a fault for each page next step."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)  # the most that it allows
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def compiles(settings: EngineSettings, device: torch.device) -> bool:
    if settings.compile is True and settings.zero_stage == 3:
        raise InputError(
            "ZeRO-3 gathers weights inside each block, which then cannot be compiled. Lower "
            "engine.zero_stage, or set engine.compile=false."
        )
    if settings.compile != "auto":
        return settings.compile
    if device.type != "cuda" or settings.zero_stage == 3 or not importlib.util.find_spec("triton"):
        return False
    return torch.cuda.get_device_capability(device) >= (8, 0) and _has_c_compiler()


def _has_c_compiler() -> bool:
    """Triton builds its launchers with one."""
    return any(map(shutil.which, (os.environ.get("CC", "gcc"), "clang")))


def _has_matrix(module: torch.nn.Module) -> bool:
    return any(each.ndim == 2 for each in module.parameters())


def tune(objective: Objective, settings: EngineSettings) -> None:
    device = objective.context.device
    compiled = compiles(settings, device)
    if compiled:
        # Or a block that has met two sizes could be recomputed by another graph than it first ran.
        torch._C._dynamo.eval_frame._set_lru_cache(False)  # type: ignore[attr-defined]
    for module in objective.modules():
        if isinstance(module, ImageEncoder):
            trunk = module.tower.trunk()
            if trunk and compiled:
                kernels.tune_each(trunk.blocks, torch.compile)
            elif trunk and device.type == "cpu" and kernels.has_onednn():
                # transformers recomputes from inside a block's `forward`, and would miss a wrapper.
                parts = [part for block in trunk.blocks for part in block.children()]
                kernels.tune_each(filter(_has_matrix, parts), kernels.on_onednn)
        elif isinstance(module, Assistant) and device.type == "cpu" and kernels.blas_lags():
            layers = [each for each in module.language.modules() if type(each) is torch.nn.Linear]
            kernels.tune_each(layers, kernels.on_onednn)
        elif isinstance(module, TokenHead) and compiled:
            module.softmax = torch.compile(module.softmax)
