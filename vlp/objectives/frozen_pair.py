"""Two frozen encoders with an MLP on each, and a SuperClass head whose score adds to theirs."""

import math
from dataclasses import replace
from typing import Any, Self

import torch
from pydantic import Field, PositiveFloat, model_validator
from torch import Tensor

from vlp.data.batch import Batch
from vlp.errors import InputError
from vlp.models.heads.adapter import Adapter, AdapterSpec
from vlp.objectives.base import Context, EditWeights, Output, Step, Term
from vlp.objectives.head import HeadSettings
from vlp.objectives.lit import Lit, LitSettings
from vlp.objectives.shared import frozen
from vlp.objectives.superclass import BagClassification


class FrozenPairSettings(HeadSettings):
    """The keys of `objective` for a frozen pair: those of a head, and those of the pair."""

    embed_dim: int = Field(default=256, gt=0)
    """The width of the space that images and texts share."""
    pair_adapter: AdapterSpec = AdapterSpec(dropout=(0.2, 0.4))
    """The hidden layer on each side of the pair."""
    scale: PositiveFloat | None = 15.0
    """The fixed factor on the cosines. With `null` it is learned."""
    group_positives: bool = True
    """Samples of one group, or with one caption, match each other and are not negatives."""

    @model_validator(mode="after")
    def _can_weigh_its_head(self) -> Self:
        if not self.held_out:
            raise ValueError("held_out must be above 0, since those pairs choose the head's weight")
        if self.teacher:
            raise ValueError("a frozen pair takes no teacher; use head or lit")
        return self


class FrozenPair(Lit):
    """A contrastive loss trains an MLP on each frozen encoder, and SuperClass's loss a head.

    The two make different mistakes, so the model scores by their sum.
    """

    Settings = FrozenPairSettings

    def __init__(self, settings: FrozenPairSettings, context: Context) -> None:
        if not context.model.text.name:
            raise InputError("A frozen pair needs a trained text encoder. Add model.text=hf:NAME.")
        self._adapter = settings.pair_adapter
        keys = settings.model_dump(include={"name", "embed_dim", "cached_views", "group_positives"})
        super().__init__(LitSettings(**keys, unlocked_text_groups=1), context)
        if settings.scale:
            log_scale = self.joint.temperature.log_scale.requires_grad_(False)
            log_scale.copy_(torch.tensor(math.log(settings.scale)))
        self.classifier = BagClassification(settings, context, self.network.image.width)
        self.network.head = self.classifier.head
        self.inputs = self.classifier.added_to(self.inputs)

    def joint_keys(self) -> dict[str, Any]:
        """Put an adapter in the place of each projection."""
        return {"adapter": self._adapter, "adds_head": True}

    def prepare_frozen_sides(self) -> None:
        """Cache both sides, and give the three adapters their features' mean and deviation."""
        super().prepare_frozen_sides()
        if self.context.resumed:
            return
        images = frozen.first_features(self.image_features, self.inputs, self.context)
        no_views = replace(self.inputs, views=())
        texts = frozen.first_features(self._text_features, no_views, self.context)
        sides = [
            (self.classifier.head.adapter, images),
            (self.joint.projection, images),
            (self.joint.text.text_projection, texts),
        ]
        for adapter, features in sides:
            assert isinstance(adapter, Adapter)
            adapter.standardise.fit(features)

    def _text_features(self, batch: Batch) -> Tensor:
        text = self.frozen_text
        assert text is not None
        cached = self.cached_text_features(batch)
        return text.pooled(batch.captions) if cached is None else cached

    def before_step(self, batches: list[Batch], step: Step) -> None:
        """Add the step's captions to the IDF counts."""
        self.classifier.before_step([batch.texts[1] for batch in batches])

    def forward(self, batch: Batch) -> Output:
        """Classify the image's features, and embed them and the caption's."""
        features = self.image_features(batch)
        classified = self.classifier.output(features, batch.texts[1])
        vectors = self.paired(features, batch).features
        return Output(classified.terms, classified.features | vectors, {}, features)

    def batch_loss(self, features: dict[str, Tensor], own: slice) -> dict[str, Term]:
        """Return the contrastive loss, and the two-way loss if that is in use."""
        return super().batch_loss(features, own) | self.classifier.batch_loss(features, own)

    def after_step(self, step: Step, statistics: dict[str, Tensor], edit: EditWeights) -> None:
        """Clamp the scale, if it is learned."""
        if self.joint.temperature.log_scale.requires_grad:
            super().after_step(step, statistics, edit)
