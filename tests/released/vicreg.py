"""VICReg: two views agree, while each feature keeps its variance and is unlike the others."""

import torch
from torch import Tensor

from vlp.data.batch import Batch
from vlp.models.projectors import mlp
from vlp.objectives.base import Context, ObjectiveSettings, Output, Term
from vlp.objectives.shared.image_only import ImageOnly, asymmetric


class VicRegSettings(ObjectiveSettings):
    width: int = 256
    weights: tuple[float, float, float] = (25.0, 25.0, 1.0)


class VicReg(ImageOnly):
    Settings = VicRegSettings
    views = asymmetric()  # BYOL's two crops and their colours
    least_batch = 2

    def __init__(self, settings: VicRegSettings, context: Context) -> None:
        super().__init__(settings, context)
        layers = [self.network.image.width, settings.width, settings.width]
        self.projector = mlp(layers, activation="gelu")

    def forward(self, batch: Batch) -> Output:
        first, second = self.network.image(torch.cat(batch.views)).float().chunk(2)
        return Output(terms={}, features={"a": first, "b": second}, statistics={}, watched=first)

    def batch_loss(self, features: dict[str, Tensor], own: slice) -> dict[str, Term]:
        a, b = self.projector(features["a"]), self.projector(features["b"])
        covariances = torch.stack([a.T.cov(), b.T.cov()])
        variances = covariances.diagonal(dim1=1, dim2=2)
        losses = {
            "invariance": (a - b).square().mean(),
            "variance": (1 - (variances + 1e-4).sqrt()).relu().mean(),
            "covariance": (covariances - variances.diag_embed()).square().sum() / a.shape[1],
        }
        rows, weighted = len(a[own]), zip(losses.items(), self.settings.weights, strict=True)
        return {name: Term(weight * loss * rows, rows) for (name, loss), weight in weighted}
