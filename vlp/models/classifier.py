"""A linear classifier on standardised pooled features."""

import torch
from torch import Tensor, nn

from vlp.settings import Settings

_EPSILON = 1e-6


class ClassifierSpec(Settings):
    classes: list[str]


class Classifier(nn.Module):
    mean: Tensor
    variance: Tensor

    def __init__(self, spec: ClassifierSpec, width: int) -> None:
        super().__init__()
        self.spec, self.linear = spec, nn.Linear(width, len(spec.classes))
        nn.init.trunc_normal_(self.linear.weight, std=0.01)
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("variance", torch.ones(width))

    def forward(self, features: Tensor, moments: tuple[Tensor, Tensor] | None = None) -> Tensor:
        """Logits. `moments` are a batch's mean and variance, in place of the running ones."""
        mean, variance = moments or (self.mean, self.variance)
        return self.linear((features - mean) * (variance + _EPSILON).rsqrt())
