"""State that follows the student: an EMA teacher, a centre of its scores and a queue of keys."""

from copy import deepcopy
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from vlp import distributed
from vlp.objectives.base import EditWeights, Term

_CENTRE_MOMENTUM = 0.9
_SINKHORN_ROUNDS = 3


class Teacher(nn.Module):
    """An exponential moving average (EMA) of student modules, each under its keyword's name."""

    def __init__(self, **students: nn.Module) -> None:
        super().__init__()
        self._students: list[nn.Module] = []  # A plain list keeps them from becoming children.
        self.copy(**students)

    def copy(self, **students: nn.Module) -> None:
        """Add a frozen copy of each of these modules."""
        for name, student in students.items():
            self.add_module(name, deepcopy(student).requires_grad_(False))
            self._students.append(student)

    def __getattr__(self, name: str) -> Any:
        return super().__getattr__(name)

    def train(self, mode: bool = True) -> Self:
        """Keep dropout and drop-path off. BatchNorm uses batch statistics, as in the student."""
        super().train(False)
        for layer in self.modules():
            if isinstance(layer, _BatchNorm):
                layer.training = mode
        return self

    def follow(self, momentum: float, edit: EditWeights) -> None:
        """Set each weight to momentum x itself + (1 - momentum) x the student's."""
        averages = list(self.parameters())
        latest = [parameter for student in self._students for parameter in student.parameters()]
        with edit(averages, read=latest):
            torch._foreach_lerp_([p.data for p in averages], [p.data for p in latest], 1 - momentum)


class Centre(nn.Module):
    """DINO subtracts this centre from the teacher's scores, so that no prototype dominates."""

    value: Tensor

    def __init__(self, *shape: int) -> None:
        super().__init__()
        self.register_buffer("value", torch.zeros(shape))

    def forward(self, scores: Tensor, temperature: float) -> Tensor:
        """Return the teacher's centred and sharpened distribution."""
        return ((scores - self.value) / temperature).softmax(-1)

    def follow(self, mean: Tensor) -> None:
        """Move the centre towards this step's mean scores."""
        self.value.lerp_(mean, 1 - _CENTRE_MOMENTUM)

    def balance(self, parts: list[Tensor], temperature: float) -> None:
        """Set the centre by Sinkhorn-Knopp on all ranks' (rows, prototypes) cosines.

        Sinkhorn's result is each row's softmax after one factor for each prototype, and a centre
        can express those factors.
        """
        kernel = ((torch.cat(parts) - 1) / temperature).exp_()
        by_row = kernel.new_ones(len(kernel))
        for _ in range(_SINKHORN_ROUNDS):
            totals = distributed.all_reduce_sum(by_row @ kernel).clamp_min(1e-30)
            by_row = 1 / (kernel @ (1 / totals)).clamp_min(1e-30)
        self.value.copy_(temperature * (totals.log() - totals.log().mean()))


def mean_row(values: Tensor) -> Term:
    """Return the mean over all axes but the last, as a statistic."""
    return Term(values.flatten(0, -2).sum(0), values[..., 0].numel())


class Queue(nn.Module):
    """MoCo's first-in, first-out queue of unit keys. It starts with random ones."""

    keys: Tensor
    oldest: Tensor

    def __init__(self, length: int, width: int) -> None:
        super().__init__()
        self.register_buffer("keys", F.normalize(torch.randn(length, width), dim=1))
        self.register_buffer("oldest", torch.zeros((), dtype=torch.int64))

    def push(self, keys: Tensor) -> None:
        """Replace the oldest keys with these."""
        places = self.oldest + torch.arange(len(keys), device=keys.device)
        self.keys.index_copy_(0, places % len(self.keys), keys)
        self.oldest.add_(len(keys)).remainder_(len(self.keys))
