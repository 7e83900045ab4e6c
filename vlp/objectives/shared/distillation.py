"""Distillation from a trained model: of its features, its top words, or its in-batch softmax."""

from dataclasses import replace
from typing import Literal, NamedTuple, Self

import torch
import torch.nn.functional as F
from pydantic import (
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)
from torch import Tensor, nn

from vlp.config.settings import Settings
from vlp.data.batch import Batch, Inputs
from vlp.data.views import CentreView, FixedViews, RandomView, Replayed, View
from vlp.errors import InputError
from vlp.models.heads.adapter import Standardise
from vlp.models.image.encoder import ImageSettings
from vlp.models.io.weights import weights_digest
from vlp.models.network import Network
from vlp.objectives.base import Context, ObjectiveSettings, Preview, Term
from vlp.objectives.shared import frozen
from vlp.objectives.shared.image_only import Share
from vlp.objectives.shared.teacher_words import HeadWords, PairWords, TeacherWords
from vlp.utils import console

FEATURES_TERM = "teacher_features"
_IMAGES, _TEXTS = "teacher images", "teacher texts"
_USUAL = {"features": 4.0, "words": 0.5, "pairs": 0.75}


class DistilSettings(Settings):
    """The `objective.distil` section, which says what a student learns from its teacher."""

    features: NonNegativeFloat | None = None
    """The weight of 1 - cosine between the student's projected features and the teacher's. By
    default it is 4, unless the student's tower is locked."""
    words: Share | None = None
    """The share of a SuperClass target that the teacher's top words get. By default it is 0.5 if
    the teacher has a head."""
    pairs: Share | None = None
    """The share of a contrastive loss that follows the teacher's in-batch softmax. By default it
    is 0.75 if the teacher is a pair."""
    top_words: PositiveInt = 32
    """How many of the teacher's words each image keeps."""
    word_list: str | None = None
    """A file of the words that a pair scores. By default they are the captions' 2,000 commonest."""
    scale: PositiveFloat | None = None
    """The factor on a pair's cosines, in place of its own."""
    views: Literal["whole", "fresh"] | PositiveInt = "whole"
    """The teacher sees the `whole` image by its centre crop, the student's `fresh` crop at every
    step, or so many fixed crops, which the student then sees too."""
    cache: bool = True
    """Encode each view and caption once, into the cache. `fresh` crops are never cached."""
    image: ImageSettings = Field(default_factory=ImageSettings)
    """Changes to the teacher's image size, pooling and crop, with the keys of `model.image`."""

    @field_validator("views", mode="before")
    @classmethod
    def _names_every_choice(cls, value: object) -> object:
        if value not in ("whole", "fresh") and not (str(value).isdecimal() and int(str(value))):
            raise ValueError("it should be whole, fresh or a number of crops from 1")
        return value

    @model_validator(mode="after")
    def _names_no_tower(self) -> Self:
        if self.image.name or self.image.args:
            raise ValueError("objective.teacher names the teacher; leave out image.name and args")
        return self


class StudentSettings(ObjectiveSettings):
    """The keys of every method that can learn from a teacher."""

    teacher: str | None = None
    """A model to distil, as `vlp.load` takes it. A recipe's name is trained first, on the same
    data, into `teacher/` in the run's folder."""
    distil: DistilSettings = Field(default_factory=DistilSettings)

    def forms_learned(self) -> set[str]:
        """Return the forms of distillation that the method takes, beside that of features."""
        return set()

    @model_validator(mode="after")
    def _has_its_teacher(self) -> Self:
        if not self.teacher and self.distil != DistilSettings():
            raise ValueError("distil needs a teacher; add objective.teacher=MODEL")
        return self


class Lesson(NamedTuple):
    """What the teacher makes of one micro-batch."""

    features: Tensor
    texts: Tensor | None


