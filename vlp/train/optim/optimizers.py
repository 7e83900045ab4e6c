"""Optimisers, their schedule, and the loss scale of fp16."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Annotated, Literal, NamedTuple

import torch
from pydantic import Field
from torch import Tensor, nn

from vlp import distributed
from vlp.config.settings import Settings
from vlp.objectives.base import Rate
from vlp.train.optim.muon import Muon
from vlp.utils.schedules import cosine, ramp

Fraction = Annotated[float, Field(ge=0, lt=1)]

STATE_NAMES = {
    "adamw": ("exp_avg", "exp_avg_sq"),
    "muon": ("exp_avg", "exp_avg_sq"),
    "sgd": ("momentum_buffer",),
    "lars": ("momentum_buffer",),
}
_TRUST = 0.001


class Rates(NamedTuple):
    """The learning rate, its peak and the weight decay of one step."""

    lr: float
    peak: float
    weight_decay: float


@dataclass(frozen=True)
class Anchors:
    """The points of a schedule that stay where they are when a run's length changes."""

    warmup_steps: int | None = None
    branch_step: int | None = None  # A branch cools down from this step and this rate.
    branch_lr: float = 0.0


class OptimizerSettings(Settings):
    """The `optimizer` section: the update rule and its schedules."""

    name: Literal["adamw", "muon", "sgd", "lars"] = "adamw"
    """The optimiser. `muon` updates the matrices inside blocks, leaves the rest to AdamW, and
    needs ZeRO stage 0."""
    lr: float = Field(default=5e-4, gt=0)
    """The peak learning rate."""
    lr_scaling: Literal["none", "linear", "sqrt"] = "none"
    """Multiply `lr` by the batch size over 256, or by the root of that."""
    decay: Literal["cosine", "linear", "hold"] = "cosine"
    """How the rate falls after the warm-up. `hold` keeps the peak until the cool-down."""
    cooldown: float = Field(default=0.2, ge=0, le=1)
    """With `hold`: the last share of the run, over which the rate falls in a straight line."""
    final_lr: float = Field(default=0.0, ge=0)
    """The learning rate at which the decay ends."""
    drops: list[Annotated[float, Field(gt=0, lt=1)]] | None = None
    """In place of the decay: the shares of the run at which the rate falls to a tenth."""
    vector_lr: float = Field(default=1.0, gt=0)
    """A factor on the rate of norms and biases."""
    warmup: float = Field(default=0.016, ge=0, le=1)
    """The share of the run over which the learning rate rises."""
    weight_decay: float = Field(default=0.2, ge=0)
    """The weight decay of tensors that have two dimensions or more."""
    final_weight_decay: float | None = Field(default=None, ge=0)
    """If set, the weight decay follows a cosine to this value."""
    betas: tuple[Fraction, Fraction] = (0.9, 0.98)
    """The decay rates of AdamW's first and second moments."""
    eps: float = Field(default=1e-6, gt=0)
    """The constant in AdamW's denominator."""
    momentum: float = Field(default=0.9, gt=0, lt=1)
    """The momentum of `sgd` and `lars`."""
    clip_norm: float | None = Field(default=None, gt=0)
    """Scale the whole gradient down to this norm."""

    def peak(self, batch_size: int) -> float:
        """Return the peak learning rate, after its scaling by the batch size."""
        return (
            self.lr * (batch_size / 256) ** {"none": 0, "linear": 1, "sqrt": 0.5}[self.lr_scaling]
        )

    def first_anchors(self, steps: int) -> Anchors:
        """Return a new run's anchors. A run that holds its rate never warms up again."""
        return Anchors(round(self.warmup * steps)) if self.decay == "hold" else Anchors()

    def learning_rate(
        self, step: int, steps: int, batch_size: int = 256, anchors: Anchors | None = None
    ) -> float:
        """Return the learning rate of a step that is counted from 0."""
        anchors = anchors or Anchors()
        if (first := anchors.branch_step) is not None:
            return self._cooling(anchors.branch_lr, step - first, steps - first)
        peak = self.peak(batch_size)
        warmup = (
            round(self.warmup * steps) if anchors.warmup_steps is None else anchors.warmup_steps
        )
        if step < warmup:
            return peak * (step + 1) / warmup
        if self.drops is not None:
            return peak * 0.1 ** sum(step >= share * steps for share in self.drops)
        if self.decay == "hold":
            first = max(warmup, steps - round(self.cooldown * steps))
            return self._cooling(peak, step - first, steps - first)
        progress = (step - warmup) / max(1, steps - warmup)
        if self.decay == "linear":
            return ramp(peak, self.final_lr, progress, until=1)
        return cosine(peak, self.final_lr, progress)

    def _cooling(self, rate: float, done: int, length: int) -> float:
        return rate if done <= 0 else ramp(rate, self.final_lr, done / length, until=1)

    def rates(
        self, step: int, steps: int, batch_size: int, anchors: Anchors | None = None
    ) -> Rates:
        """Return all scheduled values of a step that is counted from 0."""
        final = self.weight_decay if self.final_weight_decay is None else self.final_weight_decay
        decay = cosine(self.weight_decay, final, step / steps)
        rate = self.learning_rate(step, steps, batch_size, anchors)
        return Rates(rate, self.peak(batch_size), decay)

    def build(
        self, parameters: list[tuple[nn.Parameter, Rate]], orthogonal: Collection[nn.Parameter] = ()
    ) -> torch.optim.Optimizer:
        """Build the optimiser, with a group for each kind of rate.

        LARS is built as SGD, because `lars_updates` turns the gradients into its updates.
        """
        alike: dict[tuple[bool, Rate, bool], list[nn.Parameter]] = {}
        for parameter, rate in parameters:
            if parameter.ndim < 2:
                rate = rate._replace(factor=rate.factor * self.vector_lr)
            decays = parameter.ndim >= 2 and self.name != "lars" and rate.decays
            alike.setdefault((decays, rate, parameter in orthogonal), []).append(parameter)
        groups = [
            {"params": each, "decays": decays, "rate": rate, "orthogonal": by_muon}
            for (decays, rate, by_muon), each in alike.items()
        ]
        if self.name in ("adamw", "muon"):
            kind = Muon if self.name == "muon" else torch.optim.AdamW
            return kind(groups, self.lr, self.betas, self.eps, fused=True)
        return torch.optim.SGD(groups, self.lr, self.momentum)


