"""ViTDet's attention, which is within windows in most blocks and global in four."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vlp.models.image.encoder import ImageEncoder
from vlp.models.image.readout import first_of

_GLOBAL_BLOCKS = 4


@contextmanager
def windowed(encoder: ImageEncoder, window: int | None) -> Iterator[None]:
    """Make a plain ViT attend within windows inside the block. Any other tower stays as it is.

    On a tower that trains, the windows stay for good, because the backward pass may run a block
    again.
    """
    trunk = encoder.tower.trunk()
    if not (window and trunk and encoder.tower.vit()) or hasattr(encoder, "windows"):
        yield
        return
    windows = _Windows(window, trunk.prefix)
    count = len(trunk.blocks)
    hooks = ExitStack()
    whole = {math.ceil(count * n / _GLOBAL_BLOCKS) for n in range(1, _GLOBAL_BLOCKS + 1)}
    for block in (each for depth, each in enumerate(trunk.blocks, 1) if depth not in whole):
        hooks.enter_context(block.register_forward_pre_hook(windows.split))
        hooks.enter_context(block.register_forward_hook(windows.join, prepend=True))
    if torch.is_grad_enabled() and any(each.requires_grad for each in encoder.parameters()):
        vars(encoder)["windows"] = hooks.pop_all()
    with hooks:
        yield


class _Windows:
    """Each window gets a copy of the class token, and the copies are averaged afterwards."""

    def __init__(self, window: int, prefix: int) -> None:
        self.window = window
        self.prefix = prefix
        self.side = 0

    def split(self, _: nn.Module, arguments: tuple) -> tuple:
        tokens = arguments[0]
        prefix = self.prefix
        side = self.side = math.isqrt(tokens.shape[1] - prefix)
        window = min(self.window, side)
        rest = -side % window
        across = math.ceil(side / window)
        grid = F.pad(tokens[:, prefix:].unflatten(1, (side, side)), (0, 0, 0, rest, 0, rest))
        # Each window holds the whole batch, so that drop-path draws for it as it does for a view.
        grid = grid.view(len(tokens), across, window, across, window, -1).permute(1, 3, 0, 2, 4, 5)
        firsts = tokens[:, :prefix].repeat(across**2, 1, 1)
        return torch.cat([firsts, grid.reshape(len(firsts), window**2, -1)], 1), *arguments[1:]

    def join(self, _: nn.Module, __: Any, output: Any) -> Any:
        parts = first_of(output)
        prefix = self.prefix
        side = self.side
        window = min(self.window, side)
        across = math.ceil(side / window)
        width = parts.shape[2]
        grid: Tensor = parts[:, prefix:].reshape(across, across, -1, window, window, width)
        grid = grid.permute(2, 0, 3, 1, 4, 5).reshape(-1, across * window, across * window, width)
        firsts = parts[:, :prefix].unflatten(0, (across**2, -1)).mean(0)
        tokens = torch.cat([firsts, grid[:, :side, :side].flatten(1, 2)], 1)
        return (tokens, *output[1:]) if isinstance(output, tuple) else tokens
