"""The devices that a plan can be made for, and what is assumed of their machines."""

from typing import NamedTuple

import psutil
import torch

from vlp.errors import InputError, did_you_mean
from vlp.train.monitor import flops

GPUS_IN_A_MACHINE = 8
CORES_FOR_A_GPU = 12

# A rank's process with CUDA's libraries loaded, and what each of its forked workers adds.
RANK_HOST_BYTES = 4e9
WORKER_HOST_BYTES = 0.25e9

_MEMORY_GB = {"a100": 80, "h100": 80, "h200": 141}
_CUDA_BYTES = 1.5e9  # for the context, the libraries' workspaces and the compiled kernels
_NCCL_BYTES = 1.5e9
_DEEPSPEED_HOST_BYTES = 0.15e9  # A plan does not import it, so its process does not show this.


class Device(NamedTuple):
    """The memory and the speed of what one rank trains on."""

    is_gpu: bool
    memory: float  # bytes
    reserved: float  # bytes that hold no tensor of the run
    peak: float  # FLOP/s


def device_of(name: str, ranks: int) -> Device:
    """Describe a GPU by its name, or with `cpu` a share of this machine."""
    if name == "cpu":
        libraries = psutil.Process().memory_info().rss + _DEEPSPEED_HOST_BYTES
        peak = flops.peak(torch.device("cpu"), "fp32")
        return Device(False, psutil.virtual_memory().total / ranks, libraries, peak / ranks)
    if name not in _MEMORY_GB:
        raise InputError(
            f"No plan can be made for '{name}'. {did_you_mean(name, [*_MEMORY_GB, 'cpu'])}"
        )
    reserved = _CUDA_BYTES + (_NCCL_BYTES if ranks > 1 else 0)
    return Device(True, _MEMORY_GB[name] * 1e9, reserved, flops.PEAK_TFLOPS[name.upper()] * 1e12)
