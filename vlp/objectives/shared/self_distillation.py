"""The base of the methods in which a student matches a teacher's distribution over prototypes."""

from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import AfterValidator, PositiveFloat
from torch import Tensor

from vlp.errors import InputError
from vlp.losses.distillation import entropy_share
from vlp.models.network import Network
from vlp.models.patches import MaskToken
from vlp.models.projectors import Prototypes
from vlp.objectives.base import CollapseSign, Context, EditWeights, ObjectiveSettings, Step, Term
from vlp.objectives.shared.collapse_signs import PROTOTYPE_SIGNS
from vlp.objectives.shared.image_only import ImageOnly, Share, clipped
from vlp.objectives.shared.teacher import Teacher, mean_row
from vlp.utils.schedules import cosine, ramp


def _ascending(pair: tuple[float, float]) -> tuple[float, float]:
    if pair[0] > pair[1] or not pair[1]:
        raise ValueError("give the smaller share first, and a larger one above 0")
    return pair


ShareRange = Annotated[tuple[Share, Share], AfterValidator(_ascending)]


class DistillationSettings(ObjectiveSettings):
    """The keys that all self-distillation methods have."""

    momentum: Share = 0.996
    """The teacher's EMA momentum at the start. It rises to 1 on a cosine."""
    teacher_temperature: tuple[PositiveFloat, PositiveFloat] = (0.04, 0.04)
    """The teacher's temperature at the start, and after its warm-up."""
    temperature_warmup: Share = 0.0
    """The fraction of the run in which the teacher's temperature warms up."""
    frozen_prototypes: Share = 0.01
    """The first fraction of the run, in which the prototypes are frozen."""
    clip_each: PositiveFloat | None = 3.0
    """Clip each tensor's gradient to this norm. `null` clips none."""


class SelfDistillation(ImageOnly):
    """The base class of methods with a student and an EMA teacher. The teacher is the model."""

    collapse_signs: Sequence[CollapseSign] = PROTOTYPE_SIGNS

    def __init__(self, settings: Any, context: Context) -> None:
        super().__init__(settings, context)
        self.start_tower()
        self.student = self.network.image
        self.teacher = Teacher(image=self.student)
        self.network = Network(self.teacher.image)

    def start_tower(self) -> None:
        """Change the tower before the teacher copies it."""

    def new_mask_token(self) -> MaskToken:
        """Return the token that replaces masked patches, for a method that has a `mask_ratio`."""
        token = MaskToken(self.student, f"{self.settings.name}'s masking")
        if self.settings.mask_ratio[1] * (cells := self.student.cells) < 1:
            raise InputError(f"objective.mask_ratio hides none of the {cells} patches. Raise it.")
        return token

    @property
    def teacher_temperature(self) -> float:
        """The teacher's temperature in the current step."""
        start, end = self.settings.teacher_temperature
        return ramp(start, end, self.step.progress, self.settings.temperature_warmup)

    def before_update(self, norms: dict[str, float], step: Step) -> dict[str, float]:
        """Clip each gradient, and freeze the prototypes early in the run."""
        factors = clipped(norms, self.settings.clip_each)
        if step.progress < self.settings.frozen_prototypes:
            factors |= self.frozen(
                *(each for each in self.modules() if isinstance(each, Prototypes))
            )
        return factors

    def after_step(self, step: Step, statistics: dict[str, Tensor], edit: EditWeights) -> None:
        """Update the teacher, and move each `NAME_centre` to the statistic `centre/NAME`."""
        self.teacher.follow(cosine(self.settings.momentum, 1.0, step.progress), edit)
        for name, mean in statistics.items():
            if name.startswith("centre/"):
                getattr(self, f"{name.removeprefix('centre/')}_centre").follow(mean)

    def health(self, targets: Tensor) -> dict[str, Term]:
        """Return the statistics of the teacher's distributions in which a collapse shows."""
        if not self.step.logged:
            return {}
        entropies = entropy_share(targets)
        return {
            "use/prototypes": mean_row(targets),
            "teacher_entropy": Term(entropies.sum(), entropies.numel()),
        }
