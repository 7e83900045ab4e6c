"""A pool of large CPU matrices, since touching fresh pages costs as much as a matrix product."""

import weakref
from collections import deque

import numpy as np
import torch
from torch import Tensor

# No tensor uses these blocks any more. A step of the fused head frees two, and a text tower one.
_spare: deque[np.ndarray] = deque(maxlen=3)


def large_empty(like: Tensor, rows: int, columns: int) -> Tensor:
    """Return `like.new_empty(rows, columns)`, in recycled memory where that is possible."""
    size = rows * columns
    is_real = type(like) in (Tensor, torch.nn.Parameter)  # A fake tensor needs no memory.
    if not (size and is_real and like.is_cpu and like.dtype == torch.float32):
        return like.new_empty(rows, columns)
    block = _take(size + 16)
    start = -block.ctypes.data % 64 // 4  # BLAS rounds alike only at the same alignment.
    matrix = block[start : start + size].reshape(rows, columns)
    weakref.finalize(matrix, _spare.append, block)  # The tensor's storage holds `matrix`.
    return torch.from_numpy(matrix)


def release() -> None:
    """Free the memory that is waiting to be used again."""
    _spare.clear()


def _take(size: int) -> np.ndarray:
    for _ in range(len(_spare)):
        if len(block := _spare.popleft()) == size:
            return block
        _spare.append(block)
    return np.empty(size, np.float32)  # NumPy asks for huge pages, and torch does not.
