"""A SuperClass head on a frozen tower, which makes a tagger of any published encoder."""

from dataclasses import replace
from typing import Self

from pydantic import Field, PositiveInt
from torch import Tensor

from vlp.data.batch import Batch
from vlp.data.views import FixedViews
from vlp.errors import InputError
from vlp.models.heads.adapter import AdapterSpec
from vlp.models.image.encoder import ImageEncoder
from vlp.objectives.base import Context
from vlp.objectives.shared import frozen
from vlp.objectives.superclass import SuperClass, SuperClassSettings


class HeadSettings(SuperClassSettings):
    """The keys of `objective` for a head on a frozen tower."""

    adapter: AdapterSpec = Field(default_factory=AdapterSpec)
    """The hidden layer between the frozen features and the words."""
    held_out: float = Field(default=0.08, ge=0, le=0.5)
    """The share of the images, up to 5,000, that calibrate the tags and are not trained on."""
    cached_views: PositiveInt = 1
    """The number of views of each image to cache: the centre crop, and then random crops."""

    def head_adapter(self) -> AdapterSpec:
        """Return the head's adapter."""
        return self.adapter


class Head(SuperClass):
    """SuperClass's loss trains a small network on the cached features of a frozen tower."""

    Settings = HeadSettings
    takes_any_size = False
    why_not_in_sum = "it locks the tower"

    def __init__(self, settings: HeadSettings, context: Context) -> None:
        if context.init_from is None:
            raise InputError(
                "A head needs a trained tower to freeze. Add init_from=RUN, or timm:NAME, hf:NAME "
                "or open_clip:NAME/TAG."
            )
        self._cached_views = settings.cached_views
        super().__init__(settings, context)

    def first_view(self, encoder: ImageEncoder) -> FixedViews:
        """Freeze the tower, and return the views whose features are cached."""
        encoder.requires_grad_(False)
        hint = "Leave out data's changes of colour"
        self.views = frozen.fixed_views(encoder, self.context, self._cached_views, hint)
        return self.views

    def train(self, mode: bool = True) -> Self:
        """Set the mode, but keep the tower in evaluation mode."""
        super().train(mode)
        self.network.image.eval()
        return self

    def prepare_frozen_sides(self) -> None:
        """Cache the tower's features, and give a new head their mean and deviation."""
        cache = frozen.cached_images(self.network.image, self.views, self.context)
        self.inputs = frozen.instead_of_first_view(self.inputs, cache)
        if self.classifier.is_new and (adapter := self.classifier.head.adapter):
            plain = replace(self.inputs, texts=())
            adapter.standardise.fit(frozen.first_features(self.features, plain, self.context))

    def features(self, batch: Batch) -> Tensor:
        """Return the cached features, or else the tower's."""
        return super().features(batch) if batch.features is None else batch.features
