"""MoCo v3: a predictor picks the teacher's key of the other view out of the batch."""

import torch
import torch.nn.functional as F
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor

from vlp.losses.contrastive import matching_loss
from vlp.objectives.base import Context, Term
from vlp.objectives.shared.image_only import Share, asymmetric
from vlp.objectives.shared.two_views import ProjectorSettings, TwoViews, count, widths


class MocoV3Settings(ProjectorSettings):
    """The keys of `objective` for MoCo v3."""

    projector: list[PositiveInt] = widths(4096, 4096, 256)
    predictor_width: PositiveInt = 4096
    """The hidden width of the predictor MLP."""
    predictor_norm: bool = True
    """End the predictor in BatchNorm. The published predictor for a ResNet does not."""
    temperature: PositiveFloat = 0.2
    """The temperature that divides the cosines."""
    momentum: Share = 0.99
    """The teacher's EMA momentum at the start. It rises to 1 on a cosine."""
    freeze_patch_embedding: bool | None = None
    """Freeze a ViT's patch embedding. By default it is frozen in a plain ViT outside a `sum`."""


class MocoV3(TwoViews):
    """MoCo v3 replaces the queue with the batch, and adds a predictor.

    Paper: An Empirical Study of Training Self-Supervised Vision Transformers,
    https://arxiv.org/abs/2104.02057.
    """

    Settings = MocoV3Settings
    views = asymmetric()

    def __init__(self, settings: MocoV3Settings, context: Context) -> None:
        super().__init__(settings, context, last_norm="plain")
        self.add_predictor("plain" if settings.predictor_norm else "none")
        freezes = settings.freeze_patch_embedding
        if freezes or (freezes is None and not context.shared and self.network.image.tower.vit()):
            self.freeze_patch_embedding()
        self.add_teacher()

    def batch_loss(self, features: dict[str, Tensor], own: slice) -> dict[str, Term]:
        """Return the InfoNCE loss of both directions, scaled by twice the temperature."""
        temperature = self.settings.temperature
        z = self.each_view(self.projector, features["student"])
        queries = F.normalize(self.each_view(self.predictor, z)[own], dim=2) / temperature
        keys = F.normalize(self.targets(features), dim=2)
        right = torch.arange(own.start, own.stop, device=z.device)
        first, second = (matching_loss(queries[:, v], keys[:, 1 - v], right) for v in (0, 1))
        return {"contrastive": Term(2 * temperature * (first + second), count(own))}
