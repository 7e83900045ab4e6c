"""OCL: two disjoint sets of an image's patches pick each other out of the batch."""

import math
from typing import Literal, Self

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, model_validator
from torch import Tensor, nn

from vlp.data.batch import Batch
from vlp.data.images import patch_masks
from vlp.errors import InputError
from vlp.losses import two_views
from vlp.models import patches
from vlp.models.heads.contrastive import Temperature
from vlp.models.projectors import Activation, mlp
from vlp.objectives.base import Context, ObjectiveSettings, Output, Term
from vlp.objectives.shared.image_only import ImageOnly, by_sample, crop
from vlp.objectives.shared.two_views import count


class OclSettings(ObjectiveSettings):
    """The keys of `objective` for OCL."""

    mask_ratio: float = Field(default=0.4, ge=0, lt=1)
    """The fraction of the patches that is in neither set."""
    similarity: Literal["t-sp", "cosine"] = "t-sp"
    """The paper's T-distributed spherical (T-SP) similarity, or the plain cosine."""
    kappa: NonNegativeFloat = 1 / 64
    """T-SP's concentration. The released code has 1/64, and the paper may have 64."""
    temperature: PositiveFloat = 0.07
    """The temperature that divides the similarities, or its start if it is learned."""
    learn_temperature: bool = False
    """Train the temperature too."""
    head_layers: int = 0
    """The depth of an MLP head that is as wide as the tower: 0, 2 or 3."""
    activation: Activation = "relu"
    """The activation in that head."""
    freeze_patch_embedding: bool = False
    """Keep the patch embedding at its initial weights, as MoCo v3 does."""
    group: int | None = Field(default=None, ge=2)
    """Take negatives from groups of this many samples. The default is the whole global batch."""

    @model_validator(mode="after")
    def _known_head(self) -> Self:
        if self.head_layers not in (0, 2, 3):
            raise ValueError("head_layers must be 0, 2 or 3")
        return self


class Ocl(ImageOnly):
    """Occlusion-based Contrastive Learning (OCL) makes its two views by masking one crop.

    Paper: One Leaf Reveals the Season, https://arxiv.org/abs/2411.09858.
    """

    Settings = OclSettings
    views = (crop(0.2),)
    least_batch = 2

    def __init__(self, settings: OclSettings, context: Context) -> None:
        super().__init__(settings, context)
        self.start_like_mae(train_positions=False)
        if settings.freeze_patch_embedding:
            self.freeze_patch_embedding()
        encoder = self.network.image
        self.set_size = int(encoder.cells * (1 - settings.mask_ratio) + 1e-9) // 2
        if not self.set_size:
            raise InputError(
                f"objective.mask_ratio leaves under 2 of the {encoder.cells} patches. Lower it."
            )
        layers = [encoder.width] * (settings.head_layers + 1)
        self.projector = mlp(layers, activation=settings.activation)
        self.network.projector = self.projector if settings.head_layers else None
        self.temperature = Temperature(sigmoid=False).requires_grad_(settings.learn_temperature)
        nn.init.constant_(self.temperature.log_scale, -math.log(settings.temperature))

    def forward(self, batch: Batch) -> Output:
        """Encode two disjoint random sets of each image's patches."""
        encoder = self.network.image
        kept = patch_masks.disjoint_sets(
            self.context.uniform("patches", batch, encoder.cells), 2, self.set_size
        )
        halves = by_sample(
            patches.encode_sets(encoder, batch.views[0], self.on_device(kept)).pooled
        )
        return Output({}, {"halves": halves}, {}, halves[:, 0])

    def batch_loss(self, features: dict[str, Tensor], own: slice) -> dict[str, Term]:
        """Return the symmetric cross-entropy of matching each set with the image's other set."""
        settings = self.settings
        scale, _ = self.temperature()
        z = torch.stack([self.projector(half) for half in features["halves"].unbind(1)], 1)
        kappa = settings.kappa if settings.similarity == "t-sp" else None
        loss = two_views.ocl_loss(z, scale, kappa, own, settings.group)
        return {"contrastive": Term(loss, count(own))}
