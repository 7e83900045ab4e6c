"""The heads that image-only methods put on a tower."""

from itertools import pairwise
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vlp.config.settings import Settings

LastNorm = Literal["none", "affine", "plain"]
Activation = Literal["relu", "gelu"]


class ProjectorSpec(Settings):
    widths: list[int]  # of the input, and then of each layer
    batch_norm: bool
    last_norm: LastNorm
    activation: Activation


class Projector(nn.Sequential):
    def __init__(self, spec: ProjectorSpec) -> None:
        super().__init__()
        self.spec = spec
        for depth, (before, after) in enumerate(pairwise(spec.widths), 2):
            is_last = depth == len(spec.widths)
            normed = spec.last_norm != "none" if is_last else spec.batch_norm
            self.append(nn.Linear(before, after, bias=not normed))  # BatchNorm would undo a bias
            if normed:
                self.append(nn.BatchNorm1d(after, affine=not is_last or spec.last_norm == "affine"))
            if not is_last:
                self.append(nn.ReLU() if spec.activation == "relu" else nn.GELU())


def mlp(
    widths: list[int],
    batch_norm: bool = True,
    last_norm: LastNorm = "none",
    activation: Activation = "relu",
) -> Projector:
    """Linear layers through `widths`, with BatchNorm and the activation between them."""
    return Projector(
        ProjectorSpec(
            widths=widths, batch_norm=batch_norm, last_norm=last_norm, activation=activation
        )
    )


def gelu_mlp(widths: list[int]) -> Projector:
    """DINO's: GELU between the layers, and no BatchNorm."""
    projector = mlp(widths, batch_norm=False, activation="gelu")
    for layer in projector:
        if isinstance(layer, nn.Linear):
            nn.init.trunc_normal_(layer.weight, std=0.02)
            nn.init.zeros_(layer.bias)
    return projector


class Prototypes(nn.Module):
    """The cosine of a vector with each of some learned ones."""

    def __init__(self, width: int, count: int, std: float, learns_gain: bool = False) -> None:
        super().__init__()
        self.weight = nn.Parameter(std * torch.randn(count, width))
        self.gain = nn.Parameter(torch.ones(count)) if learns_gain else None

    def forward(self, x: Tensor) -> Tensor:
        scores = (F.normalize(x.float(), dim=-1) @ F.normalize(self.weight, dim=1).T).float()
        return scores if self.gain is None else scores * self.gain


class DinoHead(nn.Module):
    def __init__(self, widths: list[int], prototypes: int, learns_gain: bool = False) -> None:
        super().__init__()
        self.mlp = gelu_mlp(widths)
        # The deviation of the linear layer that DINO normalises.
        self.prototypes = Prototypes(widths[-1], prototypes, (3 * widths[-1]) ** -0.5, learns_gain)

    def forward(self, x: Tensor) -> Tensor:
        return self.prototypes(self.mlp(x))
