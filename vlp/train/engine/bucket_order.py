"""Hand gradients to ZeRO-1 and ZeRO-2 in one order on every rank, and leave none out.

DeepSpeed fills its buckets as gradients arrive, and reduces only those that a pass produces. That
is silently wrong where the last pass misses a parameter, as it misses CLIP's temperature, and
where the samples of two ranks reach different parameters.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn


class BucketOrder:
    """A queue between autograd's hooks and DeepSpeed, which fills and reduces the buckets."""

    def __init__(self, engine: Any, order: Sequence[nn.Parameter], overlaps: bool) -> None:
        """`order` has every trained parameter. Without `overlaps`, all wait for the pass's end."""
        self._zero, self._order, self._overlaps = engine.optimizer, order, overlaps
        groups = enumerate(self._zero.bit16_groups)
        self._groups = {parameter: index for index, group in groups for parameter in group}
        self._arrived: set[nn.Parameter] = set()
        self._released = 0
        self._process: Callable[[nn.Parameter, int], None] = self._zero.process_gradients
        self._finish: Callable[..., None] = engine.allreduce_gradients
        self._zero.process_gradients = self._on_gradient
        engine.allreduce_gradients = self._on_end_of_pass

    @property
    def _pass_reduces(self) -> bool:
        return self._zero.partition_gradients or self._zero.is_gradient_accumulation_boundary()

    def _on_gradient(self, parameter: nn.Parameter, _group: int) -> None:
        if self._overlaps and self._pass_reduces:
            self._arrived.add(parameter)
            while self._released < len(self._order):
                if self._order[self._released] not in self._arrived:
                    break
                self._release_next()

    def _on_end_of_pass(self, *arguments: Any, **options: Any) -> None:
        while self._pass_reduces and self._released < len(self._order):
            self._release_next()
        self._arrived.clear()
        self._released = 0
        self._finish(*arguments, **options)

    @torch.no_grad()
    def _release_next(self) -> None:
        parameter = self._order[self._released]
        self._released += 1
        if parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
        self._process(parameter, self._groups[parameter])
