"""The heads that image-only methods put on a tower."""

from itertools import pairwise
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

LastNorm = Literal["none", "affine", "plain"]
Activation = Literal["relu", "gelu"]


def mlp(
    widths: list[int],
    batch_norm: bool = True,
    last_norm: LastNorm = "none",
    activation: Activation = "relu",
) -> nn.Sequential:
    """Linear layers through `widths`, with BatchNorm and the activation between them."""
    layers: list[nn.Module] = []
    for depth, (before, after) in enumerate(pairwise(widths), 2):
        is_last = depth == len(widths)
        normed = last_norm != "none" if is_last else batch_norm
        layers.append(nn.Linear(before, after, bias=not normed))  # BatchNorm would undo a bias
        if normed:
            layers.append(nn.BatchNorm1d(after, affine=not is_last or last_norm == "affine"))
        if not is_last:
            layers.append(nn.ReLU() if activation == "relu" else nn.GELU())
    return nn.Sequential(*layers)


def gelu_mlp(widths: list[int]) -> nn.Sequential:
    """DINO's: GELU between the layers, and no BatchNorm."""
    layers: list[nn.Module] = []
    for before, after in pairwise(widths):
        layers += [linear := nn.Linear(before, after), nn.GELU()]
        nn.init.trunc_normal_(linear.weight, std=0.02)
        nn.init.zeros_(linear.bias)
    return nn.Sequential(*layers[:-1])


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
