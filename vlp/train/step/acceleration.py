"""Make a run's steps faster on its device, without changing what they compute."""

import ctypes
import platform
from functools import partial

import torch

from vlp.errors import InputError
from vlp.models.heads.llava import LlavaModel
from vlp.models.heads.token_head import TokenHead
from vlp.models.image import kernels
from vlp.models.image.encoder import ImageEncoder
from vlp.objectives.base import Objective
from vlp.train.recipe import EngineSettings
from vlp.train.step import toolchain
from vlp.utils import console

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # of glibc's mallopt


def reuse_freed_memory() -> None:
    """glibc gives each large block back to the kernel, and pays a fault for each page next step."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)  # the most that it allows
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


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
    """`torch.compile`, set up so that a checkpointed block is recomputed by the graph it ran."""
    # Dynamo's LRU cache can pick another graph once a block has met two sizes, so turn it off.
    if set_lru_cache := getattr(torch._C._dynamo.eval_frame, "_set_lru_cache", None):
        set_lru_cache(False)
        return torch.compile
    # torch 2.9 has no such switch. With static shapes, only one graph fits each size.
    return partial(torch.compile, dynamic=False)


def _has_matrix(module: torch.nn.Module) -> bool:
    return any(each.ndim == 2 for each in module.parameters())


def accelerate(objective: Objective, settings: EngineSettings) -> None:
    device = objective.context.device
    compiled = compiles(settings, device)
    if not compiled and _wants_compiling(settings, device):
        console.note(
            f"The run is not compiled, and so is slower: {toolchain.problem(device.type)}."
        )
    for module in objective.modules():
        if isinstance(module, ImageEncoder):
            trunk = module.tower.trunk()
            if trunk and compiled:
                kernels.tune_each(trunk.blocks, _block_compiler())
            elif trunk and device.type == "cpu" and kernels.has_onednn():
                # transformers recomputes from inside a block's `forward`, and would miss a wrapper.
                parts = [part for block in trunk.blocks for part in block.children()]
                kernels.tune_each(filter(_has_matrix, parts), kernels.on_onednn)
        elif isinstance(module, LlavaModel) and device.type == "cpu" and kernels.blas_lags():
            layers = [each for each in module.language.modules() if type(each) is torch.nn.Linear]
            kernels.tune_each(layers, kernels.on_onednn)
        elif isinstance(module, TokenHead) and compiled:
            module.softmax = torch.compile(module.softmax)
