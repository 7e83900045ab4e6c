"""Barlow Twins (Zbontar et al., 2021), which reduces the redundancy between features."""

from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor

from vlp.losses import two_views
from vlp.objectives.base import Context, Term
from vlp.objectives.shared.image_only import asymmetric
from vlp.objectives.shared.two_views import ProjectorSettings, TwoViews, share_of, widths


class BarlowSettings(ProjectorSettings):
    """The keys of `objective` for Barlow Twins."""

    projector: list[PositiveInt] = widths(8192, 8192, 8192)
    off_diagonal: NonNegativeFloat = 0.005
    """The weight of the correlations between different features."""


class Barlow(TwoViews):
    """Barlow Twins pushes the cross-correlation of two views' projections to the identity.

    Paper: Barlow Twins, https://arxiv.org/abs/2103.03230.
    """

    Settings = BarlowSettings
    views = asymmetric()

    def __init__(self, settings: BarlowSettings, context: Context) -> None:
        super().__init__(settings, context)
        # The loss subtracts each feature's mean, so a last bias would get no gradient.
        self.projector[-1].register_parameter("bias", None)

    def batch_loss(self, features: dict[str, Tensor], own: slice) -> dict[str, Term]:
        """Return this rank's share of the redundancy loss over the global batch."""
        z = self.each_view(self.projector, features["student"])
        return {"redundancy": share_of(two_views.barlow_loss(z, self.settings.off_diagonal), own)}
