"""LiT: train a text tower, and a projection, against a locked image tower."""

import hashlib
from dataclasses import replace
from typing import Literal, Self

import torch
from pydantic import NonNegativeInt, PositiveInt, model_validator
from torch import Tensor

from vlp import distributed
from vlp.data.feature_cache import FeatureCache
from vlp.data.views import CentreView, FixedViews
from vlp.errors import InputError
from vlp.objectives.base import Context
from vlp.objectives.clip import Clip, ClipSettings
from vlp.utils import console

_DISK_SHARE = 0.9


class LitSettings(ClipSettings):
    """The keys of `objective` for LiT."""

    loss: Literal["clip", "siglip"] = "clip"
    """CLIP's softmax loss, or SigLIP's sigmoid loss."""
    unlocked_groups: NonNegativeInt = 1
    """Train this many groups of the image tower. From its end, they are the new projection, the
    last block with its norm, each earlier block, and the stem. With 0 there is no projection. With
    2 or more, no features are cached."""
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
        if self.cached_views > 1 and not self.caches:
            raise ValueError("cached_views needs a locked tower and fresh_crops=false")
        return self


class Lit(Clip):
    """Locked-image Tuning (LiT) trains a text tower to read a frozen image tower's features.

    Paper: LiT: Zero-Shot Transfer with Locked-image text Tuning, https://arxiv.org/abs/2111.07991.
    """

    Settings = LitSettings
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
        self.views: FixedViews | None = None
        if settings.caches:
            spec = self.network.image.spec
            crops = context.corpus.settings.training_view(spec.size)
            if crops.colour:
                raise InputError("Cached views keep their colours. Add objective.fresh_crops=true.")
            self.views = FixedViews(CentreView.of(spec), crops, settings.cached_views)
            self.inputs = replace(self.inputs, views=(self.views,))

    def prepare(self) -> None:
        """Cache each view's features, unless that would save nothing or would not fit on disk."""
        context = self.context
        encoder = self.network.image
        if self.views is None:
            return
        if context.samples <= context.corpus.samples * self.views.count:
            console.note("The run sees each view about once, so its features are not cached.")
            return
        shards = context.corpus.shards
        cache = FeatureCache(self._tower_digest(), self.views, encoder.width, context.precision)
        needed, free = max(
            distributed.gather_objects((cache.bytes_needed(shards), cache.bytes_free())),
            key=lambda sizes: sizes[0] - _DISK_SHARE * sizes[1],
        )
        if needed > _DISK_SHARE * free:
            console.warn(
                f"The features need {console.size_text(needed)} and {cache.folder} has "
                f"{console.size_text(free)} free, so images are encoded at every step. "
                "VLP_CACHE names another place."
            )
            return
        size = f"{console.size_text(needed)} to write" if needed else "all there"
        console.note(f"Image features: {size}, in {cache.folder}")
        cache.fill(shards, self._encode, context.workers)
        self.inputs = replace(self.inputs, views=(), features=cache)

    @torch.no_grad()
    def _encode(self, pixels: Tensor) -> Tensor:
        with self.context.autocast():
            return self.network.image.infer(pixels.to(self.context.device)).float()

    def _tower_digest(self) -> str:
        encoder = self.network.image
        digest = hashlib.sha256(encoder.spec.model_dump_json().encode())
        for name, tensor in encoder.state_dict().items():
            digest.update(name.encode() + tensor.cpu().numpy().tobytes())
        return digest.hexdigest()
