"""DINO: from any crop, predict the teacher's distribution for the other global crops."""

import torch
from pydantic import Field, NonNegativeInt, PositiveInt
from torch import Tensor

from vlp.data.batch import Batch, Inputs
from vlp.losses.distillation import multi_crop_loss
from vlp.models.projectors import DinoHead
from vlp.objectives.base import Context, Output, Step, Term
from vlp.objectives.shared.image_only import asymmetric, local_crop
from vlp.objectives.shared.self_distillation import (
    DistillationSettings,
    SelfDistillation,
    ShareRange,
)
from vlp.objectives.shared.teacher import Centre, mean_row
from vlp.objectives.shared.two_views import widths


class DinoSettings(DistillationSettings):
    """The keys of `objective` for DINO."""

    projector: list[PositiveInt] = widths(2048, 2048, 256)
    prototypes: int = Field(default=65_536, ge=2)
    """The number of prototypes, which is the width of the head's output."""
    learn_gain: bool = False
    """Let each prototype learn its length, as in the long ViT-S recipes."""
    local_crops: NonNegativeInt = 8
    """The number of small crops of each image, which only the student sees."""
    local_area: ShareRange = (0.05, 0.4)
    """The range of a local crop's area, as a fraction of the image's."""
    local_size: float = Field(default=96 / 224, gt=0, le=1)
    """A local crop's side as a fraction of the tower's. It is rounded to whole patches."""


class Dino(SelfDistillation):
    """DINO is self-distillation with no labels, from an EMA teacher over several crops.

    Paper: Emerging Properties in Self-Supervised Vision Transformers,
    https://arxiv.org/abs/2104.14294.
    """

    Settings = DinoSettings
    views = asymmetric(0.4)

    def __init__(self, settings: DinoSettings, context: Context) -> None:
        super().__init__(settings, context)
        widths = [self.student.width, *settings.projector]
        self.head = DinoHead(widths, settings.prototypes, settings.learn_gain)
        self.teacher.copy(head=self.head)
        self.network.projector = self.teacher.head.mlp
        self.class_centre = Centre(settings.prototypes)
        if settings.local_crops:
            view = local_crop(self._local_size(), settings.local_area)
            local = (context.corpus.settings.adjusted(view, area=False),) * settings.local_crops
            self.inputs = Inputs((*self.inputs.views, *local))

    def _local_size(self) -> int:
        vit = self.student.tower.vit()
        patch = vit.patch_embedding.stride[0] if vit else 1
        size = patch * max(1, round(self.student.spec.size * self.settings.local_size / patch))
        self.student.check_size(size, "Set objective.local_crops=0, or objective.local_size=1.")
        return size

    def before_step(self, batches: list[Batch], step: Step) -> dict[str, float] | None:
        """Return the loss's divisor, which is the batch size."""
        return {"class": step.batch_size}

    def forward(self, batch: Batch) -> Output:
        """Encode the global crops with student and teacher, and return the class term."""
        both = torch.cat(batch.views[:2])
        return self.class_output(batch, self.student(both), self.teacher.image(both))

    def class_output(self, batch: Batch, student: Tensor, teacher: Tensor) -> Output:
        """Return the class term, given the pooled features of the two global crops."""
        local = [self.student(torch.cat(batch.views[2:]))] if batch.views[2:] else []
        scores = self.head(torch.cat([student, *local])).unflatten(0, (-1, len(batch)))
        teacher_scores = self.teacher.head(teacher).unflatten(0, (2, -1))
        targets = self.class_centre(teacher_scores, self.teacher_temperature)
        statistics = {"centre/class": mean_row(teacher_scores)} | self.health(targets)
        term = Term(multi_crop_loss(scores, targets), len(batch))
        return Output({"class": term}, {}, statistics, teacher[: len(batch)])
