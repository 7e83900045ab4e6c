"""Hide some of a ViT's patches or leave them out, whichever library built it."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from vlp.errors import InputError
from vlp.models.image.encoder import ImageEncoder
from vlp.models.image.towers.base import Encoding, Vit


def plain_vit(encoder: ImageEncoder, needed_by: str) -> Vit:
    """Return the parts of a plain ViT, or refuse the tower for the method `needed_by`."""
    if (vit := encoder.tower.vit()) is None:
        raise InputError(
            f"{needed_by} works on the patches of a plain ViT, and "
            f"{encoder.spec.label} is none. Set model.image to one, such as "
            "timm:vit_small_patch16_224."
        )
    if any(type(m).__name__.startswith("PatchDropout") and m.prob for m in encoder.modules()):
        raise InputError(f"{needed_by} needs every patch. Turn off the tower's patch dropout.")
    return vit


def grid_side(encoder: ImageEncoder, needed_by: str) -> int:
    """Return the side of a tower's square map of cells, or refuse one smaller than 2 x 2."""
    side = math.isqrt(encoder.cells)
    if side < 2 or side * side != encoder.cells:
        raise InputError(
            f"{needed_by} needs a map of 2 x 2 cells or more, and at {encoder.spec.size} px the "
            f"tower gives {encoder.cells}. Raise model.image.size."
        )
    return side


class MaskToken(nn.Module):
    """A learned token that replaces hidden patches' embeddings before positions are added."""

    def __init__(self, encoder: ImageEncoder, needed_by: str) -> None:
        super().__init__()
        width = plain_vit(encoder, needed_by).patch_embedding.out_channels
        self.token = nn.Parameter(torch.zeros(width))

    def forward(self, encoder: ImageEncoder, images: Tensor, hidden: Tensor) -> Encoding:
        """Encode images with the patches replaced for which `hidden`, (batch, cells), is true."""

        def hide(_: nn.Module, __: Any, grid: Tensor) -> Tensor:
            chosen = hidden.view(len(grid), *grid.shape[2:], 1)
            last = torch.where(chosen, self.token.to(grid.dtype), grid.permute(0, 2, 3, 1))
            return last.permute(0, 3, 1, 2)

        vit = encoder.tower.vit()
        assert vit is not None
        with vit.patch_embedding.register_forward_hook(hide):
            return encoder.encode(images)


def encode_sets(encoder: ImageEncoder, images: Tensor, kept: Tensor) -> Encoding:
    """Encode each set of patches in `kept`, (sets, batch, size), as an image of its own.

    The result holds the whole batch for the first set, then for the second, and so on.
    """
    vit = encoder.tower.vit()
    assert vit is not None

    def select(_: nn.Module, __: Any, tokens: Tensor) -> Tensor:
        prefix = torch.arange(vit.prefix, device=kept.device).expand(*kept.shape[:2], -1)
        starts = torch.arange(len(tokens), device=kept.device)[:, None] * tokens.shape[1]
        chosen = torch.cat([prefix, kept + vit.prefix], 2) + starts
        rows = tokens.flatten(0, 1).index_select(0, chosen.flatten())
        return rows.view(-1, chosen.shape[2], tokens.shape[2])

    with vit.entry.register_forward_hook(select):
        return encoder.encode(images)


def sin_cos(side: int, width: int) -> Tensor:
    """Return (side x side, width) fixed sine and cosine positions of the column, then the row."""
    if width % 4:
        raise InputError(f"Sin-cos positions need a width that is a multiple of 4, not {width}.")
    frequencies = 10_000 ** (-torch.arange(width // 4) * 4 / width)
    angles = torch.arange(side)[:, None] * frequencies
    line = torch.cat([angles.sin(), angles.cos()], 1)
    return torch.cat([line.repeat(side, 1), line.repeat_interleave(side, 0)], 1)


@torch.no_grad()
def xavier(module: nn.Module) -> None:
    """Give a module's linear and convolutional layers Xavier-uniform weights and zero biases."""
    for layer in module.modules():
        if isinstance(layer, nn.Linear | nn.Conv2d):
            nn.init.xavier_uniform_(layer.weight.view(len(layer.weight), -1))
            if layer.bias is not None:
                layer.bias.zero_()


@torch.no_grad()
def start_like_mae(encoder: ImageEncoder, vit: Vit) -> None:
    """Initialise a ViT as MAE does, with Xavier weights and sine and cosine positions."""
    xavier(encoder)
    for name, parameter in encoder.named_parameters():
        if name.endswith(("cls_token", "class_embedding")):
            parameter.normal_(std=0.02)
    rows, width = vit.positions.shape[-2:]
    # transformers keeps the table of its config's size, and interpolates it to the input's.
    fits = 0 <= rows - encoder.cells <= vit.prefix
    table = sin_cos(math.isqrt(encoder.cells if fits else rows), width)
    vit.positions.zero_()[..., -len(table) :, :] = table
