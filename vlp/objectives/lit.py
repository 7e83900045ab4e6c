"""LiT: train a text tower, and a projection, against a locked image tower."""

import hashlib
import math
from dataclasses import replace
from typing import Literal, Self

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from vlp import console, ranks
from vlp.data.feature_cache import FeatureCache
from vlp.data.stream import Batch, Inputs
from vlp.data.views import CentreView
from vlp.errors import InputError
from vlp.losses.contrastive import clip_loss
from vlp.models.network import JointSpace, JointSpec, Network
from vlp.objectives.base import (
    Context,
    EditWeights,
    Objective,
    ObjectiveSettings,
    Output,
    Step,
    Term,
)
from vlp.text.tokenizer import END, START

_MAX_SCALE = 100.0
_DISK_SHARE = 0.9


class LitSettings(ObjectiveSettings):
    embed_dim: int = Field(default=512, gt=0)
    """The width of the space that images and texts share."""
    vocabulary: Literal["full", "seen"] = "full"
    """An embedding for all 49,408 tokens, or only for those that occur in the training captions."""
    fresh_crops: bool = False
    """Encode a new random crop at every step, as published, and not each centre crop once."""


class Lit(Objective):
    Settings = LitSettings

    def __init__(self, settings: LitSettings, context: Context) -> None:
        super().__init__(settings, context)
        if context.init_from is None:
            raise InputError(
                "LiT needs a trained tower to lock. Add init_from=RUN, or timm:NAME, hf:NAME or "
                "open_clip:NAME/TAG."
            )
        self.fresh_crops = settings.fresh_crops
        encoder = context.image_encoder().requires_grad_(False).eval()
        spec = JointSpec(text=context.model.text, embed_dim=settings.embed_dim)
        form, seen = spec.text_form(), None
        if settings.vocabulary == "seen":
            _, frequency = ranks.on_leader(lambda: context.corpus.token_counts(form, complete=True))
            seen = torch.from_numpy(np.union1d(frequency.nonzero()[0], [START, END]))
            spec.rows = len(seen)
        self.network = Network(encoder, joint=spec)
        if seen is not None:
            self.joint.text.vocabulary.choose(seen)
        fresh = context.corpus.settings.training_view(encoder.spec.size)
        self.inputs = Inputs((fresh if self.fresh_crops else CentreView.of(encoder.spec),), form)

    @property
    def joint(self) -> JointSpace:
        assert self.network.joint is not None
        return self.network.joint

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.network.image.eval()  # locked: no dropout, and BatchNorm keeps its statistics
        return self

    def prepare(self) -> None:
        """Encode each image once, unless that would save nothing or would not fit on the disk."""
        context, encoder = self.context, self.network.image
        if self.fresh_crops:
            return
        if context.samples <= context.corpus.samples:
            console.note("The run sees each image once at most, so its features are not cached.")
            return
        view, shards = CentreView.of(encoder.spec), context.corpus.shards
        cache = FeatureCache(self._tower_digest(), view, encoder.width, context.precision)
        needed, free = max(
            ranks.gather_objects((cache.bytes_needed(shards), cache.bytes_free())),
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

    def forward(self, batch: Batch) -> Output:
        features = self._encode(batch.views[0]) if batch.features is None else batch.features
        vectors = {
            "images": self.joint.image_vectors(features),
            "texts": self.joint.text_vectors(batch.captions),
        }
        return Output({}, vectors, {})

    def batch_loss(self, features: dict[str, Tensor], own: slice) -> dict[str, Term]:
        loss = clip_loss(features["images"], features["texts"], self.joint.temperature(), own)
        return {"contrastive": Term(loss, own.stop - own.start)}

    def after_step(self, step: Step, statistics: dict[str, Tensor], edit: EditWeights) -> None:
        log_scale = self.joint.temperature.log_scale
        with edit([log_scale]):
            log_scale.clamp_(0, math.log(_MAX_SCALE))

    @torch.no_grad()
    def _encode(self, pixels: Tensor) -> Tensor:
        with self.context.autocast():
            return self.network.image(pixels.to(self.context.device)).float()

    def _tower_digest(self) -> str:
        encoder = self.network.image
        digest = hashlib.sha256(encoder.spec.model_dump_json().encode())
        for name, tensor in encoder.state_dict().items():
            digest.update(name.encode() + tensor.cpu().numpy().tobytes())
        return digest.hexdigest()
