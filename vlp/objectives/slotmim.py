"""SlotMIM: masked image modelling on a few prototypes, with a contrastive loss on their slots."""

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
    """The keys of `objective` for SlotMIM."""

    projector: list[PositiveInt] = widths(2048, 2048, 256)
    predictor: list[PositiveInt] = Field(default=[2048])
    """The width of each hidden layer of the slot predictor."""
    batch_norm: bool = False
    """Give the projector and the predictor BatchNorm and ReLU in place of GELU."""
    prototypes: int = Field(default=1024, ge=2)
    """The number of prototypes, and so of slots."""
    teacher_temperature: tuple[PositiveFloat, PositiveFloat] = (0.04, 0.07)
    """The teacher's temperature at the start, and after its warm-up."""
    temperature_warmup: Share = 50 / 800
    """The fraction of the run in which the teacher's temperature warms up."""
    frozen_prototypes: Share = 3 / 800
    """The first fraction of the run, in which the prototypes are frozen."""
    clip_each: PositiveFloat | None = 0.3
    """Clip each tensor's gradient to this norm. `null` clips none."""
    balance: Literal["centre", "sinkhorn"] = "centre"
    """How to keep one prototype from dominating. `sinkhorn` runs the teacher twice in a step."""
    mask_ratio: ShareRange | None = (0.1, 0.5)
    """The range of the fraction of a view's patches that is masked. `null` masks none."""
    cross_weight: NonNegativeFloat = 0.5
    """The weight of the cross-view patch loss."""
    masked_weight: NonNegativeFloat = 0.5
    """The weight of the loss on masked patches."""
    slot_weight: NonNegativeFloat = 0.5
    """The weight of the contrastive loss on slots."""
    slot_temperature: PositiveFloat = 0.2
    """The temperature of the contrastive loss on slots."""


class SlotMim(SelfDistillation):
    """SlotMIM learns object-centric features by assigning patches to a few prototypes.

    Paper: A Data-Centric Revisit of Pre-Trained Vision Models for Robot Learning,
    https://arxiv.org/abs/2503.06960.
    """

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
        """Initialise a new ViT as MAE does, but let its positions train."""
        if self.network.image.tower.vit():
            self.start_like_mae(train_positions=True)

    def _run_teacher(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        """Return the teacher's pooled features, and its patches' projections and scores."""
        pooled, tokens = self.teacher.image.encode(torch.cat(batch.views))
        return pooled, *self.teacher.slots(tokens.unflatten(0, (2, -1)))

    def preview_step(self, preview: Preview) -> None:
        """Solve Sinkhorn-Knopp on the whole step's teacher scores, if the settings ask for it."""
        if self.settings.balance == "sinkhorn":
            scores = preview(lambda batch: self._run_teacher(batch)[2].flatten(0, 2))
            self.patch_centre.balance(scores, self.teacher_temperature)

    def forward(self, batch: Batch) -> Output:
        """Return the cross-view and masked patch terms, and the slots for `batch_loss`."""
        settings = self.settings
        temperature = self.teacher_temperature
        both = torch.cat(batch.views)
        if self.mask_token:
            hidden = self.on_device(self.block_masks(batch, self.side, settings.mask_ratio))
            student = self.mask_token(self.student, both, hidden)
        else:
            student = self.student.encode(both)
        z, scores = self.slots(student.patches.unflatten(0, (2, -1)))
        pooled, teacher_z, teacher_scores = self._run_teacher(batch)
        targets = self.patch_centre(teacher_scores, temperature)

        # The first axis is the view, so a flip of it pairs each with the other.
        overlap = Overlap(batch.crops, self.side, both.device)
        crossed = self.patch_centre(overlap.align(teacher_scores).flip(0), temperature)
        cross = distillation(overlap.align(scores), crossed).mean((0, 2)) * overlap.exists
        terms = {"cross": Term(settings.cross_weight * cross.sum(), overlap.exists.sum())}
        if self.mask_token:
            losses = settings.masked_weight / 2 * distillation(scores, targets)
            for view, chosen in enumerate(hidden.view_as(losses)):
                terms[f"masked_{view + 1}"] = Term((losses[view] * chosen).sum(), chosen.sum())

        other_view = (teacher_z.flip(0), teacher_scores.flip(0))
        paired = paired_slots((z, scores), other_view, temperature)
        names = ("student", "teacher", "in_student", "in_teacher")
        features = {
            name: each.transpose(0, 1).float() for name, each in zip(names, paired, strict=True)
        }
        statistics = self.health(targets)
        if settings.balance == "centre":
            statistics["centre/patch"] = mean_row(teacher_scores)
        return Output(terms, features, statistics, pooled[: len(batch)])

    def batch_loss(self, features: dict[str, Tensor], own: slice) -> dict[str, Term]:
        """Match each slot that is active in both views with its like among the teacher's."""
        terms = {}
        temperature = self.settings.slot_temperature
        for view in (0, 1):
            candidates = features["in_teacher"][:, view] > 0
            anchors = candidates & (features["in_student"][:, view] > 0)
            if self.settings.batch_norm and anchors.sum() == 1:  # One row has no variance.
                anchors = torch.zeros_like(anchors)
            right = (candidates.flatten().cumsum(0) - 1).view_as(anchors)[own][anchors[own]]
            predicted = self._predicted(features["student"][:, view], anchors, own)
            keys = F.normalize(features["teacher"][:, view][candidates], dim=1)
            loss = 2 * temperature * matching_loss(predicted / temperature, keys, right)
            terms[f"slots_{view + 1}"] = Term(self.settings.slot_weight / 2 * loss, len(right))
        return terms

    def _predicted(self, slots: Tensor, anchors: Tensor, own: slice) -> Tensor:
        with self.context.autocast():
            if self.settings.batch_norm:  # Its statistics must come from all ranks' anchors.
                first, last = anchors[: own.start].sum(), anchors[: own.stop].sum()
                predicted = self.predictor(slots[anchors])[first:last]
            else:
                predicted = self.predictor(slots[own][anchors[own]])
        return F.normalize(predicted.float(), dim=1)
