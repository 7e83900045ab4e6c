"""SuperClass: classify an image into the subwords of its caption, weighted by their IDF."""

from torch import Tensor

from vlp.data.batch import Batch, Inputs
from vlp.data.views import View
from vlp.models.image.encoder import ImageEncoder
from vlp.models.network import Network
from vlp.objectives.base import Context, Output, Preview, Step, Term
from vlp.objectives.shared.bag_classification import BagClassification
from vlp.objectives.shared.bag_settings import SuperClassSettings
from vlp.objectives.shared.distillation import FEATURES_TERM
from vlp.objectives.shared.student import Student

__all__ = ["BagClassification", "SuperClass", "SuperClassSettings"]


class SuperClass(Student):
    """SuperClass trains a tower to predict which subwords its image's caption holds.

    Paper: Classification Done Right for Vision-Language Pre-Training,
    https://arxiv.org/abs/2411.03313.
    """

    Settings = SuperClassSettings
    takes_any_size = True

    @classmethod
    def least_batch_for(cls, settings: SuperClassSettings) -> int:
        """Return 2 for the two-way loss, which also ranks the samples of a batch."""
        return max(cls.least_batch, 2 if settings.couples_samples else 1)

    @classmethod
    def reads_captions(cls, settings: SuperClassSettings) -> bool:
        """Whether the data must have captions, which a teacher's words can stand in for."""
        return not settings.teacher or settings.distil.words == 0

    def __init__(self, settings: SuperClassSettings, context: Context) -> None:
        super().__init__(settings, context)
        start = context.start(text=False)
        self.network = Network(encoder := start.image)
        view = self.first_view(encoder)
        self.find_teacher(settings)
        self.classifier = BagClassification(
            settings, context, encoder.width, distillation=self.distillation
        )
        if start.head:
            self.classifier.continue_from(start.head, context.init_from)
        self.network.head = self.classifier.head
        self.inputs = self.classifier.added_to(self.with_teacher(Inputs((view,))))

    def first_view(self, encoder: ImageEncoder) -> View:
        """Return the view that the tower gets."""
        return self.context.corpus.settings.training_view(encoder.spec.size)

    @property
    def couples_samples(self) -> bool:
        """Whether the loss is the two-way loss."""
        return self.classifier.couples_samples

    def before_step(self, batches: list[Batch], step: Step) -> dict[str, float]:
        """Count the captions' tokens, and return the loss's divisor."""
        self.classifier.before_step([batch.captions for batch in batches])
        counts: dict[str, float] = {"classification": step.batch_size}
        has_term = self.distillation and self.distillation.features
        return counts | {FEATURES_TERM: step.batch_size} if has_term else counts

    def preview_step(self, preview: Preview) -> None:
        """Let any teacher see the step, and count its words for images without captions."""
        super().preview_step(preview)
        self.classifier.count_stand_ins(preview)

    def features(self, batch: Batch) -> Tensor:
        """Return the tower's pooled features."""
        return self.network.image(batch.views[0])

    def forward(self, batch: Batch) -> Output:
        """Classify the pooled features into the captions' tokens."""
        features = self.features(batch)
        output = self.classifier.output(features, batch.captions, self.classifier.taught(batch))
        if distillation := self.distillation:
            output.terms.update(distillation(features, distillation.lesson(batch)))
        return output

    def batch_loss(self, features: dict[str, Tensor], own: slice) -> dict[str, Term]:
        """Return the two-way loss, if that is the one in use."""
        return self.classifier.batch_loss(features, own)
