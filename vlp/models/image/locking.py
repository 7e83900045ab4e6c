"""Lock all of a tower but its last few groups of layers."""

import re

from torch import nn

from vlp.utils import console

_BLOCK = re.compile(r"(?:^|\.)(?:resblocks|blocks?|layers?|layer\d|h)\.\d+(?:\.\d+)?(?=\.|$)")
_PROJECTION = re.compile(r"(?:^|\.)text_projection|^net\.head\.(?:weight|bias)")


def is_in_block(name: str) -> bool:
    """Whether a parameter's name lies inside a numbered block or layer."""
    return _BLOCK.search(name) is not None


def groups(tower: nn.Module) -> list[list[nn.Parameter]]:
    """Split a tower's parameters into groups, counted from the end as open_clip does.

    The first is the projection, which may be empty. Then come the last block with all that follows
    it, each earlier block, and the stem.
    """
    in_order: list[list[nn.Parameter]] = [[]]
    projection = []
    block = None
    waiting: list[nn.Parameter] = []
    for name, parameter in tower.named_parameters():
        match = _BLOCK.search(name)
        if _PROJECTION.search(name):
            projection.append(parameter)
        elif match is None:  # A parameter between two blocks goes with the second.
            (in_order[0] if block is None else waiting).append(parameter)
        elif name[: match.end()] == block:
            in_order[-1].append(parameter)
        else:
            in_order.append([*waiting, parameter])
            block = name[: match.end()]
            waiting = []
    in_order[-1] += waiting
    return [projection, *reversed(in_order)]


def depths(tower: nn.Module) -> dict[nn.Parameter, int]:
    """Return the number of each parameter's group, for a rate that decays layer by layer."""
    return {parameter: depth for depth, group in enumerate(groups(tower)) for parameter in group}


def lock(tower: nn.Module, unlocked_groups: int | None) -> None:
    """Freeze all of a tower but its last `unlocked_groups` groups. None freezes nothing."""
    if unlocked_groups is None:
        return
    if unlocked_groups >= len(all_groups := groups(tower)):
        console.warn(
            f"A tower has only {len(all_groups)} groups of layers, so none of it is locked."
        )
    for group in all_groups[unlocked_groups:]:
        for parameter in group:
            parameter.requires_grad_(False)


def is_locked(module: nn.Module) -> bool:
    """Whether a module has parameters, and all of them are frozen."""
    trains = [parameter.requires_grad for parameter in module.parameters()]
    return bool(trains) and not any(trains)


def freeze_statistics(tower: nn.Module) -> None:
    """Put locked parts in eval mode, so that they use no dropout and keep their statistics."""
    if is_locked(tower):
        tower.eval()
    else:
        for part in tower.children():
            freeze_statistics(part)
