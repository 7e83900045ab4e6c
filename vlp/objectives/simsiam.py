"""SimSiam: predict the projection of the other view, which passes no gradient."""

from pydantic import PositiveInt
from torch import Tensor, nn

from vlp.losses import two_views
from vlp.objectives.base import Context, Rate, Term
from vlp.objectives.shared.image_only import MOCO_VIEWS
from vlp.objectives.shared.two_views import ProjectorSettings, TwoViews, count, widths


class SimSiamSettings(ProjectorSettings):
    """The keys of `objective` for SimSiam."""

    projector: list[PositiveInt] = widths(2048, 2048, 2048)
    predictor_width: PositiveInt = 512
    """The hidden width of the predictor MLP."""
    constant_predictor_lr: bool = True
    """Keep the predictor's learning rate at its peak, as published."""


class SimSiam(TwoViews):
    """SimSiam avoids collapse with only a predictor and a stop-gradient.

    Paper: Exploring Simple Siamese Representation Learning, https://arxiv.org/abs/2011.10566.
    """

    Settings = SimSiamSettings
    views = MOCO_VIEWS

    def __init__(self, settings: SimSiamSettings, context: Context) -> None:
        super().__init__(settings, context, last_norm="plain")
        self.add_predictor()

    def rate(self, name: str, parameter: nn.Parameter) -> Rate:
        """Keep the predictor's learning rate constant, if the settings ask for it."""
        return Rate(constant=self.settings.constant_predictor_lr and name.startswith("predictor."))

    def batch_loss(self, features: dict[str, Tensor], own: slice) -> dict[str, Term]:
        """Return the negative cosine of prediction and target, averaged over both directions."""
        z = self.each_view(self.projector, features["student"])
        cosines = two_views.crossed_cosines(self.each_view(self.predictor, z), z)
        return {"prediction": Term(-cosines[own].sum() / 2, count(own))}
