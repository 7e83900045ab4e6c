"""The base of the methods that can have frozen sides and a teacher."""

from typing import Any

from vlp.data.batch import Inputs
from vlp.objectives.base import Context, Objective, Preview
from vlp.objectives.shared.distillation import Distillation, StudentSettings


class Student(Objective):
    """An objective that learns from `objective.teacher` too, if the recipe names one."""

    def __init__(self, settings: Any, context: Context) -> None:
        super().__init__(settings, context)
        self.distillation: Distillation | None = None

    def find_teacher(self, settings: StudentSettings) -> None:
        """Set `distillation` if the run has a teacher, once the student has its `network`."""
        if self.context.teacher:
            tower = self.network.image
            trains = any(parameter.requires_grad for parameter in tower.parameters())
            forms = settings.forms_learned() | ({"features"} if trains else set())
            self.distillation = Distillation(settings, self.context, tower.width, forms)

    def with_teacher(self, inputs: Inputs) -> Inputs:
        """Return the student's inputs with what any teacher needs."""
        return self.distillation.added_to(inputs) if self.distillation else inputs

    def prepare(self) -> None:
        """Check the teacher, which is quick, and then cache whatever is frozen."""
        if self.distillation:
            self.distillation.check_teacher()
        self.prepare_frozen_sides()
        if self.distillation:
            self.inputs = self.distillation.prepared(self.inputs)

    def prepare_frozen_sides(self) -> None:
        """Cache the features of the student's own frozen encoders."""

    def preview_step(self, preview: Preview) -> None:
        """Let the teacher see the step."""
        if self.distillation:
            self.distillation.preview(preview)
