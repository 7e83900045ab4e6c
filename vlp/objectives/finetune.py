"""Fine-tune the whole tower as a classifier, with MAE's recipe."""

import torch.nn.functional as F
from pydantic import Field, NonNegativeFloat

from vlp import distributed
from vlp.data.annotators.mixed_labels import MixedLabels, rand_augment
from vlp.data.batch import Batch, Inputs
from vlp.data.views import RandomView
from vlp.errors import InputError
from vlp.models.heads.classifier import ClassifierSpec
from vlp.models.network import Network
from vlp.objectives.base import Context, Output, Step, Term
from vlp.objectives.shared.transfer import Transfer, TransferSettings


class FineTuneSettings(TransferSettings):
    """The keys of `objective` for fine-tuning."""

    classes: int | None = Field(default=None, ge=2)
    """The number of classes, for shards that have no `classnames.txt`."""
    rand_augment: str | None = Field(
        default="rand-m9-mstd0.5-inc1", pattern=r"^rand(-[a-z]+[\d.]+)*$"
    )
    """The RandAugment policy in timm's notation. `null` turns it off."""
    erase_share: float = Field(default=0.25, ge=0, le=1)
    """The fraction of the images in which a rectangle is replaced by noise."""
    mixup: NonNegativeFloat = 0.8
    """The parameter of mixup's beta distribution. 0 turns it off."""
    cutmix: NonNegativeFloat = 1.0
    """The same for CutMix. If both are on, each step takes one of them at even odds."""
    smoothing: float = Field(default=0.1, ge=0, lt=1)
    """The amount of label smoothing."""


class FineTune(Transfer):
    """Fine-tuning trains the tower and a linear classifier on class labels.

    The recipe is from Masked Autoencoders Are Scalable Vision Learners,
    https://arxiv.org/abs/2111.06377.
    """

    Settings = FineTuneSettings

    def __init__(self, settings: FineTuneSettings, context: Context) -> None:
        super().__init__(settings, context)
        classes = distributed.on_leader(lambda: context.corpus.classes(settings.classes))
        encoder = self.tower(settings)
        self.smoothing = settings.smoothing
        self.network = Network(encoder, classifier=ClassifierSpec(classes=classes, norm="layer"))
        spec = encoder.spec
        try:
            if settings.rand_augment:
                rand_augment(settings.rand_augment, spec.size, spec.mean)
        except (AssertionError, ValueError) as error:
            raise InputError(f"timm cannot read '{settings.rand_augment}'. Try rand-m9.") from error
        annotator = MixedLabels(
            view=context.corpus.settings.adjusted(RandomView(spec.size, (0.08, 1.0), flip=True)),
            classes=len(classes),
            mean=spec.mean,
            std=spec.std,
            policy=settings.rand_augment,
            batch_size=context.batch_size,
            seed=context.seed,
            **settings.model_dump(include={"erase_share", "mixup", "cutmix"}),
        )
        self.inputs = Inputs(annotator=annotator)

    def before_step(self, batches: list[Batch], step: Step) -> dict[str, float]:
        """Return the loss's divisor, which is the batch size."""
        return {"classification": step.batch_size}

    def forward(self, batch: Batch) -> Output:
        """Return the cross-entropy against each image's mix of two labels."""
        assert self.network.classifier is not None
        logits = self.network.classifier(self.network.image(batch.views[0])).float()
        first, second = (
            F.cross_entropy(
                logits, batch.targets[k], reduction="none", label_smoothing=self.smoothing
            )
            for k in ("labels", "others")
        )
        loss = second.lerp(first, batch.targets["shares"]).sum()
        return Output({"classification": Term(loss, len(batch))}, {}, {})
