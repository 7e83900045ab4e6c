"""Alignment and uniformity: an image's views come close, and images spread over the sphere."""

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor

from vlp.data.images.colour import Colour
from vlp.losses import two_views
from vlp.objectives.base import Term
from vlp.objectives.shared.image_only import crop
from vlp.objectives.shared.two_views import ProjectorSettings, TwoViews, share_of, widths


class AlignUniformSettings(ProjectorSettings):
    """The keys of `objective` for alignment and uniformity."""

    projector: list[PositiveInt] = widths(128)
    alpha: float = Field(default=2.0, ge=1)
    """The power of the distance between an image's views."""
    t: PositiveFloat = 2.0
    """The sharpness of the uniformity term's Gaussian kernel."""
    uniformity_weight: NonNegativeFloat = 1.0
    """The weight of the uniformity term. The alignment term has weight 1."""


class AlignUniform(TwoViews):
    """This method optimises the two properties that a contrastive loss rewards, each directly.

    Paper: Understanding Contrastive Representation Learning through Alignment and Uniformity on the
    Hypersphere, https://arxiv.org/abs/2005.10242.
    """

    Settings = AlignUniformSettings
    views = (crop(0.08, Colour((0.4, 0.4, 0.4, 0.4), jitter_share=1.0, grey_share=0.2)),) * 2

    def batch_loss(self, features: dict[str, Tensor], own: slice) -> dict[str, Term]:
        """Return this rank's share of the alignment and uniformity terms."""
        settings = self.settings
        z = self.each_view(self.projector, features["student"])
        spread = settings.uniformity_weight * two_views.uniformity(z, settings.t)
        return {
            "alignment": share_of(two_views.alignment(z, settings.alpha), own),
            "uniformity": share_of(spread, own),
        }
