"""SlotCon: SlotMIM without masks, on any tower that has a feature map."""

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from vlp.objectives.shared.image_only import Share
from vlp.objectives.shared.self_distillation import ShareRange
from vlp.objectives.shared.two_views import widths
from vlp.objectives.slotmim import SlotMim, SlotMimSettings


class SlotConSettings(SlotMimSettings):
    projector: list[PositiveInt] = widths(4096, 4096, 256)
    predictor: list[PositiveInt] = Field(default=[4096, 4096])
    batch_norm: bool = True
    prototypes: int = Field(default=256, ge=2)
    momentum: Share = 0.99
    teacher_temperature: tuple[PositiveFloat, PositiveFloat] = (0.07, 0.07)
    temperature_warmup: Share = 0.0
    frozen_prototypes: Share = 0.0
    clip_each: PositiveFloat | None = None
    mask_ratio: ShareRange | None = None
    # It adds the two directions where SlotMIM averages them.
    cross_weight: NonNegativeFloat = 1.0
    slot_weight: NonNegativeFloat = 1.0


class SlotCon(SlotMim):
    Settings = SlotConSettings
