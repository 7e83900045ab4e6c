"""LiT: train a text tower, and a projection, against a locked image tower."""

from typing import ClassVar, Literal, Self

from pydantic import NonNegativeInt, PositiveInt, model_validator

from vlp.data.views import FixedViews, View
from vlp.errors import InputError
from vlp.models.image.encoder import ImageEncoder
from vlp.objectives.base import Context, ObjectiveSettings
from vlp.objectives.clip import Clip, ClipSettings
from vlp.objectives.shared import frozen


class LitSettings(ClipSettings):
    """The keys of `objective` for LiT."""

    loss: Literal["clip", "siglip"] = "clip"
    """CLIP's softmax loss, or SigLIP's sigmoid loss."""
    unlocked_groups: NonNegativeInt = 1
    """Train this many groups of the image tower. From its end, they are the new projection, the
    last block with its norm, each earlier block, and the stem. With 0 there is no projection. With
    2 or more, crops are fresh unless `cached_views` is above 1."""
    fresh_crops: bool = False
    """Encode a new random crop at every step, as published, and cache nothing."""
    cached_views: PositiveInt = 1
    """The number of views of each image to cache: the centre crop, and then random crops."""

    @property
    def caches(self) -> bool:
        """Whether the image features never change, so that they can be cached."""
        return not self.fresh_crops and self.unlocked_groups < 2

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.cached_views > 1 and self.fresh_crops:
            raise ValueError("cached_views needs fresh_crops=false")
        return self


class Lit(Clip):
    """Locked-image Tuning (LiT) trains a text tower to read a frozen image tower's features.

    Paper: LiT: Zero-Shot Transfer with Locked-image text Tuning, https://arxiv.org/abs/2111.07991.
    """

    Settings: ClassVar[type[ObjectiveSettings]] = LitSettings
    takes_any_size = False
    takes_text_tower = False
    why_not_in_sum = "it locks the tower"

    def __init__(self, settings: LitSettings, context: Context) -> None:
        if context.init_from is None:
            raise InputError(
                "LiT needs a trained tower to lock. Add init_from=RUN, or timm:NAME, hf:NAME or "
                "open_clip:NAME/TAG."
            )
        super().__init__(settings, context, sigmoid=settings.loss == "siglip")

    def first_view(self, settings: LitSettings, encoder: ImageEncoder) -> View:
        """Return fixed views where their features can be cached, and otherwise a random crop."""
        self.views: FixedViews | None = None
        if settings.caches:
            hint = "Add objective.fresh_crops=true"
            self.views = frozen.fixed_views(encoder, self.context, settings.cached_views, hint)
        elif settings.cached_views > 1:
            return super().first_view(settings, encoder)
        return self.views or self.context.corpus.settings.training_view(encoder.spec.size)

    def prepare_frozen_sides(self) -> None:
        """Cache the locked tower's features, and those of a frozen text encoder."""
        if self.views:
            cache = frozen.cached_images(self.network.image, self.views, self.context)
            self.inputs = frozen.instead_of_first_view(self.inputs, cache)
        super().prepare_frozen_sides()
