"""Move small values to a device without making the host wait for it."""

import numpy as np
import torch
from torch import Tensor


def sent(values: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """A copy from ordinary memory would wait until a GPU has finished all that is queued."""
    tensor = torch.as_tensor(values)
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)
