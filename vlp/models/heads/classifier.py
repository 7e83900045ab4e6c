"""A linear classifier on standardised pooled features."""

from typing import Literal

import torch
from torch import Tensor, nn

from vlp.config.settings import Stored

_EPSILON = 1e-6
_FIRST_DEVIATION = {"batch": 0.01, "layer": 2e-5}


class ClassifierSpec(Stored):
    """The class names of a `Classifier`, and the norm before it."""

    classes: list[str]
    norm: Literal["batch", "layer"] = "batch"

    later_keys = ("norm",)


class Classifier(nn.Module):
    """A linear classifier after a probe's batch statistics, or after a LayerNorm in fine-tuning."""

    mean: Tensor
    variance: Tensor

    def __init__(self, spec: ClassifierSpec, width: int) -> None:
        super().__init__()
        self.spec = spec
        self.linear = nn.Linear(width, len(spec.classes))
        nn.init.trunc_normal_(self.linear.weight, std=_FIRST_DEVIATION[spec.norm])
        if spec.norm == "layer":
            self.norm = nn.LayerNorm(width, _EPSILON)
            nn.init.zeros_(self.linear.bias)
        else:
            self.register_buffer("mean", torch.zeros(width))
            self.register_buffer("variance", torch.ones(width))

    def forward(self, features: Tensor, moments: tuple[Tensor, Tensor] | None = None) -> Tensor:
        """Return the logits. `moments`, a batch's mean and variance, replace the running ones."""
        if self.spec.norm == "layer":
            return self.linear(self.norm(features))
        mean, variance = moments or (self.mean, self.variance)
        return self.linear((features - mean) * (variance + _EPSILON).rsqrt())
