"""Muon for the matrices inside blocks, and AdamW for the rest, as one optimiser.

torch's Muon takes matrices alone and always works in bf16, which most CPUs have to emulate.
"""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

_QUINTIC = (3.4445, -4.7750, 2.0315)
_ITERATIONS = 5
_MOMENTUM = 0.95
_ADAMW_RMS = 0.2  # Updates get the size of AdamW's, so that both share one rate and one decay.


def orthogonalised(matrices: Tensor) -> Tensor:
    """Bring the singular values of (count, rows, columns) matrices near 1, by Newton-Schulz."""
    a, b, c = _QUINTIC
    is_tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if is_tall else matrices
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp_min(1e-7)
    x = x.bfloat16() if x.is_cuda and torch.cuda.is_bf16_supported(False) else x
    for _ in range(_ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.mT if is_tall else x


class Muon(torch.optim.AdamW):
    """AdamW, in which the groups marked `orthogonal` get Muon's update.

    Those groups keep their momentum as `exp_avg`.
    """

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            alike = defaultdict(list)
            for weight in group["params"] if group["orthogonal"] else ():
                alike[len(weight), weight[0].numel()].append(weight)
            for shape, weights in alike.items():
                looks = torch.stack([self._look_ahead(weight).reshape(shape) for weight in weights])
                rate = group["lr"] * _ADAMW_RMS * max(shape) ** 0.5
                for weight, update in zip(weights, orthogonalised(looks), strict=True):
                    weight.mul_(1 - group["lr"] * group["weight_decay"])
                    weight.sub_(update.reshape(weight.shape), alpha=rate)
                    weight.grad = None  # AdamW then passes over it.
        super().step()

    def _look_ahead(self, weight: Tensor) -> Tensor:
        """Update a weight's momentum, and return Nesterov's direction."""
        assert weight.grad is not None
        momentum = self.state[weight]["exp_avg"].lerp_(weight.grad, 1 - _MOMENTUM)
        return weight.grad.lerp(momentum, _MOMENTUM)
