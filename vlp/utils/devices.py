"""Work on a device: copies that make no host wait, kernels, precision and random generators."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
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


def pick_precision(name: Literal["auto"] | Precision, device: torch.device) -> Precision:
    """Return the precision that `name` stands for. `auto` is bf16 on a GPU that has it."""
    if name != "auto":
        return name
    has_bf16 = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)
    return "bf16" if has_bf16 else "fp32"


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
