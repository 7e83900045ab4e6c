"""Lock all of a tower but its last few groups of layers."""

import re

from torch import nn

from vlp.utils import console

_BLOCK = re.compile(r"(?:^|\.)(?:resblocks|blocks?|layers?|layer\d|h)\.\d+(?:\.\d+)?(?=\.|$)")
_PROJECTION = re.compile(r"(?:^|\.)text_projection|^net\.head\.(?:weight|bias)")


def is_in_block(name: str) -> bool:
    return _BLOCK.search(name) is not None


def groups(tower: nn.Module) -> list[list[nn.Parameter]]:
    """From the end, as open_clip counts: the projection, which may be empty; the last block with
    all that follows it; each earlier block; and the stem."""
    found: list[list[nn.Parameter]] = [[]]
    projection, block = [], None
    waiting: list[nn.Parameter] = []
    for name, parameter in tower.named_parameters():
        match = _BLOCK.search(name)
        if _PROJECTION.search(name):
            projection.append(parameter)
        elif match is None:  # between two blocks, it goes with the second
            (found[0] if block is None else waiting).append(parameter)
        elif name[: match.end()] == block:
            found[-1].append(parameter)
        else:
            found.append([*waiting, parameter])
            block, waiting = name[: match.end()], []
    found[-1] += waiting
    return [projection, *reversed(found)]


def lock(tower: nn.Module, unlocked_groups: int | None) -> None:
    if unlocked_groups is None:
        return
    if unlocked_groups >= len(found := groups(tower)):
        console.warn(f"A tower has only {len(found)} groups of layers, so none of it is locked.")
    for group in found[unlocked_groups:]:
        for parameter in group:
            parameter.requires_grad_(False)


def is_locked(module: nn.Module) -> bool:
    trains = [parameter.requires_grad for parameter in module.parameters()]
    return bool(trains) and not any(trains)


def freeze_statistics(tower: nn.Module) -> None:
    """Locked parts have no dropout, and their BatchNorm keeps its statistics."""
    if is_locked(tower):
        tower.eval()
    else:
        for part in tower.children():
            freeze_statistics(part)