class Distillation(nn.Module):
    """A run's teacher, and the student's projection onto its features.

    `takes` holds the forms that the student can learn. The teacher is no submodule, so that neither
    the optimiser nor a checkpoint holds it.
    """

    digest: Tensor  # This tells a resumed run whether its teacher is still the same.
    centre: Tensor  # This is the mean of a pair's image vectors.

    def __init__(
        self, keys: StudentSettings, context: Context, width: int, takes: set[str]
    ) -> None:
        super().__init__()
        assert context.teacher is not None
        self.settings = keys.distil
        self.name = keys.teacher
        self.context = context
        self._teacher = [teacher := context.teacher.eval().requires_grad_(False)]
        self._lessons: dict[int, Lesson] = {}
        self.features, self.words, self.pairs = self._weights(takes)
        self.projection = nn.Linear(width, teacher.image.width) if self.features else None
        self.standardise = Standardise(teacher.image.width)
        self.register_buffer("digest", torch.zeros(12, dtype=torch.int64))
        self.register_buffer(
            "centre", torch.zeros(teacher.joint.spec.embed_dim if teacher.joint else 1)
        )
        own_scale = teacher.joint.temperature.log_scale.exp().item() if teacher.joint else 1.0
        self.scale = self.settings.scale or own_scale
        self._stored: FixedViews | None = None

    def _weights(self, takes: set[str]) -> list[float]:
        (teacher,) = self._teacher
        has_head = teacher.head is not None and teacher.head.spec.reads == "pooled"
        has_pair = teacher.joint is not None
        is_usual = {"features": True, "words": has_head, "pairs": has_pair}
        is_possible = is_usual | {"words": has_head or has_pair}
        weights = []
        for form, usual in _USUAL.items():
            weight = getattr(self.settings, form)
            if weight is None:
                weight = usual * (is_usual[form] and form in takes)
            if weight and form not in takes:
                raise InputError(
                    f"This student cannot learn objective.distil.{form}. It takes: "
                    f"{', '.join(sorted(takes)) or 'nothing'}."
                )
            if weight and not is_possible[form]:
                needed = "text encoder" if form == "pairs" else "head or text encoder"
                raise InputError(
                    f"objective.distil.{form} needs a teacher with a {needed}, and {self.name} "
                    "has none. Set it to 0, or name another teacher."
                )
            weights.append(weight)
        if not any(weights):
            raise InputError(
                f"This student would learn nothing from {self.name}. Check objective.distil, or "
                "name a teacher with a text side."
            )
        return weights

    @property
    def teacher(self) -> Network:
        """The teacher, which moves to the run's device when it is first needed there."""
        (teacher,) = self._teacher
        if next(teacher.parameters()).device != self.centre.device:
            teacher.to(self.centre.device)
        return teacher

    def teacher_words(self) -> TeacherWords | None:
        """Return the source of the teacher's words, if the student learns them."""
        teacher, listed = self.teacher, self.settings.word_list
        if not self.words:
            return None
        if teacher.head and teacher.head.spec.reads == "pooled" and not listed:
            return HeadWords(teacher.head)
        if teacher.joint is None:
            raise InputError(f"{self.name} has no text encoder for objective.distil.word_list.")
        return PairWords(teacher.joint, self.scale, listed, self.context)

    def added_to(self, inputs: Inputs) -> Inputs:
        """Return a student's inputs with the teacher's view last, and its form of the caption."""
        student, *others = inputs.views
        centre = CentreView.of(self.teacher.image.spec)
        views = self.settings.views
        seen: View = centre
        self._stored = FixedViews(centre, RandomView(centre.size))
        if views != "whole":
            if not isinstance(student, RandomView):
                raise InputError("A locked tower has no crops to share. Leave out distil.views.")
            crops = replace(student, size=centre.size)
            seen = Replayed(crops)
            self._stored = None
            if views != "fresh":
                self._stored = FixedViews(centre, crops, views, skips_centre=True)
                seen = Replayed(self._stored)
                student = replace(self._stored, others=student)
        joint = self.teacher.joint
        texts = (joint.spec.text_form(),) if joint and self.pairs else ()
        return replace(inputs, views=(student, *others, seen), texts=(*inputs.texts, *texts))

    def check_teacher(self) -> None:
        """Note the teacher of a new run, and refuse to resume with another."""
        digest = self.digest.new_tensor(list(bytes.fromhex(self.teacher.digest())))
        if self.context.resumed and not digest.equal(self.digest):
            raise InputError(
                f"{self.name} is not the teacher that this run began with: its weights or its "
                "preprocessing have changed. Restore it, or choose another run_dir."
            )
        self.digest.copy_(digest)

    def prepared(self, inputs: Inputs) -> Inputs:
        """Cache the teacher's features, fit their mean and deviation, and return the new inputs."""
        context, teacher = self.context, self.teacher
        cached = dict(inputs.cached)
        if self.settings.cache and self._stored:
            what = "The teacher's features"
            if images := frozen.cached_images(teacher.image, self._stored, context, what):
                cached[_IMAGES] = images
                inputs = replace(inputs, views=inputs.views[:-1])
        if self.settings.cache and self.pairs and (joint := teacher.joint):
            digest = weights_digest(joint, joint.spec.model_dump_json())
            form = joint.spec.text_form()
            if texts := frozen.cached_captions(joint.text_vectors, digest, form, context):
                cached[_TEXTS] = texts
        inputs = replace(inputs, cached=cached)
        if not context.resumed and (self.features or self.words):
            features = frozen.first_features(self._image_features, inputs, context)
            self.standardise.fit(features)
            if teacher.joint:
                vectors = teacher.joint.image_vectors(features.to(context.device))
                self.centre.copy_(vectors.mean(0))
        forms = {"features": self.features, "words": self.words, "pairs": self.pairs}
        taught = ", ".join(f"{form} {weight:g}" for form, weight in forms.items() if weight)
        console.note(f"{self.name} teaches: {taught}")
        return inputs

    def _image_features(self, batch: Batch) -> Tensor:
        if _IMAGES in batch.targets:
            return batch.targets[_IMAGES]
        return self.teacher.image.infer(batch.views[-1]).float()

    @torch.no_grad()
    def lesson(self, batch: Batch) -> Lesson:
        """Return the teacher's features of a micro-batch, from the step's preview if it had one."""
        if lesson := self._lessons.get(int(batch.positions[0])):
            return lesson
        texts = batch.targets.get(_TEXTS)
        if texts is None and self.pairs and (joint := self.teacher.joint):
            texts = joint.text_vectors(batch.texts[-1])
        return Lesson(self._image_features(batch), texts)

    def preview(self, preview: Preview) -> None:
        """Run a live teacher once for the step, since a micro-batch may go forward twice."""
        self._lessons = {}

        def keep(batch: Batch) -> Tensor:
            lesson = self._lessons[int(batch.positions[0])] = self.lesson(batch)
            return lesson.features

        preview(keep)

    def forward(self, features: Tensor, lesson: Lesson) -> dict[str, Term]:
        """Return the term by which the student's features follow the teacher's, if they do."""
        if self.projection is None:
            return {}
        cosines = F.cosine_similarity(
            self.projection(features).float(), self.standardise(lesson.features)
        )
        return {FEATURES_TERM: Term(self.features * (1 - cosines).sum(), len(features))}

    @torch.no_grad()
    def pair_vectors(self, lesson: Lesson) -> dict[str, Tensor]:
        """Return the teacher's unit vectors, which are gathered with the student's."""
        joint = self.teacher.joint
        if joint is None or lesson.texts is None:
            return {}
        images = joint.image_vectors(lesson.features)
        return {"teacher_images": images, "teacher_texts": lesson.texts}
