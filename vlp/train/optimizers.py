"""Optimisers, their schedule, and the loss scale of fp16."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import torch
from pydantic import Field
from torch import nn

from vlp.settings import Settings

Fraction = Annotated[float, Field(ge=0, lt=1)]

STATE_NAMES = {
    "adamw": ("exp_avg", "exp_avg_sq"),
    "sgd": ("momentum_buffer",),
    "lars": ("momentum_buffer",),
}
TENSOR_BY_TENSOR = ("lars",)


class OptimizerSettings(Settings):
    name: Literal["adamw", "sgd", "lars"] = "adamw"
    lr: float = Field(default=5e-4, gt=0)
    """The peak learning rate, which then follows a cosine to 0."""
    warmup: float = Field(default=0.016, ge=0, le=1)
    """The share of the run over which the learning rate rises."""
    weight_decay: float = Field(default=0.2, ge=0)
    """On tensors of two dimensions or more."""
    betas: tuple[Fraction, Fraction] = (0.9, 0.98)
    eps: float = Field(default=1e-6, gt=0)
    momentum: float = Field(default=0.9, gt=0, lt=1)
    """For `sgd` and `lars`."""
    clip_norm: float | None = Field(default=None, gt=0)
    """Scale the whole gradient down to this norm."""

    def learning_rate(self, step: int, steps: int) -> float:
        """At a step counted from 0."""
        warmup = round(self.warmup * steps)
        if step < warmup:
            return self.lr * (step + 1) / warmup
        return self.lr * (1 + math.cos(math.pi * (step - warmup) / (steps - warmup))) / 2

    def build(self, parameters: Iterable[nn.Parameter]) -> torch.optim.Optimizer:
        trained = [parameter for parameter in parameters if parameter.requires_grad]
        groups: list[dict[str, Any]] = [
            {"params": [p for p in trained if p.ndim >= 2], "weight_decay": self.weight_decay},
            {"params": [p for p in trained if p.ndim < 2], "weight_decay": 0.0},
        ]
        groups = [group for group in groups if group["params"]]
        if self.name == "adamw":
            return torch.optim.AdamW(groups, self.lr, self.betas, self.eps, fused=True)
        if self.name == "sgd":
            return torch.optim.SGD(groups, self.lr, self.momentum)
        return Lars(groups, {"lr": self.lr, "momentum": self.momentum})


class Lars(torch.optim.Optimizer):
    """SGD with momentum, each matrix's gradient first scaled to 0.001 of the matrix's norm."""

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"]:
                update = weight.grad
                if weight.ndim > 1:
                    update = update.add(weight, alpha=group["weight_decay"])
                    size, length = weight.norm(), update.norm()
                    update *= torch.where((size > 0) & (length > 0), 0.001 * size / length, 1.0)
                state = self.state[weight]
                if not state:
                    state["momentum_buffer"] = torch.zeros_like(weight)
                velocity = state["momentum_buffer"].mul_(group["momentum"]).add_(update)
                weight.sub_(velocity, alpha=group["lr"])


@dataclass
class LossScale:
    """fp16's loss scale: halved on an overflow, doubled after 2,000 steps without one."""

    value: float = 1.0
    dynamic: bool = False
    good_steps: int = 0

    def update(self, finite: bool) -> bool:
        """Returns whether the scale can take the blame for a step that was not finite."""
        if not self.dynamic:
            return False
        self.good_steps = self.good_steps + 1 if finite else 0
        if self.good_steps == 2000:
            self.value, self.good_steps = 2 * self.value, 0
        if finite or self.value <= 1:
            return False
        self.value /= 2
        return True
