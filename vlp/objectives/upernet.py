"""Semantic segmentation with UperNet, on a ViT's or a ConvNet's feature maps."""

import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor

from vlp import distributed
from vlp.data.annotators.segments import Segments
from vlp.data.batch import Batch, Inputs
from vlp.data.corpus import Corpus
from vlp.data.images.colour import Colour
from vlp.data.labels.legend import Legend
from vlp.data.labels.segmentation_maps import CLASS_MEMBER
from vlp.data.views import RandomView
from vlp.errors import InputError
from vlp.models.heads.segmenter import SegmenterSpec
from vlp.models.network import Network
from vlp.objectives.base import Context, Output, Step, Term
from vlp.objectives.shared.transfer import ScaledSettings, Transfer

# These are the ranges of mmsegmentation's photometric distortion.
_COLOUR = Colour(jitter=(0.125, 0.5, 0.5, 0.1), jitter_share=0.5)
_LEAST_SHARE = 1e-3  # This floor keeps a few stray pixels from dominating a step.


class UperNetSettings(ScaledSettings):
    """The keys of `objective` for UperNet."""

    classes: int | None = Field(default=None, ge=2)
    """The number of classes, for shards that do not list the classes of their masks."""
    ignore: NonNegativeInt | list[NonNegativeInt] | None = None
    """Mask values that are not classes, besides 255 and those of the build. ADE20K's is 0."""
    scales: tuple[PositiveFloat, PositiveFloat] = (0.5, 2.0)
    """The range of an image's shorter side, in multiples of the crop's."""
    width: PositiveInt = 768
    """The number of channels in the decoder."""
    auxiliary_width: PositiveInt = 256
    """The number of channels in the auxiliary head."""
    auxiliary_weight: NonNegativeFloat = 0.4
    """The weight of the auxiliary head's loss."""
    balance: float = Field(default=0.0, ge=0, le=1)
    """Class balancing: a pixel's weight is its class's frequency in the step ** -balance. 0 turns
    it off. A short run needs it to learn rare classes at all."""
    dropout: float = Field(default=0.1, ge=0, lt=1)
    """The dropout rate before each head's classifier."""
    batch_norm: bool = True
    """Use BatchNorm, as published. Otherwise each image is normalised by itself, which gives one
    result on any layout."""


def _legend(settings: UperNetSettings, corpus: Corpus) -> Legend:
    hint = "Build the shards with the `masks` option, which names the folder of masks"
    corpus.require(lambda sample: sample.member(CLASS_MEMBER), "masks", hint)
    ignore = [settings.ignore] if isinstance(settings.ignore, int) else settings.ignore or []
    if (stored := corpus.legend()) is None:
        if settings.classes is None:
            raise InputError(
                "The shards do not list their masks' classes. Add objective.classes=N."
            )
        return Legend.numbered(settings.classes, ignore)
    legend = stored.ignoring(ignore)
    if settings.classes not in (None, len(legend)):
        raise InputError(
            f"The shards' masks have {len(legend):,} classes, and objective.classes is "
            f"{settings.classes}. Set it to null, or correct objective.ignore."
        )
    return legend


class UperNet(Transfer):
    """UperNet fuses a pyramid of feature maps to predict a class for each pixel.

    Paper: Unified Perceptual Parsing for Scene Understanding, https://arxiv.org/abs/1807.10221.
    """

    Settings = UperNetSettings

    @classmethod
    def least_batch_for(cls, settings: UperNetSettings) -> int:
        """Return 2 with BatchNorm, since pyramid pooling leaves it one value for each image."""
        return max(cls.least_batch, 2 if settings.batch_norm else 1)

    def __init__(self, settings: UperNetSettings, context: Context) -> None:
        super().__init__(settings, context)
        legend = distributed.on_leader(lambda: _legend(settings, context.corpus))
        encoder = self.tower(settings)
        self.void = len(legend)
        self.balance = settings.balance
        self._by_class: Tensor | None = None
        self.weights = {"segmentation": 1.0, "auxiliary": settings.auxiliary_weight}
        sizes = settings.model_dump(include={"width", "auxiliary_width", "dropout", "batch_norm"})
        self.network = Network(encoder, segmenter=SegmenterSpec(**vars(legend), **sizes))
        view = self.unscaled_view(RandomView(encoder.spec.size, flip=True, colour=_COLOUR))
        self.inputs = Inputs(
            annotator=Segments(
                view.size, settings.scales, view.flip, view.colour, encoder.spec.mean, legend
            )
        )

    def before_step(self, batches: list[Batch], step: Step) -> dict[str, float]:
        """Count the labelled pixels of all ranks, and set the classes' weights from them."""
        labels = torch.cat([batch.targets["labels"].flatten() for batch in batches])
        counts = distributed.all_reduce_sum(
            torch.bincount(labels.int(), minlength=self.void + 1)[: self.void]
        )
        pixels = max(1, int(counts.sum()))
        if self.balance:
            by_class = (counts / pixels).clamp_min(_LEAST_SHARE) ** -self.balance
            self._by_class = by_class * pixels / (by_class * counts).sum().clamp_min(1)
        return dict.fromkeys(self.weights, pixels)

    def forward(self, batch: Batch) -> Output:
        """Return both heads' cross-entropy, and the pixel accuracy for the log."""
        assert self.network.segmenter is not None
        labels = batch.targets["labels"].long()
        heads = self.network.segmenter(self.network.image, batch.views[0])
        pixels = (labels != self.void).sum()
        terms = {}
        for (name, weight), logits in zip(self.weights.items(), heads, strict=True):
            loss = F.cross_entropy(
                logits.float(), labels, self._by_class, ignore_index=self.void, reduction="sum"
            )
            terms[name] = Term(weight * loss, pixels)
        right = Term((heads[0].max(1).indices == labels).sum(), pixels)
        return Output(terms, {}, {"pixel_accuracy": right})
