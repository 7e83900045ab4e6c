"""CapPa: image captioning, in which most captions are predicted in parallel."""

from typing import Literal

import torch
from pydantic import Field, PositiveInt

from vlp import distributed
from vlp.data.batch import Batch, Inputs
from vlp.errors import InputError
from vlp.models.heads.captioner import CaptionerSpec
from vlp.models.network import Network
from vlp.objectives.base import Context, Objective, ObjectiveSettings, Output, Step, Term
from vlp.text import tokenizers
from vlp.utils import devices


class CapPaSettings(ObjectiveSettings):
    """The keys of `objective` for CapPa."""

    parallel_share: float = Field(default=0.75, ge=0, le=1)
    """The fraction of samples whose decoder sees only mask tokens. 0 is plain captioning."""
    layers: PositiveInt = 6
    """The depth of the decoder, which is as wide as the tower."""
    head_width: PositiveInt = 64
    """The width of each attention head of the decoder."""
    context_length: int = Field(default=64, ge=3)
    """The most tokens in a caption. Longer captions are cut, and counted."""
    tokenizer: str = Field(default="clip", pattern="^(clip|hf:.+)$")
    """`clip` or `hf:NAME`."""
    vocabulary: Literal["full", "seen"] = "full"
    """The decoder predicts every token, or only those in the training captions."""


class CapPa(Objective):
    """CapPa trains a tower through a decoder that predicts the caption from its patch tokens.

    Paper: Image Captioners Are Scalable Vision Learners Too, https://arxiv.org/abs/2306.07915.
    """

    Settings = CapPaSettings
    takes_any_size = True

    def __init__(self, settings: CapPaSettings, context: Context) -> None:
        super().__init__(settings, context)
        self.parallel_share = settings.parallel_share
        encoder = context.image_encoder()
        heads, rest = divmod(encoder.patch_width, settings.head_width)
        if rest:
            raise InputError(
                f"The tower's width, {encoder.patch_width}, is no multiple of objective.head_width."
            )
        spec = context.resumed and context.resumed.captioner
        seen = None
        if not spec:
            spec = CaptionerSpec(
                layers=settings.layers,
                heads=heads,
                context_length=settings.context_length,
                tokenizer=tokenizers.describe(settings.tokenizer),
            )
            if settings.vocabulary == "seen":
                spec.rows = len(seen := context.seen_tokens(spec.text_form()))
        self.network = Network(encoder, captioner=spec)
        if seen is not None and self.network.captioner:
            self.network.captioner.vocabulary.choose(seen)
        view = context.corpus.settings.training_view(encoder.spec.size)
        self.inputs = Inputs((view,), (spec.text_form(),))

    def before_step(self, batches: list[Batch], step: Step) -> dict[str, float]:
        """Count the tokens that all ranks will predict."""
        assert self.network.captioner is not None
        counts = [self.network.captioner.predicted_tokens(batch.captions) for batch in batches]
        return {"caption": max(1, int(distributed.all_reduce_sum(torch.stack(counts).sum())))}

    def forward(self, batch: Batch) -> Output:
        """Return the cross-entropy of the captions' tokens."""
        assert self.network.captioner is not None
        pooled, patches = self.network.image.encode(batch.views[0])
        parallel = self.context.uniform("parallel", batch)[:, 0] < self.parallel_share
        loss, tokens = self.network.captioner(
            patches, batch.captions, devices.to_device_async(parallel, patches.device)
        )
        return Output({"caption": Term(loss, tokens)}, {}, {}, pooled)
