"""SimCLR: each view picks the other view of its image out of the batch."""

from collections.abc import Sequence

from pydantic import PositiveFloat, PositiveInt
from torch import Tensor

from vlp.data.views import RandomView
from vlp.losses import two_views
from vlp.objectives.base import Context, Statistic, Term
from vlp.objectives.shared.image_only import SIMCLR_VIEWS, asymmetric
from vlp.objectives.shared.two_views import ProjectorSettings, TwoViews, count, widths


class SimClrSettings(ProjectorSettings):
    """The keys of `objective` for SimCLR and DCL."""

    projector: list[PositiveInt] = widths(2048, 128)
    temperature: PositiveFloat = 0.1
    """The temperature that divides the cosines."""
    asymmetric_views: bool = False
    """Use BYOL's two views, of which one may be solarised, in place of SimCLR's."""


class SimClr(TwoViews):
    """SimCLR trains with the InfoNCE loss on two augmented views of each image.

    Paper: A Simple Framework for Contrastive Learning of Visual Representations,
    https://arxiv.org/abs/2002.05709.
    """

    Settings = SimClrSettings
    views = SIMCLR_VIEWS
    decoupled = False

    def __init__(self, settings: SimClrSettings, context: Context) -> None:
        super().__init__(settings, context, last_norm="affine")

    def published_views(self) -> Sequence[RandomView]:
        """Return SimCLR's views, or BYOL's."""
        return asymmetric() if self.settings.asymmetric_views else self.views

    def weights(self, z: Tensor) -> Tensor | None:
        """Return a weight for each positive pair, or None to weigh them alike."""
        return None

    def batch_loss(self, features: dict[str, Tensor], own: slice) -> dict[str, Term]:
        """Return the contrastive loss, and for the log the coupling factor that DCL removes."""
        z = self.each_view(self.projector, features["student"])
        loss, couplings = two_views.loss_and_couplings(
            z, self.settings.temperature, own, self.decoupled, self.weights(z)
        )
        return {
            "contrastive": Term(loss, count(own)),
            "coupling": Statistic(couplings.sum() / 2, count(own)),
            "coupling_squared": Statistic(couplings.square().sum() / 2, count(own)),
        }
