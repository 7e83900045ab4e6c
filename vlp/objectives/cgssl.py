"""CG-SSL: iBOT, then concept tokens that explain an image, then their regions across views.

This is a reconstruction from the paper's abstract and its authors' public replies. docs/methods.md
says which parts they state, and which are choices.
"""

from typing import Self

import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator
from torch import Tensor, nn

from vlp.data.batch import Batch
from vlp.data.overlap import Overlap
from vlp.errors import InputError
from vlp.losses.distillation import distillation
from vlp.losses.slots import mixture_error
from vlp.models.heads.concepts import Concepts, ConceptsSpec
from vlp.models.projectors import DinoHead
from vlp.objectives.base import Context, Output, Rate, Step, Term
from vlp.objectives.ibot import Ibot, IbotSettings
from vlp.objectives.shared.collapse_signs import CONCEPT_SIGNS
from vlp.objectives.shared.image_only import Share, asymmetric
from vlp.objectives.shared.teacher import Centre, mean_row

Weight = NonNegativeFloat

_LEAST_REGION = 0.02
_LARGE_REGION = 0.1


class CgSslSettings(IbotSettings):
    """The keys of `objective` for CG-SSL: iBOT's, and those of the concept tokens."""

    concepts: int = Field(default=4, ge=2)
    """The number of concept tokens for each image."""
    concept_layers: PositiveInt = 2
    """The depth of the clustering module, which refines the concept tokens."""
    concept_heads: PositiveInt | None = None
    """The clustering module's attention heads. The default is the tower's width over 64."""
    concept_prototypes: int = Field(default=8192, ge=2)
    """The number of prototypes in the concept tokens' head."""
    decoder_width: int | None = Field(default=None, gt=0, multiple_of=4)
    """The hidden width of the feature decoder. The default is twice the tower's width."""
    reconstruction_softness: PositiveFloat = 0.1
    """Concepts share a patch if their squared errors on it differ by less than about this."""
    concept_lr: PositiveFloat = 1.0
    """A factor on the learning rate of the clustering module and decoder, which start late."""
    slot_attention: bool = False
    """Let the concepts compete for patches, as in the authors' ablation with Slot Attention."""
    phases: tuple[Share, Share] | None = None
    """The fractions of the run at which phases 2 and 3 begin. The default is 0.3 and 0.6, or with
    `init_from` 0 and 3/7."""
    weights: tuple[Weight, Weight, Weight, Weight, Weight] = (1.0, 1.0, 1.0, 1.0, 1.0)
    """The weights of the class, patch, concept, reconstruction and region terms."""

    @model_validator(mode="after")
    def _in_order(self) -> Self:
        if self.phases and self.phases[0] > self.phases[1]:
            raise ValueError("phase 3 cannot begin before phase 2")
        return self


