"""The base of the methods that read no caption, and their published views."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any, ClassVar

import numpy as np
from pydantic import Field
from torch import Tensor, nn

from vlp.data.batch import Batch, Inputs
from vlp.data.images import patch_masks
from vlp.data.images.colour import Colour
from vlp.data.views import RandomView
from vlp.models import patches
from vlp.models.network import Network
from vlp.objectives.base import Context, Objective
from vlp.utils import devices

Share = Annotated[float, Field(ge=0, le=1)]

_ANY_SIZE = 224  # The tower's size replaces it.
_SOFT = Colour((0.4, 0.4, 0.2, 0.1), grey_share=0.2)


def crop(least_area: float, colour: Colour | None = None) -> RandomView:
    """Return a random resized crop, with a flip, of at least this fraction of the image's area."""
    return RandomView(_ANY_SIZE, (least_area, 1.0), flip=True, colour=colour or Colour())


def asymmetric(least_area: float = 0.08, overlapping: bool = False) -> tuple[RandomView, ...]:
    """Return BYOL's two views.

    The first is always blurred; the second rarely is, but may be solarised.
    """
    second = crop(least_area, replace(_SOFT, blur_share=0.1, solarise_share=0.2))
    return crop(least_area, replace(_SOFT, blur_share=1.0)), replace(second, overlaps=overlapping)


def local_crop(size: int, area: tuple[float, float]) -> RandomView:
    """Return one of DINO's small crops."""
    return RandomView(size, area, flip=True, colour=replace(_SOFT, blur_share=0.5))


SIMCLR_VIEWS = (crop(0.08, Colour((0.8, 0.8, 0.8, 0.2), grey_share=0.2, blur_share=0.5)),) * 2
MOCO_VIEWS = (crop(0.2, Colour((0.4, 0.4, 0.4, 0.1), grey_share=0.2, blur_share=0.5)),) * 2


class ImageOnly(Objective):
    """The base class of self-supervised methods. A subclass lists its augmentations in `views`."""

    needs_captions = False
    views: ClassVar[Sequence[RandomView]]

    def __init__(self, settings: Any, context: Context) -> None:
        super().__init__(settings, context)
        self.settings = settings
        self.network = Network(encoder := context.image_encoder())
        sized = (replace(view, size=encoder.spec.size) for view in self.published_views())
        self.inputs = Inputs(tuple(map(context.corpus.settings.adjusted, sized)))

    def published_views(self) -> Sequence[RandomView]:
        """Return the views before the recipe's `data` keys change them."""
        return self.views

    def start_like_mae(self, train_positions: bool) -> None:
        """Initialise a new ViT as MAE does, with Xavier weights and sin-cos positions."""
        vit = patches.plain_vit(self.network.image, self.settings.name)
        if self.context.shared:  # Another part of the sum may have copied it for a teacher.
            return
        if not self.context.init_from:
            patches.start_like_mae(self.network.image, vit)
        vit.positions.requires_grad_(train_positions)

    def freeze_patch_embedding(self) -> None:
        """Keep a ViT's patch embedding at its initial weights, as MoCo v3 does."""
        vit = patches.plain_vit(self.network.image, "objective.freeze_patch_embedding")
        vit.patch_embedding.requires_grad_(False)

    def block_masks(
        self, batch: Batch, side: int, ratio: tuple[float, float], share: float = 1.0
    ) -> np.ndarray:
        """Draw (2 x batch, patches) block masks for the first two views.

        A fraction `share` of the views is masked, each at a ratio from the range `ratio`.
        """
        drawn = self.context.uniform("mask", batch, 2 * (2 + patch_masks.BLOCK_DRAWS))
        drawn = np.concatenate(np.split(drawn, 2, axis=1))
        ratios = (ratio[0] + (ratio[1] - ratio[0]) * drawn[:, 0]) * (drawn[:, 1] < share)
        return patch_masks.block_masks(side, ratios, drawn[:, 2:])

    def on_device(self, array: np.ndarray) -> Tensor:
        """Copy an array to the run's device without waiting for it."""
        return devices.to_device_async(array, self.context.device)

    def frozen(self, *modules: nn.Module) -> dict[str, float]:
        """Return the factors with which `before_update` freezes these modules."""
        chosen = {id(parameter) for module in modules for parameter in module.parameters()}
        return {n: 0.0 for n, p in self.named_parameters() if id(p) in chosen and p.requires_grad}


def by_sample(rows: Tensor) -> Tensor:
    """Reshape the rows of view 1 followed by those of view 2 to (batch, 2, ...), in fp32."""
    return rows.unflatten(0, (2, -1)).transpose(0, 1).float()


def clipped(norms: dict[str, float], most: float | None) -> dict[str, float]:
    """Return the factors with which `before_update` clips each gradient's norm to `most`."""
    return {name: most / (norm + 1e-6) for name, norm in norms.items() if most and norm > most}
