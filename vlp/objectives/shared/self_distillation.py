"""The base of the methods in which a student matches its teacher's choice among prototypes."""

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
    momentum: Share = 0.996
    """Of the teacher at the start; it rises to 1."""
    teacher_temperature: tuple[PositiveFloat, PositiveFloat] = (0.04, 0.04)
    """At the start, and after its warm-up."""
    temperature_warmup: Share = 0.0
    """That warm-up's share of the run."""
    frozen_prototypes: Share = 0.01
    """The share of the run in which the prototypes do not move."""
    clip_each: PositiveFloat | None = 3.0
    """Scale each tensor's gradient down to this norm."""


class SelfDistillation(ImageOnly):
    """The run's model is the teacher."""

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
        """For a method that hides `mask_ratio` of the patches."""
        token = MaskToken(self.student, f"{self.settings.name}'s masking")
        if self.settings.mask_ratio[1] * (cells := self.student.cells) < 1:
            raise InputError(f"objective.mask_ratio hides none of the {cells} patches. Raise it.")
        return token

    @property
    def teacher_temperature(self) -> float:
        start, end = self.settings.teacher_temperature
        return ramp(start, end, self.step.progress, self.settings.temperature_warmup)

    def before_update(self, norms: dict[str, float], step: Step) -> dict[str, float]:
        factors = clipped(norms, self.settings.clip_each)
        if step.progress < self.settings.frozen_prototypes:
            factors |= self.frozen(
                *(each for each in self.modules() if isinstance(each, Prototypes))
            )
        return factors

    def after_step(self, step: Step, statistics: dict[str, Tensor], edit: EditWeights) -> None:
        """Each statistic `centre/NAME` moves the centre of that name."""
        self.teacher.follow(cosine(self.settings.momentum, 1.0, step.progress), edit)
        for name, mean in statistics.items():
            if name.startswith("centre/"):
                getattr(self, f"{name.removeprefix('centre/')}_centre").follow(mean)

    def health(self, targets: Tensor) -> dict[str, Term]:
        """Statistics of the teacher's distributions, by which a collapse shows."""
        if not self.step.logged:
            return {}
        entropies = entropy_share(targets)
        return {
            "use/prototypes": mean_row(targets),
            "teacher_entropy": Term(entropies.sum(), entropies.numel()),
        }
