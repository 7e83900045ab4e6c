"""Work on a device: copies that make no host wait, kernels, precision and random generators."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

Precision = Literal["fp32", "bf16"]


def to_device_async(values: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """Copy values to a device through pinned memory, so that the host does not wait for a GPU."""
    tensor = torch.as_tensor(values)
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def attention_of_any_shape() -> AbstractContextManager[object]:
    """Return a context without cuDNN's attention, which builds a plan for each new length."""
    return sdpa_kernel(
        [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    )


def has_bf16(device: torch.device) -> bool:
    """Whether the device multiplies bf16 in hardware. Emulated, it is slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    is_held_back = torch.backends.cpu.get_cpu_capability() == "AVX2"
    has_instructions = not {"avx512_bf16", "amx_bf16", "bf16"}.isdisjoint(cpu_description())
    return device.type == "cpu" and has_instructions and not is_held_back


@cache
def cpu_description() -> frozenset[str]:
    """Return the words in which Linux describes the processor, such as its maker and its flags."""
    about = Path("/proc/cpuinfo")
    return frozenset(about.read_text().split() if about.exists() else ())


def pick_precision(name: Literal["auto", "fastest"] | Precision, device: torch.device) -> Precision:
    """Return the precision that `name` stands for.

    `fastest` is bf16 on any device that has it, and `auto` only on a GPU.
    """
    if name == "fp32" or name == "bf16":
        return name
    may_narrow = name == "fastest" or device.type == "cuda"
    return "bf16" if may_narrow and has_bf16(device) else "fp32"


def autocast(device: torch.device, precision: Precision) -> AbstractContextManager[object]:
    """Return a context in which a network runs at `precision`, while its weights stay fp32."""
    return torch.autocast(device.type, torch.bfloat16) if precision == "bf16" else nullcontext()


def seed_generators(seed: int) -> None:
    """Seed the CPU's generator and that of the GPU in use, but no other GPU's."""
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(seed)
    elif torch.backends.mps.is_available():
        torch.mps.manual_seed(seed)


@contextmanager
def kept_generators() -> Iterator[None]:
    """Put torch's global generators back after the block, without starting CUDA for it.

    Do not call `torch.manual_seed` inside: it also queues a seed for a CUDA that starts later.
    """
    gpus = torch.cuda.device_count() if torch.cuda.is_initialized() else 0
    with torch.random.fork_rng(devices=range(gpus), device_type="cuda"):
        yield
