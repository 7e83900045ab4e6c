"""Average gradients over the ranks, a bucket at a time, while the backward pass goes on."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from vlp import ranks

BUCKET_BYTES = 25 * 2**20


class Reducer:
    """Every rank sends the buckets in one order, whichever parameters its own samples reached."""

    def __init__(self, module: nn.Module, parameters: list[nn.Parameter]) -> None:
        # BatchNorm's backward pass has collectives too, and ranks must agree on the order of all.
        self.overlaps = not any(isinstance(m, _BatchNorm) and m.training for m in module.modules())
        self.buckets: list[list[nn.Parameter]] = [[]]
        for parameter in reversed(parameters):
            if sum(each.nbytes for each in self.buckets[-1]) >= BUCKET_BYTES:
                self.buckets.append([])
            self.buckets[-1].append(parameter)
        self._ready: set[Tensor] = set()
        self._sent: list[Any] = []

    @contextmanager
    def reducing(self) -> Iterator[None]:
        """Around the step's last backward pass."""
        self._ready, self._sent = set(), []
        with ExitStack() as hooks:
            for bucket in self.buckets if self.overlaps else ():
                for parameter in bucket:
                    hooks.enter_context(parameter.register_post_accumulate_grad_hook(self._arrived))
            yield
        for bucket in self.buckets[len(self._sent) :]:
            self._send(bucket)
        for work in self._sent:
            work.wait()

    def _arrived(self, parameter: Tensor) -> None:
        self._ready.add(parameter)
        for bucket in self.buckets[len(self._sent) :]:
            if not self._ready.issuperset(bucket):
                return
            self._send(bucket)

    def _send(self, bucket: list[nn.Parameter]) -> None:
        parts = [torch.zeros_like(p) if p.grad is None else p.grad for p in bucket]
        flat = torch.cat([part.flatten() for part in parts]).div_(ranks.world())
        for parameter, piece in zip(bucket, flat.split([p.numel() for p in bucket]), strict=True):
            parameter.grad = piece.view(parameter.shape)
        self._sent.append(dist.all_reduce(flat, group=ranks.gradient_group(), async_op=True))
