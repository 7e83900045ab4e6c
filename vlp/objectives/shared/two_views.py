"""The base of the methods that compare the pooled features of two views.

Their projectors run in `batch_loss`, where BatchNorm sees the global batch in any layout.
"""

from typing import Any

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from vlp.data.batch import Batch
from vlp.models.projectors import Activation, LastNorm, mlp
from vlp.objectives.base import Context, EditWeights, ObjectiveSettings, Output, Step, Term
from vlp.objectives.shared.image_only import ImageOnly, by_sample
from vlp.objectives.shared.teacher import Teacher
from vlp.utils.schedules import cosine


def widths(*default: int) -> Any:
    """A setting that lists the widths of an MLP's layers."""
    return Field(default=list(default), min_length=1, description="The width of each layer.")


class ProjectorSettings(ObjectiveSettings):
    projector: list[PositiveInt]
    activation: Activation = "relu"
    """In the heads. Rounding can switch a ReLU, so with `gelu` two layouts stay closer."""


class TwoViews(ImageOnly):
    least_batch = 2
    teacher: Teacher | None

    def __init__(self, settings: Any, context: Context, last_norm: LastNorm = "none") -> None:
        super().__init__(settings, context)
        layers = [self.network.image.width, *settings.projector]
        self.projector = mlp(layers, last_norm=last_norm, activation=settings.activation)
        self.network.projector, self.teacher = self.projector, None

    def add_predictor(self, last_norm: LastNorm = "none") -> None:
        settings = self.settings
        layers = [settings.projector[-1], settings.predictor_width, settings.projector[-1]]
        self.predictor = mlp(layers, last_norm=last_norm, activation=settings.activation)

    def add_teacher(self) -> None:
        self.teacher = Teacher(image=self.network.image, projector=self.projector)

    def forward(self, batch: Batch) -> Output:
        both = torch.cat(batch.views)
        features = {"student": by_sample(self.network.image(both))}
        if self.teacher:
            features["teacher"] = by_sample(self.teacher.image(both))
        return Output({}, features, {}, features["student"][:, 0])

    def each_view(self, head: nn.Module, x: Tensor) -> Tensor:
        """(batch, 2, width) through a head, with BatchNorm's statistics from one view at a time."""
        with self.context.autocast():
            return torch.stack([head(view) for view in x.unbind(1)], 1).float()

    def targets(self, features: dict[str, Tensor]) -> Tensor:
        assert self.teacher is not None
        return self.each_view(self.teacher.projector, features["teacher"])

    def after_step(self, step: Step, statistics: dict[str, Tensor], edit: EditWeights) -> None:
        if self.teacher:
            self.teacher.follow(cosine(self.settings.momentum, 1.0, step.progress), edit)


def count(own: slice) -> int:
    return own.stop - own.start


def share_of(whole: Tensor, own: slice) -> Term:
    """This rank's part of a loss that only the whole batch has."""
    return Term(whole * count(own), count(own))
