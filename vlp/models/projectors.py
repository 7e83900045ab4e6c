"""The MLP projectors and prototype layers that image-only methods put on a tower."""

from itertools import pairwise
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vlp.config.settings import Stored

LastNorm = Literal["none", "affine", "plain"]
Activation = Literal["relu", "gelu"]


class ProjectorSpec(Stored):
    """The architecture of a `Projector`."""

    widths: list[int]  # The input's width comes first, and then each layer's.
    batch_norm: bool
    last_norm: LastNorm
    activation: Activation
    last_bias: bool = True  # A layer that BatchNorm follows has no bias in any case.

    later_keys = ("last_bias",)


class Projector(nn.Sequential):
    """An MLP that maps a tower's features to the space in which a loss compares them."""

    def __init__(self, spec: ProjectorSpec) -> None:
        super().__init__()
        self._built_from = spec
        for depth, (before, after) in enumerate(pairwise(spec.widths), 2):
            is_last = depth == len(spec.widths)
            normed = spec.last_norm != "none" if is_last else spec.batch_norm
            has_bias = not normed and (spec.last_bias or not is_last)  # BatchNorm cancels a bias.
            self.append(nn.Linear(before, after, bias=has_bias))
            if normed:
                self.append(nn.BatchNorm1d(after, affine=not is_last or spec.last_norm == "affine"))
            if not is_last:
                self.append(nn.ReLU() if spec.activation == "relu" else nn.GELU())

    @property
    def spec(self) -> ProjectorSpec:
        """The spec that rebuilds the projector as it is now, with or without its last bias."""
        if len(self) and isinstance(last := self[-1], nn.Linear):
            return self._built_from.model_copy(update={"last_bias": last.bias is not None})
        return self._built_from


def mlp(
    widths: list[int],
    batch_norm: bool = True,
    last_norm: LastNorm = "none",
    activation: Activation = "relu",
) -> Projector:
    """Build linear layers through `widths`, with BatchNorm and the activation between them."""
    return Projector(
        ProjectorSpec(
            widths=widths, batch_norm=batch_norm, last_norm=last_norm, activation=activation
        )
    )


def gelu_mlp(widths: list[int]) -> Projector:
    """Build DINO's MLP, which has GELU between the layers and no BatchNorm."""
    projector = mlp(widths, batch_norm=False, activation="gelu")
    for layer in projector:
        if isinstance(layer, nn.Linear):
            nn.init.trunc_normal_(layer.weight, std=0.02)
            nn.init.zeros_(layer.bias)
    return projector


class Prototypes(nn.Module):
    """A layer that scores a vector by its cosine with each of `count` learned vectors."""

    def __init__(self, width: int, count: int, std: float, learns_gain: bool = False) -> None:
        super().__init__()
        self.weight = nn.Parameter(std * torch.randn(count, width))
        self.gain = nn.Parameter(torch.ones(count)) if learns_gain else None

    def forward(self, x: Tensor) -> Tensor:
        """Map (..., width) vectors to (..., count) float32 scores."""
        scores = (F.normalize(x.float(), dim=-1) @ F.normalize(self.weight, dim=1).T).float()
        return scores if self.gain is None else scores * self.gain


class DinoHead(nn.Module):
    """DINO's head, which is an MLP followed by prototypes."""

    def __init__(self, widths: list[int], prototypes: int, learns_gain: bool = False) -> None:
        super().__init__()
        self.mlp = gelu_mlp(widths)
        # This is the standard deviation of the linear layer that DINO normalises.
        self.prototypes = Prototypes(widths[-1], prototypes, (3 * widths[-1]) ** -0.5, learns_gain)

    def forward(self, x: Tensor) -> Tensor:
        """Map (..., width) features to a score for each prototype."""
        return self.prototypes(self.mlp(x))
