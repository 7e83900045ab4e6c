"""The base of the methods that fine-tune a tower, with layer decay, locking and drop-path."""

import re
from functools import partial
from typing import Any, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator
from timm.layers import DropPath
from torch import nn

from vlp.data.views import RandomView
from vlp.errors import InputError
from vlp.models.image import locking
from vlp.models.image.encoder import ImageEncoder
from vlp.objectives.base import Context, Objective, ObjectiveSettings, Rate
from vlp.utils import console

_NEVER_DECAYED = re.compile(r"pos_embed|position|cls_token|class_embedding|reg(ister)?_token")
_BRANCHES = ("attn", "attention", "self_attn", "mlp")


class TransferSettings(ObjectiveSettings):
    """The keys that all fine-tuning methods have."""

    layer_decay: float = Field(default=0.65, gt=0, le=1)
    """Each block of the tower has this fraction of the next block's learning rate."""
    drop_path: float = Field(default=0.1, ge=0, lt=1)
    """The drop-path rate of the last block. It rises linearly from 0 at the first."""
    unlocked_blocks: PositiveInt | None = None
    """Train only this many blocks at the end of the tower."""


class ScaledSettings(TransferSettings):
    """The keys of the fine-tuning methods that rescale an image before they crop it."""

    scales: tuple[PositiveFloat, PositiveFloat]
    """The smallest and the largest scale."""

    @model_validator(mode="after")
    def _in_order(self) -> Self:
        if self.scales[0] > self.scales[1]:
            raise ValueError("scales must give the smaller first")
        return self


class Transfer(Objective):
    """The base class of methods that fine-tune a tower on labels, masks or boxes."""

    needs_captions = False
    why_not_in_sum = "its labels follow a crop of its own, which leaves no room for other views"

    def __init__(self, settings: TransferSettings, context: Context) -> None:
        super().__init__(settings, context)
        self._rates: dict[nn.Parameter, Rate] = {}

    def tower(self, settings: TransferSettings) -> ImageEncoder:
        """Return the run's tower, with its locks, drop-path and layer-wise rates in place."""
        encoder = self.context.image_encoder()
        locking.lock(encoder, settings.unlocked_blocks and 1 + settings.unlocked_blocks)
        self.drop_paths = nn.ModuleList(_add_drop_paths(encoder, settings.drop_path))
        depths = locking.depths(encoder)
        if max(depths.values()) < 2 and settings.layer_decay < 1:
            console.warn(
                f"vlp finds no blocks in {encoder.spec.name}, so it has one learning rate."
            )
        if trunk := encoder.tower.trunk():
            depths |= dict.fromkeys(trunk.norm.parameters(), 0)
        for name, parameter in encoder.named_parameters():
            decays = not _NEVER_DECAYED.search(name)
            self._rates[parameter] = Rate(settings.layer_decay ** depths[parameter], decays=decays)
        return encoder

    def rate(self, name: str, parameter: nn.Parameter) -> Rate:
        """Return the layer-wise rate for the tower, and the run's rate for a head."""
        return self._rates.get(parameter, Rate())

    def train(self, mode: bool = True) -> Self:
        """Set the mode, but keep the BatchNorm statistics of locked layers fixed."""
        super().train(mode)
        locking.freeze_statistics(self.network.image)
        return self

    def unscaled_view(self, view: RandomView) -> RandomView:
        """Apply the recipe's flip and colours to a view that an annotator will scale itself."""
        if (data := self.context.corpus.settings).crop_area:
            raise InputError("This objective crops by objective.scales. Leave out data.crop_area.")
        return data.adjusted(view)


def _add_drop_paths(encoder: ImageEncoder, last: float) -> list[nn.Module]:
    """Give the tower's blocks drop-path, and return the new layers that it does not hold itself."""
    for module in encoder.modules():
        if type(module).__name__.endswith("DropPath"):  # The tower's own rates are replaced.
            vars(module)["drop_prob"] = 0.0
    if not last:
        return []
    trunk = encoder.tower.trunk()
    blocks = trunk.blocks if trunk else [m for m in encoder.modules() if hasattr(m, "drop_path")]
    added = []
    reached = False
    for depth, block in enumerate(blocks):
        chance = last * depth / max(1, len(blocks) - 1)
        for name, part in block.named_children() if trunk else ():
            if name in _BRANCHES and not locking.is_locked(block):
                added.append(DropPath(chance))
                part.register_forward_hook(partial(_dropped, added[-1]))
        if not trunk:
            block.drop_path = DropPath(chance)
            reached = True
    if not (added or reached):
        console.warn(f"{encoder.spec.name} has no place for objective.drop_path, so it has none.")
    return added


def _dropped(layer: nn.Module, _: nn.Module, __: Any, output: Any) -> Any:
    return (layer(output[0]), *output[1:]) if isinstance(output, tuple) else layer(output)
