"""Read four feature maps, from fine to coarse, from a ViT's blocks or a ConvNet's stages."""

import math
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from timm.layers import LayerNorm2d
from torch import Tensor, nn

from vlp.errors import InputError
from vlp.models.image.encoder import ImageEncoder
from vlp.models.image.readout import first_of, outputs_of

_DEPTHS = (1 / 3, 1 / 2, 2 / 3, 1)  # Of 12 blocks, these are 4, 6, 8 and 12.


class Taps:
    """The places at which a tower's maps are read. They are names, so they hold at any size."""

    def __init__(self, encoder: ImageEncoder, last_only: bool = False) -> None:
        """With `last_only`, a ViT gives its last map four times."""
        tower = encoder.tower
        trunk = tower.trunk()
        blank = torch.zeros(1, 3, encoder.spec.size, encoder.spec.size)
        was_training = tower.training
        self.prefix = trunk.prefix if trunk else 0
        with torch.no_grad():
            if trunk:
                names = {module: name for name, module in tower.named_modules()}
                depths = [math.ceil(share * len(trunk.blocks)) for share in _DEPTHS]
                depths = [1, 2, 3, 4] if len(trunk.blocks) == 4 else depths  # They may be stages.
                self.names = [names[trunk.blocks[depth - 1]] for depth in depths]
            else:
                self.names = _stages(tower.eval(), blank, math.isqrt(encoder.cells))
            if len(self.names) < len(_DEPTHS):
                raise InputError(
                    f"{encoder.spec.name} gives under four sizes of map at {encoder.spec.size} px. "
                    "Raise model.image.size, or use a ViT."
                )
            shapes = [each.shape for each in self._read(tower.eval(), blank)]
        tower.train(was_training)
        self.is_flat = len({shape[2] for shape in shapes}) == 1
        self.widths = [shape[1] for shape in shapes]
        if self.is_flat and last_only:
            self.names = self.names[-1:] * len(_DEPTHS)

    def __call__(self, encoder: ImageEncoder, images: Tensor) -> list[Tensor]:
        """Return four (batch, width, side, side) maps, each of which covers the whole image."""
        pixels = encoder.normalised(images)
        if (vit := encoder.tower.vit()) and pixels.shape[2] % (
            patch := vit.patch_embedding.stride[0]
        ):
            # The tower would drop the rest, and its map would lie askew.
            pixels = F.interpolate(pixels, round(pixels.shape[2] / patch) * patch, mode="bilinear")
        return self._read(encoder.tower, pixels)

    def _read(self, tower: nn.Module, pixels: Tensor) -> list[Tensor]:
        distinct = list(dict.fromkeys(self.names))
        with outputs_of([tower.get_submodule(name) for name in distinct]) as outputs:
            pooled = tower(pixels).pooled
        if pooled.requires_grad:
            # ZeRO-3 gathers a module's own parameters when a gradient reaches the module's output.
            outputs[-1] = outputs[-1] + 0 * pooled.sum()
        return [self._as_map(outputs[distinct.index(name)]) for name in self.names]

    def _as_map(self, output: Tensor) -> Tensor:
        if output.ndim == 3:
            side = math.isqrt(output.shape[1] - self.prefix)
            return output[:, self.prefix :].mT.unflatten(2, (side, side))
        return output if output.shape[2] == output.shape[3] else output.permute(0, 3, 1, 2)


def _stages(tower: nn.Module, blank: Tensor, coarsest: int) -> list[str]:
    """Name the largest module whose output has each of the four coarsest sizes."""
    best: dict[int, tuple[int, str]] = {}

    def note(name: str, module: nn.Module, _: Any, output: Any) -> None:
        output = first_of(output)
        if isinstance(output, Tensor) and output.ndim == 4 and len(output) == 1:
            side = output.shape[2]
            weight = sum(each.numel() for each in module.parameters())
            is_square = side in (output.shape[1], output.shape[3])
            if is_square and side >= coarsest and weight > best.get(side, (0, ""))[0]:
                best[side] = weight, name

    with ExitStack() as hooks:
        for name, module in list(tower.named_modules())[1:]:
            hooks.enter_context(module.register_forward_hook(partial(note, name)))
        tower(blank)
    return [_last_part(tower, best[side][1]) for side in sorted(best)[3::-1]]


def _last_part(tower: nn.Module, name: str) -> str:
    """Name a sequence's last part, since timm's checkpointing never calls the sequence itself."""
    while isinstance(module := tower.get_submodule(name), nn.Sequential):
        name += "." + [child for child, _ in module.named_children()][-1]
    return name


class Rescaled(nn.ModuleList):
    """The layers that scale a ViT's four maps by 4, 2, 1 and 1/2. A ConvNet needs none."""

    def __init__(self, taps: Taps, narrows: bool) -> None:
        """With `narrows`, each doubling halves the width, as in ViTDet."""
        super().__init__()
        self.widths = taps.widths
        width = taps.widths[-1]
        if taps.is_flat:
            half, quarter = (width // 2, width // 4) if narrows else (width, width)
            doubled = partial(nn.ConvTranspose2d, kernel_size=2, stride=2)
            twice = doubled(width, half), LayerNorm2d(half), nn.GELU(), doubled(half, quarter)
            halved = nn.MaxPool2d(2, ceil_mode=True)
            self.extend([nn.Sequential(*twice), doubled(width, half), nn.Identity(), halved])
            self.widths = [quarter, half, width, width]

    def forward(self, maps: list[Tensor]) -> list[Tensor]:
        """Turn the four maps of `Taps` into a pyramid."""
        return [layer(each) for layer, each in zip(self, maps, strict=True)] if self else maps
