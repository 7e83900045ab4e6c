"""SuperCLIP: CLIP on a tower's pooled features, plus SuperClass on the mean of its patches."""

from typing import Self

from pydantic import model_validator
from torch import Tensor

from vlp.data.batch import Batch
from vlp.objectives.base import Context, Output, Step, Term
from vlp.objectives.clip import Clip, ClipSettings
from vlp.objectives.superclass import BagClassification, SuperClassSettings


class SuperClipSettings(SuperClassSettings, ClipSettings):
    """The keys of `objective` for SuperCLIP: those of SuperClass and of CLIP."""

    @model_validator(mode="after")
    def _reads_pixels(self) -> Self:
        if self.cached_views:
            raise ValueError("superclip caches no views; leave out cached_views")
        return self

    def forms_learned(self) -> set[str]:
        """Return the forms of distillation of both."""
        return SuperClassSettings.forms_learned(self) | ClipSettings.forms_learned(self)


class SuperClip(Clip):
    """SuperCLIP adds SuperClass's loss to CLIP's, on one image tower.

    Paper: SuperCLIP: CLIP with Simple Classification Supervision, https://arxiv.org/abs/2512.14480.
    """

    Settings = SuperClipSettings

    def __init__(self, settings: SuperClipSettings, context: Context) -> None:
        super().__init__(settings, context)
        width = self.network.image.patch_width
        self.classifier = BagClassification(settings, context, width, True, self.distillation)
        self.network.head = self.classifier.head
        self.inputs = self.classifier.added_to(self.inputs)

    def before_step(self, batches: list[Batch], step: Step) -> None:
        """Add the step's captions to the IDF counts."""
        self.classifier.before_step([batch.texts[1] for batch in batches])

    def forward(self, batch: Batch) -> Output:
        """Classify the patch mean, and embed the pooled features and the captions."""
        pooled, patches = self.network.image.encode(batch.views[0])
        taught = self.classifier.taught(batch)
        classified = self.classifier.output(patches.mean(1), batch.texts[1], taught)
        paired = self.paired(pooled, batch)
        return Output(
            classified.terms | paired.terms, classified.features | paired.features, {}, pooled
        )

    def batch_loss(self, features: dict[str, Tensor], own: slice) -> dict[str, Term]:
        """Return the contrastive loss, and the two-way loss if that is in use."""
        return super().batch_loss(features, own) | self.classifier.batch_loss(features, own)
