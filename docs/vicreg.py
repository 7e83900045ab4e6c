"""VICReg (Bardes et al., 2022): two views agree, while features keep variance and decorrelate."""

import torch
from torch import Tensor, nn

from vlp.data.batch import Batch
from vlp.objectives.base import Context, ObjectiveSettings, Output, Term
from vlp.objectives.shared.image_only import ImageOnly, asymmetric


class Expander(nn.Sequential):
    """The head, which maps the tower's features to the space in which the loss works."""

    def __init__(self, in_width: int, width: int) -> None:
        super().__init__(
            nn.Linear(in_width, width, bias=False),
            nn.BatchNorm1d(width),
            nn.GELU(),
            nn.Linear(width, width),
        )


class VicRegSettings(ObjectiveSettings):
    """The keys under `objective` in a recipe."""

    width: int = 256
    weights: tuple[float, float, float] = (25.0, 25.0, 1.0)


class VicReg(ImageOnly):
    """The objective. `ImageOnly` builds `self.network` with the recipe's tower."""

    Settings = VicRegSettings
    views = asymmetric()  # These are BYOL's two random crops, with their colour changes.
    least_batch = 2

    def __init__(self, settings: VicRegSettings, context: Context) -> None:
        super().__init__(settings, context)
        in_width = self.network.image.width
        self.expander = self.network.add_head(
            "expander", Expander, in_width=in_width, width=settings.width
        )

    def forward(self, batch: Batch) -> Output:
        """Encode both views of one micro-batch."""
        first, second = self.network.image(torch.cat(batch.views)).float().chunk(2)
        return Output(terms={}, features={"a": first, "b": second}, statistics={}, watched=first)

    def batch_loss(self, features: dict[str, Tensor], own: slice) -> dict[str, Term]:
        """Compute the three losses from the features of the whole batch."""
        a, b = self.expander(features["a"]), self.expander(features["b"])
        covariances = torch.stack([a.T.cov(), b.T.cov()])
        variances = covariances.diagonal(dim1=1, dim2=2)
        losses = {
            "invariance": (a - b).square().mean(),
            "variance": (1 - (variances + 1e-4).sqrt()).relu().mean(),
            "covariance": (covariances - variances.diag_embed()).square().sum() / a.shape[1],
        }
        rows = len(a[own])
        weighted = zip(losses.items(), self.settings.weights, strict=True)
        return {name: Term(weight * loss * rows, rows) for (name, loss), weight in weighted}
