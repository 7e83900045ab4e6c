"""iBOT: DINO, and for each hidden patch the teacher's prototypes of that patch."""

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
    prototypes: int = Field(default=8192, ge=2)
    teacher_temperature: tuple[PositiveFloat, PositiveFloat] = (0.04, 0.07)
    temperature_warmup: Share = 30 / 800
    frozen_prototypes: Share = 1 / 800
    local_crops: NonNegativeInt = 10
    local_area: ShareRange = (0.05, 0.25)
    mask_ratio: ShareRange = (0.1, 0.5)
    """The least and the most of a masked view's patches that are hidden."""
    masked_share: Share = 0.5
    """Of the global crops."""


class Ibot(Dino):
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
        return {"class": step.batch_size, "patch": step.batch_size}

    def forward(self, batch: Batch) -> Output:
        return self.distil(batch)[0]

    def distil(self, batch: Batch) -> tuple[Output, Tensor, Tensor]:
        """Also the student's and the teacher's patch tokens of the global crops."""
        settings, both = self.settings, torch.cat(batch.views[:2])
        hidden = self.block_masks(batch, self.side, settings.mask_ratio, settings.masked_share)
        student = self.mask_token(self.student, both, self.on_device(hidden))
        teacher = self.teacher.image.encode(both)
        output = self.class_output(batch, student.pooled, teacher.pooled)

        rows, taught = self.on_device(np.flatnonzero(hidden)), self.teacher.head(teacher.patches)
        targets = self.patch_centre(taught.flatten(0, 1)[rows], self.teacher_temperature)
        losses = distillation(self.head(student.patches.flatten(0, 1)[rows]), targets)
        hidden_in_view = hidden.sum(1).repeat(hidden.sum(1))
        loss = (losses / self.on_device(hidden_in_view)).sum() / 2
        output.terms["patch"] = Term(loss, len(batch))
        output.statistics["centre/patch"] = mean_row(taught)
        return output, student.patches, teacher.patches
