"""Keep a GPU busy: small copies that make no host wait, and kernels that need no planning."""

from contextlib import AbstractContextManager

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel


def sent(values: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """A copy from ordinary memory would wait until a GPU has finished all that is queued."""
    tensor = torch.as_tensor(values)
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def attention_of_any_shape() -> AbstractContextManager[object]:
    """For lengths that change with each batch: cuDNN's attention builds a plan for each shape."""
    return sdpa_kernel(
        [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    )
