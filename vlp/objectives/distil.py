"""Distillation of features alone, which needs no captions."""

from vlp.data.batch import Batch, Inputs
from vlp.errors import InputError
from vlp.models.network import Network
from vlp.objectives.base import Context, Output, Step
from vlp.objectives.shared.distillation import FEATURES_TERM, StudentSettings
from vlp.objectives.shared.student import Student


class Distil(Student):
    """A tower learns to give a teacher's features, through a linear map that is then dropped."""

    Settings = StudentSettings
    needs_captions = False
    takes_any_size = True
    why_not_in_sum = "it has a teacher; give objective.teacher to superclass or clip instead"

    def __init__(self, settings: StudentSettings, context: Context) -> None:
        if not settings.teacher:
            raise InputError("Distillation needs a teacher. Add objective.teacher=MODEL.")
        super().__init__(settings, context)
        self.network = Network(encoder := context.image_encoder())
        self.find_teacher(settings)
        view = context.corpus.settings.training_view(encoder.spec.size)
        self.inputs = self.with_teacher(Inputs((view,)))

    @property
    def reads_pooled_only(self) -> bool:
        """True, since no patch token is read."""
        return True

    def before_step(self, batches: list[Batch], step: Step) -> dict[str, float]:
        """Return the loss's divisor."""
        return {FEATURES_TERM: step.batch_size}

    def forward(self, batch: Batch) -> Output:
        """Compare the student's features with the teacher's."""
        assert self.distillation is not None
        features = self.network.image(batch.views[0])
        return Output(
            self.distillation(features, self.distillation.lesson(batch)), {}, {}, features
        )
