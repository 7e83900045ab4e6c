"""The small network that learns on a frozen encoder's features."""

from typing import Annotated

import torch
import torch.nn.functional as F
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from vlp.config.settings import Settings

Rate = Annotated[float, Field(ge=0, le=0.95)]

# A feature that barely varies would otherwise be blown up into noise.
_LEAST_DEVIATION = 0.01


class AdapterSpec(Settings):
    """The size and the dropout of an adapter."""

    width: PositiveInt = 1024
    """The width of its hidden layer."""
    dropout: tuple[Rate, Rate] = (0.3, 0.5)
    """The rates of dropout on the frozen features, and on the hidden layer."""


class SampleDropout(nn.Dropout):
    """Dropout on (batch, width) rows. In a run, each sample's position decides its mask."""


class Standardise(nn.Module):
    """A fixed shift and scale that give each feature a mean of 0 and a deviation of 1."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("deviation", torch.ones(width))

    def fit(self, features: Tensor) -> None:
        """Take the mean and the deviation from some (samples, width) features."""
        deviation, mean = torch.std_mean(features.double(), 0, correction=0)
        self.mean.copy_(mean)
        self.deviation.copy_(deviation.clamp_min(_LEAST_DEVIATION * deviation.mean() + 1e-12))

    def forward(self, features: Tensor) -> Tensor:
        """Return the standardised features."""
        return (features - self.mean) / self.deviation


class Adapter(nn.Module):
    """Standardised features through one hidden layer, and with `out` through a linear map too."""

    def __init__(self, spec: AdapterSpec, width: int, out: int | None = None) -> None:
        super().__init__()
        self.standardise = Standardise(width)
        self.before, self.after = map(SampleDropout, spec.dropout)
        self.hidden = nn.Linear(width, spec.width)
        self.out = nn.Linear(spec.width, out) if out else nn.Identity()

    def forward(self, features: Tensor) -> Tensor:
        """Map (batch, width) features to the hidden layer's width, or to `out`."""
        hidden = F.gelu(self.hidden(self.before(self.standardise(features))))
        return self.out(self.after(hidden))