class CgSsl(Ibot):
    """CG-SSL adds concept tokens to iBOT in three phases, whose losses accumulate.

    Paper: Atito et al., CG-SSL: Concept-Guided Self-Supervised Learning, NeurIPS 2025.
    """

    Settings = CgSslSettings
    views = asymmetric(0.25, overlapping=True)
    continues = ("ibot", "cgssl")
    collapse_signs = (*Ibot.collapse_signs, *CONCEPT_SIGNS)
    terms = ("class", "patch", "concept", "reconstruction", "region")

    def __init__(self, settings: CgSslSettings, context: Context) -> None:
        super().__init__(settings, context)
        self.starts = settings.phases or ((0.0, 3 / 7) if context.init_from else (0.3, 0.6))
        width = self.student.patch_width
        spec = ConceptsSpec(
            count=settings.concepts,
            layers=settings.concept_layers,
            heads=settings.concept_heads or max(1, width // 64),
            cells=self.student.cells,
            decoder_width=settings.decoder_width or 2 * width,
            slot_attention=settings.slot_attention,
            softness=settings.reconstruction_softness,
        )
        if width % spec.heads:
            raise InputError(
                f"The tower's width, {width}, is no multiple of objective.concept_heads."
            )
        self.concepts = Concepts(spec, width)
        self.concept_head = DinoHead([width, *settings.projector], settings.concept_prototypes)
        self.teacher.copy(concepts=self.concepts, concept_head=self.concept_head)
        self.network.concepts = self.teacher.concepts
        # With one centre for all, a token could win by naming its own index, whatever the image.
        self.concept_centre = Centre(settings.concepts, settings.concept_prototypes)
        self.region_centre = Centre(settings.concept_prototypes)

    @property
    def phase(self) -> int:
        """The current phase of the curriculum: 1, 2 or 3."""
        return 1 + sum(self.step.progress >= start for start in self.starts)

    def rate(self, name: str, parameter: nn.Parameter) -> Rate:
        """Apply `concept_lr` to the clustering module and the decoder."""
        return Rate(self.settings.concept_lr if name.startswith("concepts.") else 1.0)

    def before_step(self, batches: list[Batch], step: Step) -> dict[str, float] | None:
        """Return the terms' counts, except in phase 3, where a pass must count the regions."""
        return dict.fromkeys(self.terms, step.batch_size) if self.phase < 3 else None

    def forward(self, batch: Batch) -> Output:
        """Return the weighted terms of the current phase and of the earlier ones."""
        output, student, teacher = self.distil(batch)
        output.statistics["phase"] = Term(torch.full((), self.phase, device=student.device), 1)
        if self.phase >= 2:
            masks = self._discover(output, student, teacher)
        if self.phase == 3:
            overlap = Overlap(batch.crops[:2], self.side, student.device)
            self._align(output, overlap, masks, student, teacher)
        weights = dict(zip(self.terms, self.settings.weights, strict=True))
        return output._replace(
            terms={n: Term(weights[n] * t.sum, t.over) for n, t in output.terms.items()}
        )

    def _discover(self, output: Output, student: Tensor, teacher: Tensor) -> Tensor:
        """Add phase 2's concept and reconstruction terms, and return the teacher's masks."""
        samples = len(student) // 2
        tokens, shares, features = self.concepts(student)
        teacher_tokens, masks = self.teacher.concepts.tokens_and_masks(teacher)
        teacher_scores = self.teacher.concept_head(teacher_tokens)
        targets = self.concept_centre(teacher_scores, self.teacher_temperature)
        concept = distillation(self.concept_head(tokens), targets).mean()
        output.terms["concept"] = Term(samples * concept, samples)
        errors = mixture_error(
            shares, features, teacher.float(), self.settings.reconstruction_softness
        )
        output.terms["reconstruction"] = Term(samples * errors.mean(), samples)
        output.statistics["centre/concept"] = Term(teacher_scores.sum(0), len(teacher_scores))
        if self.step.logged:
            output.statistics.update(_concept_health(teacher_tokens, masks))
        return masks

    def _align(
        self, output: Output, overlap: Overlap, masks: Tensor, student: Tensor, teacher: Tensor
    ) -> None:
        """Add phase 3's term, which matches each of the teacher's regions in the other view."""
        regions, student_patches, teacher_patches = (
            overlap.align(each.unflatten(0, (2, -1))) for each in (masks, student, teacher)
        )
        counted = (regions.mean(2) >= _LEAST_REGION) & overlap.exists[:, None]
        means = (regions / regions.sum(2, keepdim=True).clamp_min(1e-6)).mT
        teacher_scores = self.teacher.concept_head(means @ teacher_patches)
        targets = self.region_centre(teacher_scores, self.teacher_temperature)
        losses = distillation(self.concept_head(means @ student_patches.flip(0)), targets)
        output.terms["region"] = Term((losses * counted).sum(), counted.sum())
        output.statistics["centre/region"] = Term(
            (teacher_scores * counted[..., None]).sum((0, 1, 2)), counted.sum()
        )

    def before_update(self, norms: dict[str, float], step: Step) -> dict[str, float]:
        """Also freeze the concept modules in phase 1, so that weight decay leaves them alone."""
        waiting = self.frozen(self.concepts, self.concept_head) if self.phase == 1 else {}
        return super().before_update(norms, step) | waiting


def _concept_health(tokens: Tensor, masks: Tensor) -> dict[str, Term]:
    count = tokens.shape[1]
    unit = F.normalize(tokens.float(), dim=2)
    cosines = (unit.sum(1).square().sum(1) - count) / (count * (count - 1))
    held = F.one_hot(masks.argmax(2), count).float().mean(1)
    divided = (held >= _LARGE_REGION).sum(1) >= 2
    return {
        "use/concepts": mean_row(masks),
        "concept_cosine": Term(cosines.sum(), len(tokens)),
        "divided_images": Term(divided.sum(), len(tokens)),
    }
