"""iBOT: DINO, plus the teacher's distribution for each patch that the student sees masked."""

import numpy as np
import torch
from pydantic import Field, NonNegativeInt, PositiveFloat
from torch import Tensor

from vlp.data.batch import Batch
from vlp.errors import InputError
from vlp.losses.distillation import distillation
from vlp.models import patches
from vlp.objectives.base import Context, Output, Step, Term
from vlp.objectives.dino import Dino, DinoSettings
from vlp.objectives.shared.image_only import Share, asymmetric
from vlp.objectives.shared.self_distillation import ShareRange
from vlp.objectives.shared.teacher import Centre, mean_row


class IbotSettings(DinoSettings):
    """The keys of `objective` for iBOT."""

    prototypes: int = Field(default=8192, ge=2)
    """The number of prototypes, which the class and patch tokens share."""
    teacher_temperature: tuple[PositiveFloat, PositiveFloat] = (0.04, 0.07)
    """The teacher's temperature at the start, and after its warm-up."""
    temperature_warmup: Share = 30 / 800
    """The fraction of the run in which the teacher's temperature warms up."""
    frozen_prototypes: Share = 1 / 800
    """The first fraction of the run, in which the prototypes are frozen."""
    local_crops: NonNegativeInt = 10
    """The number of small crops of each image, which only the student sees."""
    local_area: ShareRange = (0.05, 0.25)
    """The range of a local crop's area, as a fraction of the image's."""
    mask_ratio: ShareRange = (0.1, 0.5)
    """The range of the fraction of patches that is hidden in a masked crop."""
    masked_share: Share = 0.5
    """The fraction of the global crops that is masked."""


class Ibot(Dino):
    """iBOT adds masked image modelling to DINO, with the teacher as an online tokenizer.

    Paper: iBOT: Image BERT Pre-Training with Online Tokenizer, https://arxiv.org/abs/2111.07832.
    """

    Settings = IbotSettings
    views = asymmetric(0.25)

    def __init__(self, settings: IbotSettings, context: Context) -> None:
        super().__init__(settings, context)
        self.mask_token = self.new_mask_token()
        self.side = patches.grid_side(self.student, settings.name)
        if self.student.width != self.student.patch_width:
            raise InputError(
                f"{settings.name} has one head for pooled and patch tokens, so they must be "
                "equally wide. Set model.image.pooling=class."
            )
        self.patch_centre = Centre(settings.prototypes)

    def before_step(self, batches: list[Batch], step: Step) -> dict[str, float] | None:
        """Return the divisor of both terms, which is the batch size."""
        return {"class": step.batch_size, "patch": step.batch_size}

    def forward(self, batch: Batch) -> Output:
        """Return the class and patch terms."""
        return self.distil(batch)[0]

    def distil(self, batch: Batch) -> tuple[Output, Tensor, Tensor]:
        """Return the output, and the student's and the teacher's patches of the global crops."""
        settings = self.settings
        both = torch.cat(batch.views[:2])
        hidden = self.block_masks(batch, self.side, settings.mask_ratio, settings.masked_share)
        student = self.mask_token(self.student, both, self.on_device(hidden))
        teacher = self.teacher.image.encode(both)
        output = self.class_output(batch, student.pooled, teacher.pooled)

        rows = self.on_device(np.flatnonzero(hidden))
        teacher_scores = self.teacher.head(teacher.patches)
        targets = self.patch_centre(teacher_scores.flatten(0, 1)[rows], self.teacher_temperature)
        losses = distillation(self.head(student.patches.flatten(0, 1)[rows]), targets)
        hidden_in_view = hidden.sum(1).repeat(hidden.sum(1))
        loss = (losses / self.on_device(hidden_in_view)).sum() / 2
        output.terms["patch"] = Term(loss, len(batch))
        output.statistics["centre/patch"] = mean_row(teacher_scores)
        return output, student.patches, teacher.patches