def apply_rates(optimizer: torch.optim.Optimizer, rates: Rates) -> None:
    """Give each parameter group its learning rate and weight decay for this step."""
    for group in optimizer.param_groups:
        rate = group["rate"]
        group["lr"] = rate.factor * (rates.peak if rate.constant else rates.lr)
        group["weight_decay"] = rates.weight_decay * group["decays"]


def lars_updates(
    weights: list[Tensor],
    gradients: list[Tensor],
    weight_decay: float | list[float],
    sum_on: torch.device | None,
) -> list[Tensor]:
    """Return LARS's updates: each gradient with its decay, scaled to 0.001 of the weight's norm.

    `weight_decay` is one number, or one for each tensor. Where each rank holds a piece of every
    tensor, `sum_on` is the device of their collectives.
    """
    decays = weight_decay if isinstance(weight_decay, list) else [weight_decay] * len(weights)
    updates = [g.add(w, alpha=d) for w, g, d in zip(weights, gradients, decays, strict=True)]
    squares = (
        torch.stack([n.to(sum_on or n.device) for n in torch._foreach_norm(weights + updates)]) ** 2
    )
    sizes, lengths = (distributed.all_reduce_sum(squares) if sum_on else squares).sqrt().chunk(2)
    factors = torch.where((sizes > 0) & (lengths > 0), _TRUST * sizes / lengths, 1.0)
    return [
        update * factor.to(update.device) for update, factor in zip(updates, factors, strict=True)
    ]


@dataclass
class LossScale:
    """fp16's loss scale: halved on an overflow, doubled after 2,000 steps without one."""

    value: float = 1.0
    dynamic: bool = False
    good_steps: int = 0

    def update(self, finite: bool) -> bool:
        """Adjust the scale, and return whether it explains a step that was not finite."""
        if not self.dynamic:
            return False
        self.good_steps = self.good_steps + 1 if finite else 0
        if self.good_steps == 2000:
            self.value, self.good_steps = 2 * self.value, 0
        if finite or self.value <= 1:
            return False
        self.value /= 2
        return True
