"""SlotCon: SlotMIM without masks, on any tower that has a feature map."""

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from vlp.objectives.shared.image_only import Share
from vlp.objectives.shared.self_distillation import ShareRange
from vlp.objectives.shared.two_views import widths
from vlp.objectives.slotmim import SlotMim, SlotMimSettings


class SlotConSettings(SlotMimSettings):
    """The keys of `objective` for SlotCon: SlotMIM's, with other defaults."""

    projector: list[PositiveInt] = widths(4096, 4096, 256)
    predictor: list[PositiveInt] = Field(default=[4096, 4096])
    """The width of each hidden layer of the slot predictor."""
    batch_norm: bool = True
    """Give the projector and the predictor BatchNorm and ReLU in place of GELU."""
    prototypes: int = Field(default=256, ge=2)
    """The number of prototypes, and so of slots."""
    momentum: Share = 0.99
    """The teacher's EMA momentum at the start. It rises to 1 on a cosine."""
    teacher_temperature: tuple[PositiveFloat, PositiveFloat] = (0.07, 0.07)
    """The teacher's temperature at the start, and after its warm-up."""
    temperature_warmup: Share = 0.0
    """The fraction of the run in which the teacher's temperature warms up."""
    frozen_prototypes: Share = 0.0
    """The first fraction of the run, in which the prototypes are frozen."""
    clip_each: PositiveFloat | None = None
    """Clip each tensor's gradient to this norm. `null` clips none."""
    mask_ratio: ShareRange | None = None
    """The range of the fraction of a view's patches that is masked. `null` masks none."""
    # SlotCon adds the two directions where SlotMIM averages them, so these weights are doubled.
    cross_weight: NonNegativeFloat = 1.0
    """The weight of the cross-view patch loss."""
    slot_weight: NonNegativeFloat = 1.0
    """The weight of the contrastive loss on slots."""


class SlotCon(SlotMim):
    """SlotCon groups pixels by prototypes, and contrasts the groups between two views.

    Paper: Self-Supervised Visual Representation Learning with Semantic Grouping,
    https://arxiv.org/abs/2205.15288.
    """

    Settings = SlotConSettings
