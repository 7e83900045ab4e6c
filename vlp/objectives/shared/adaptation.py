"""Which parts of a pair's towers train, and how: locks, LoRA and layer-wise rates."""

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt
from torch import nn

from vlp.errors import InputError
from vlp.models import lora
from vlp.models.heads.contrastive import JointSpace
from vlp.models.image import locking
from vlp.models.image.encoder import ImageEncoder
from vlp.objectives.base import Context, ObjectiveSettings, Rate


class AdaptationSettings(ObjectiveSettings):
    """The keys of `objective` that keep a trained tower near its start."""

    unlocked_groups: NonNegativeInt | None = None
    """Train only this many groups of the image tower. From its end, they are the projection, the
    last block with its norm, each earlier block, and the stem. With 0 no projection is added, and a
    new text tower maps to the image tower's width."""
    unlocked_text_groups: NonNegativeInt | None = None
    """Train only this many groups of a pretrained text tower. A new projection always trains."""
    lora_rank: PositiveInt | None = None
    """Train the image tower's unlocked blocks only by LoRA of this rank, on their attention."""
    text_lora_rank: PositiveInt | None = None
    """The same for a pretrained text tower."""
    lora_alpha: PositiveFloat = 16.0
    """LoRA's update is multiplied by this over its rank."""
    layer_decay: float = Field(default=1.0, gt=0, le=1)
    """Each block of either tower has this fraction of the next block's learning rate."""


def adapt(
    image: ImageEncoder,
    joint: JointSpace,
    keys: AdaptationSettings,
    context: Context,
    is_pair: bool,
) -> dict[nn.Parameter, Rate]:
    """Lock both towers and add any LoRA, and return each parameter's layer-wise rate.

    `is_pair` says that the text tower and the projections were trained with this image tower.
    """
    _check(keys, context, is_pair)
    images, texts = keys.unlocked_groups, keys.unlocked_text_groups
    locking.lock(image, images)
    joint.projection.requires_grad_(images != 0 and not (is_pair and keys.lora_rank))
    locking.lock(joint.text, texts if is_pair or texts is None else max(1, texts))
    if keys.lora_rank:
        _add_lora(image, image.spec.library, keys.lora_rank, keys.lora_alpha, "")
    if keys.text_lora_rank:
        library = joint.spec.library.library if joint.spec.library else ""
        _add_lora(joint.text, library, keys.text_lora_rank, keys.lora_alpha, "text_")
        if not is_pair:
            joint.text.get_submodule("text_projection").requires_grad_(True)
    parts = (image, joint.projection, joint.text)
    if not any(p.requires_grad for part in parts for p in part.parameters()):
        raise InputError(
            "Both towers are wholly locked. Raise objective.unlocked_groups or "
            "objective.unlocked_text_groups."
        )
    if keys.layer_decay == 1:
        return {}
    depths = locking.depths(image) | locking.depths(joint.text)
    return {parameter: Rate(keys.layer_decay**depth) for parameter, depth in depths.items()}


def _check(keys: AdaptationSettings, context: Context, is_pair: bool) -> None:
    for key in ("unlocked_groups", "lora_rank"):
        if getattr(keys, key) is not None and not context.init_from:
            raise InputError(
                f"objective.{key} would lock random weights. Add init_from=MODEL, or set it to "
                "null."
            )
    for key in ("unlocked_text_groups", "text_lora_rank"):
        if getattr(keys, key) is not None and not (is_pair or context.model.text.name):
            raise InputError(
                f"objective.{key} would lock random weights: the text tower starts from scratch. "
                "Add model.text=hf:NAME, or set it to null."
            )
    if context.shared and (keys.lora_rank or keys.text_lora_rank or keys.layer_decay < 1):
        raise InputError("The parts of a sum share a tower, so they take no LoRA or layer_decay.")


def _add_lora(tower: nn.Module, library: str, rank: int, alpha: float, side: str) -> None:
    if not lora.projections(tower):
        raise InputError(
            f"objective.{side}lora_rank finds no attention in an unlocked block. It needs a "
            f"transformer, and objective.unlocked_{side}groups of 2 or more, or null."
        )
    lora.add(tower, rank, alpha, with_peft=library == "hf")
