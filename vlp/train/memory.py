"""How much memory a run needs, from the peak of a forward pass over a few real samples."""

from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import psutil
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from vlp import ranks
from vlp.data.stream import Stream
from vlp.errors import InputError
from vlp.objectives.base import Objective, Step
from vlp.train.layers import Layers
from vlp.train.optimizers import STATE_NAMES
from vlp.train.recipe import Recipe

_TRANSIENT = 1.5  # the backward pass's temporaries and the allocator's waste
_USABLE = 0.85


@dataclass(frozen=True)
class Estimate:
    """Bytes on one rank."""

    fixed: int  # weights, gradients and optimiser state
    per_sample: int
    available: int

    def needed(self, micro_batch_size: int) -> int:
        return self.fixed + self.per_sample * micro_batch_size

    def largest_micro_batch(self) -> int:
        fits = int((_USABLE * self.available - self.fixed) // self.per_sample)
        if fits < 1:
            raise InputError(
                f"One sample needs {self.needed(1) / 1e9:.1f} GB, and a rank has "
                f"{self.available / 1e9:.1f} GB. Raise engine.zero_stage, or set "
                "train.activation_checkpointing=true."
            )
        return fits


def estimate(objective: Objective, layers: Layers, stream: Stream, recipe: Recipe) -> Estimate:
    """Changes no state. Call it before the engine has split the weights."""
    objective.begin(Step(2**40, 2**40, recipe.train.batch_size))  # every phase is under way
    few, more = (_activation_bytes(objective, layers, stream, count) for count in (2, 4))
    sizes = [(p.numel() * p.element_size(), p.requires_grad) for p in objective.parameters()]
    weights, trained = sum(size for size, _ in sizes), sum(size for size, live in sizes if live)
    stage, world = recipe.engine.zero_stage, ranks.world()
    states = len(STATE_NAMES[recipe.optimizer.name]) + (stage > 0)  # ZeRO keeps a master copy
    fixed = (
        weights / (world if stage >= 3 else 1)
        + 2 * trained / (world if stage >= 2 else 1)  # gradients, and the buffer that reduces them
        + states * trained / (world if stage >= 1 else 1)
    )
    per_sample = max(1.0, (more - few) / 2)
    # What does not grow with the batch, such as low-precision copies of the weights.
    fixed += max(0.0, few - 2 * per_sample)
    available = _free_bytes(objective.context.device) + weights
    return Estimate(int(fixed), int(_TRANSIENT * per_sample), available)


def _activation_bytes(objective: Objective, layers: Layers, stream: Stream, count: int) -> int:
    batch = stream.batch(np.arange(count)).to(objective.context.device)
    with (
        layers.forward_pass(batch.positions, final=False),
        layers.on_global_batch(),
        objective.context.autocast(),
        _PeakBytes(objective) as watch,
    ):
        objective(batch)
    return watch.peak


class _PeakBytes(TorchDispatchMode):
    """The most bytes that the tensors made inside it hold at one time, on any device."""

    def __init__(self, objective: Objective) -> None:
        super().__init__()
        self.peak = 0
        self._weights = {p.untyped_storage().data_ptr() for p in objective.parameters()}
        self._live: WeakKeyDictionary[Any, int] = WeakKeyDictionary()

    def __torch_dispatch__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **(kwargs or {}))
        for tensor in result if isinstance(result, tuple | list) else [result]:
            if isinstance(tensor, Tensor):
                storage = tensor.untyped_storage()
                if storage.data_ptr() not in self._weights:
                    self._live[storage] = storage.nbytes()
        self.peak = max(self.peak, sum(self._live.values()))
        return result


def _free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    free = psutil.virtual_memory().available
    try:  # a container's limit, where it is lower than the machine's
        with open("/sys/fs/cgroup/memory.max") as limit:
            free = min(free, int(limit.read()) - psutil.Process().memory_info().rss)
    except (OSError, ValueError):
        pass
    return free // ranks.Place.from_environment().local_world
