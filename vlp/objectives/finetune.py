"""Fine-tune the whole tower as a classifier, in MAE's way."""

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
    classes: int | None = Field(default=None, ge=2)
    """How many there are, where the shards have no `classnames.txt`."""
    rand_augment: str | None = Field(
        default="rand-m9-mstd0.5-inc1", pattern=r"^rand(-[a-z]+[\d.]+)*$"
    )
    """In timm's notation; `null` for none."""
    erase_share: float = Field(default=0.25, ge=0, le=1)
    """Of the images, in which a rectangle is replaced by noise."""
    mixup: NonNegativeFloat = 0.8
    """Its beta distribution's parameter; 0 for none."""
    cutmix: NonNegativeFloat = 1.0
    """Likewise. With both, each step takes one at even odds."""
    smoothing: float = Field(default=0.1, ge=0, lt=1)
    """Of the labels."""


class FineTune(Transfer):
    Settings = FineTuneSettings

    def __init__(self, settings: FineTuneSettings, context: Context) -> None:
        super().__init__(settings, context)
        classes = distributed.on_leader(lambda: context.corpus.classes(settings.classes))
        encoder, self.smoothing = self.tower(settings), settings.smoothing
        self.network = Network(encoder, classifier=ClassifierSpec(classes=classes, norm="layer"))
        spec = encoder.spec
        try:
            if settings.rand_augment:
                rand_augment(settings.rand_augment, spec.size, spec.mean)
        except (AssertionError, ValueError):
            raise InputError(f"timm cannot read '{settings.rand_augment}'. Try rand-m9.") from None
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
        return {"classification": step.batch_size}

    def forward(self, batch: Batch) -> Output:
        assert self.network.classifier is not None
        logits = self.network.classifier(self.network.image(batch.views[0])).float()
        own, other = (
            F.cross_entropy(
                logits, batch.targets[k], reduction="none", label_smoothing=self.smoothing
            )
            for k in ("labels", "others")
        )
        loss = other.lerp(own, batch.targets["shares"]).sum()
        return Output({"classification": Term(loss, len(batch))}, {}, {})
