"""SlotMIM: patches choose among a few prototypes, alike across views and behind a mask, and the
slots that they form pick out their like in the other view."""

from typing import Literal

import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor

from vlp.data.batch import Batch
from vlp.data.overlap import Overlap
from vlp.losses.contrastive import matching_loss
from vlp.losses.distillation import distillation
from vlp.losses.slots import paired_slots
from vlp.models import patches
from vlp.models.heads.slots import Slots, SlotsSpec
from vlp.models.projectors import gelu_mlp, mlp
from vlp.objectives.base import Context, Output, Preview, Term
from vlp.objectives.shared.image_only import Share, asymmetric
from vlp.objectives.shared.self_distillation import (
    DistillationSettings,
    SelfDistillation,
    ShareRange,
)
from vlp.objectives.shared.teacher import Centre, mean_row
from vlp.objectives.shared.two_views import widths


class SlotMimSettings(DistillationSettings):
    projector: list[PositiveInt] = widths(2048, 2048, 256)
    predictor: list[PositiveInt] = Field(default=[2048])
    """The widths of its hidden layers."""
    batch_norm: bool = False
    """In the projector and the predictor, with ReLU in place of GELU."""
    prototypes: int = Field(default=1024, ge=2)
    teacher_temperature: tuple[PositiveFloat, PositiveFloat] = (0.04, 0.07)
    temperature_warmup: Share = 50 / 800
    frozen_prototypes: Share = 3 / 800
    clip_each: PositiveFloat | None = 0.3
    balance: Literal["centre", "sinkhorn"] = "centre"
    """How the teacher is kept from one prototype. Sinkhorn runs it twice in a step."""
    mask_ratio: ShareRange | None = (0.1, 0.5)
    """The least and the most of a view's patches that are hidden; `null` hides none."""
    cross_weight: NonNegativeFloat = 0.5
    masked_weight: NonNegativeFloat = 0.5
    slot_weight: NonNegativeFloat = 0.5
    slot_temperature: PositiveFloat = 0.2


class SlotMim(SelfDistillation):
    Settings = SlotMimSettings
    views = asymmetric(overlapping=True)

    def __init__(self, settings: SlotMimSettings, context: Context) -> None:
        super().__init__(settings, context)
        self.mask_token = self.new_mask_token() if settings.mask_ratio else None
        self.side = patches.grid_side(self.student, settings.name)
        spec = SlotsSpec(
            widths=settings.projector,
            prototypes=settings.prototypes,
            batch_norm=settings.batch_norm,
        )
        self.slots = Slots(spec, self.student.patch_width)
        self.teacher.copy(slots=self.slots)
        self.network.slots = self.teacher.slots
        width = settings.projector[-1]
        layers = mlp if settings.batch_norm else gelu_mlp
        self.predictor = layers([width, *settings.predictor, width])
        self.patch_centre = Centre(settings.prototypes)

    def start_tower(self) -> None:
        if self.network.image.tower.vit():
            self.start_like_mae(train_positions=True)

    def _taught(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        """The teacher's pooled features, and its (2, batch, cells, ...) projections and scores."""
        pooled, tokens = self.teacher.image.encode(torch.cat(batch.views))
        return pooled, *self.teacher.slots(tokens.unflatten(0, (2, -1)))

    def preview_step(self, preview: Preview) -> None:
        if self.settings.balance == "sinkhorn":
            scores = preview(lambda batch: self._taught(batch)[2].flatten(0, 2))
            self.patch_centre.balance(scores, self.teacher_temperature)

    def forward(self, batch: Batch) -> Output:
        settings, temperature = self.settings, self.teacher_temperature
        both = torch.cat(batch.views)
        if self.mask_token:
            hidden = self.on_device(self.block_masks(batch, self.side, settings.mask_ratio))
            student = self.mask_token(self.student, both, hidden)
        else:
            student = self.student.encode(both)
        z, scores = self.slots(student.patches.unflatten(0, (2, -1)))
        pooled, taught_z, taught = self._taught(batch)
        targets = self.patch_centre(taught, temperature)

        # The first axis is the view, so a flip of it pairs each with the other.
        overlap = Overlap(batch.crops, self.side, both.device)
        crossed = self.patch_centre(overlap.align(taught).flip(0), temperature)
        cross = distillation(overlap.align(scores), crossed).mean((0, 2)) * overlap.exists
        terms = {"cross": Term(settings.cross_weight * cross.sum(), overlap.exists.sum())}
        if self.mask_token:
            losses = settings.masked_weight / 2 * distillation(scores, targets)
            for view, chosen in enumerate(hidden.view_as(losses)):
                terms[f"masked_{view + 1}"] = Term((losses[view] * chosen).sum(), chosen.sum())

        paired = paired_slots((z, scores), (taught_z.flip(0), taught.flip(0)), temperature)
        names = ("student", "teacher", "in_student", "in_teacher")
        features = {
            name: each.transpose(0, 1).float() for name, each in zip(names, paired, strict=True)
        }
        statistics = self.health(targets)
        if settings.balance == "centre":
            statistics["centre/patch"] = mean_row(taught)
        return Output(terms, features, statistics, pooled[: len(batch)])

    def batch_loss(self, features: dict[str, Tensor], own: slice) -> dict[str, Term]:
        terms, temperature = {}, self.settings.slot_temperature
        for view in (0, 1):
            candidates = features["in_teacher"][:, view] > 0
            anchors = candidates & (features["in_student"][:, view] > 0)
            if self.settings.batch_norm and anchors.sum() == 1:  # which has no variance
                anchors = torch.zeros_like(anchors)
            right = (candidates.flatten().cumsum(0) - 1).view_as(anchors)[own][anchors[own]]
            predicted = self._predicted(features["student"][:, view], anchors, own)
            keys = F.normalize(features["teacher"][:, view][candidates], dim=1)
            loss = 2 * temperature * matching_loss(predicted / temperature, keys, right)
            terms[f"slots_{view + 1}"] = Term(self.settings.slot_weight / 2 * loss, len(right))
        return terms

    def _predicted(self, slots: Tensor, anchors: Tensor, own: slice) -> Tensor:
        with self.context.autocast():
            if self.settings.batch_norm:  # its statistics are those of all ranks' anchors
                first, last = anchors[: own.start].sum(), anchors[: own.stop].sum()
                predicted = self.predictor(slots[anchors])[first:last]
            else:
                predicted = self.predictor(slots[own][anchors[own]])
        return F.normalize(predicted.float(), dim=1)
