"""Follow how much memory tensors hold. It works on any device, and on fake tensors."""

import math
import weakref
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class PeakTracker(TorchDispatchMode):
    """A context that finds the most bytes that the tensors made inside it hold at one time.

    Past `limit` it raises as a GPU's allocator would, since on a CPU the kernel would kill the
    process.
    """

    def __init__(self, limit: float = math.inf) -> None:
        super().__init__()
        self.limit = limit
        self.live = 0
        self.peak = 0

    def __torch_dispatch__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **(kwargs or {}))
        if made := _storages(result):
            # A view, or a result in place, has the storage of an input.
            for key in made.keys() - _storages((args, kwargs)).keys():
                size = made[key].nbytes()
                self.live += size
                weakref.finalize(made[key], self._free, size).atexit = False
            self.peak = max(self.peak, self.live)
            if self.live > self.limit:
                raise torch.OutOfMemoryError(f"The tensors need over {self.limit:,.0f} bytes.")
        return result

    def _free(self, size: int) -> None:
        self.live -= size


def _storages(tree: Any) -> dict[int, torch.UntypedStorage]:
    dense = (t for t in tree_leaves(tree) if isinstance(t, Tensor) and t.layout == torch.strided)
    return {id(storage): storage for storage in (tensor.untyped_storage() for tensor in dense)}
