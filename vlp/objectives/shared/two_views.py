"""The base of the methods that compare the pooled features of two views.

Their projectors run in `batch_loss`, so that BatchNorm sees the global batch in any layout.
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
    """Return the field for a projector's layer widths, with these as its default."""
    description = "The width of each layer of the projector MLP."
    return Field(default=list(default), min_length=1, description=description)


class ProjectorSettings(ObjectiveSettings):
    """The keys of the methods that have a projector MLP."""

    projector: list[PositiveInt]
    """The width of each layer of the projector MLP."""
    activation: Activation = "relu"
    """The heads' activation. Rounding can switch a ReLU, so two layouts agree better with
    `gelu`."""


class TwoViews(ImageOnly):
    """The base class of two-view methods. A subclass gives its `views` and its `batch_loss`."""

    least_batch = 2
    teacher: Teacher | None

    def __init__(self, settings: Any, context: Context, last_norm: LastNorm = "none") -> None:
        super().__init__(settings, context)
        layers = [self.network.image.width, *settings.projector]
        self.projector = mlp(layers, last_norm=last_norm, activation=settings.activation)
        self.network.projector = self.projector
        self.teacher = None

    def add_predictor(self, last_norm: LastNorm = "none") -> None:
        """Add `predictor`, a two-layer MLP on the projector's output."""
        settings = self.settings
        layers = [settings.projector[-1], settings.predictor_width, settings.projector[-1]]
        self.predictor = mlp(layers, last_norm=last_norm, activation=settings.activation)

    def add_teacher(self) -> None:
        """Add `teacher`, an EMA of the tower and the projector."""
        self.teacher = Teacher(image=self.network.image, projector=self.projector)

    def forward(self, batch: Batch) -> Output:
        """Encode both views, as the (batch, 2, width) features `student` and any `teacher`."""
        both = torch.cat(batch.views)
        features = {"student": by_sample(self.network.image(both))}
        if self.teacher:
            features["teacher"] = by_sample(self.teacher.image(both))
        return Output({}, features, {}, features["student"][:, 0])

    def each_view(self, head: nn.Module, x: Tensor) -> Tensor:
        """Apply a head to (batch, 2, width) features, with BatchNorm on one view at a time."""
        with self.context.autocast():
            return torch.stack([head(view) for view in x.unbind(1)], 1).float()

    def targets(self, features: dict[str, Tensor]) -> Tensor:
        """Return the teacher's projections of both views."""
        assert self.teacher is not None
        return self.each_view(self.teacher.projector, features["teacher"])

    def after_step(self, step: Step, statistics: dict[str, Tensor], edit: EditWeights) -> None:
        """Update the teacher, if there is one."""
        if self.teacher:
            self.teacher.follow(cosine(self.settings.momentum, 1.0, step.progress), edit)


def count(own: slice) -> int:
    """Return the number of this rank's rows."""
    return own.stop - own.start


def share_of(whole: Tensor, own: slice) -> Term:
    """Return this rank's share of a loss that is defined only for the whole batch."""
    return Term(whole * count(own), count(own))
