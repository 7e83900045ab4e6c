"""BYOL: predict the teacher's projection of the other view."""

from pydantic import PositiveInt
from torch import Tensor

from vlp.losses import two_views
from vlp.objectives.base import Context, Term
from vlp.objectives.shared.image_only import Share, asymmetric
from vlp.objectives.shared.two_views import ProjectorSettings, TwoViews, count, widths


class ByolSettings(ProjectorSettings):
    """The keys of `objective` for BYOL."""

    projector: list[PositiveInt] = widths(4096, 256)
    predictor_width: PositiveInt = 4096
    """The hidden width of the predictor MLP."""
    momentum: Share = 0.99
    """The teacher's EMA momentum at the start. It rises to 1 on a cosine."""


class Byol(TwoViews):
    """BYOL predicts an EMA teacher's projection of the other view, and needs no negatives.

    Paper: Bootstrap Your Own Latent, https://arxiv.org/abs/2006.07733.
    """

    Settings = ByolSettings
    views = asymmetric()

    def __init__(self, settings: ByolSettings, context: Context) -> None:
        super().__init__(settings, context)
        self.add_predictor()
        self.add_teacher()

    def batch_loss(self, features: dict[str, Tensor], own: slice) -> dict[str, Term]:
        """Return 2 - 2 x the cosine of prediction and target, summed over both directions."""
        z = self.each_view(self.projector, features["student"])
        cosines = two_views.crossed_cosines(
            self.each_view(self.predictor, z), self.targets(features)
        )
        return {"prediction": Term((2 - 2 * cosines[own]).sum(), count(own))}
