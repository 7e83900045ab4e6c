"""CLIP, which is also the base of the other contrastive image-text methods."""

import math
from dataclasses import replace
from typing import Any, ClassVar, Literal, Self

import torch.nn.functional as F
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from vlp.data.batch import Batch, Inputs
from vlp.data.views import View
from vlp.errors import InputError
from vlp.losses.contrastive import clip_loss, pair_distillation_loss, siglip_loss
from vlp.models.heads.contrastive import JointSpace, JointSpec, Temperature
from vlp.models.image import locking
from vlp.models.image.encoder import ImageEncoder
from vlp.models.io.weights import weights_digest
from vlp.models.network import Network
from vlp.models.text import pretrained
from vlp.models.text.encoder import TextEncoder
from vlp.objectives.base import (
    Context,
    EditWeights,
    ObjectiveSettings,
    Output,
    Rate,
    Step,
    Term,
)
from vlp.objectives.shared import frozen
from vlp.objectives.shared.adaptation import AdaptationSettings, adapt
from vlp.objectives.shared.cached_blocks import CachedBlocks
from vlp.objectives.shared.distillation import StudentSettings
from vlp.objectives.shared.pairing import Pairing
from vlp.objectives.shared.student import Student
from vlp.text import tokenizers
from vlp.utils import console

_MAX_SCALE = 100.0
_CACHED_TEXTS = "text features"


class ClipSettings(StudentSettings, AdaptationSettings):
    """The keys of `objective` for CLIP and SigLIP."""

    embed_dim: int = Field(default=512, gt=0)
    """The width of the space that images and texts share."""
    vocabulary: Literal["full", "seen"] = "full"
    """The text tower embeds every token, or only those in the training captions."""
    cached_views: PositiveInt | None = None
    """Train on so many fixed views of each image: the centre crop, and then random crops. What the
    locked blocks of both towers give is then cached, and a step runs only the others."""
    group_positives: bool = True
    """Samples of one group, or with one caption, match each other and are not negatives."""

    def forms_learned(self) -> set[str]:
        """Return the forms of distillation that a contrastive loss takes."""
        return {"pairs"}


class Clip(Student):
    """CLIP trains two towers so that an image and its caption pick each other out of the batch.

    Paper: Learning Transferable Visual Models From Natural Language Supervision,
    https://arxiv.org/abs/2103.00020.
    """

    Settings: ClassVar[type[ObjectiveSettings]] = ClipSettings
    takes_any_size = True
    least_batch = 2
    takes_text_tower = True
    """Whether the text tower of `init_from`, if it has one, is trained further."""

    max_log_scale: Tensor

    def __init__(self, settings: ClipSettings, context: Context, sigmoid: bool = False) -> None:
        super().__init__(settings, context)
        takes_text = self.takes_text_tower and not context.model.text.name
        start = context.start(takes_text)
        self.network = Network(start.image)
        pair = start.joint if takes_text else None
        if pair:
            self.network.joint = _continued(pair, sigmoid, context)
        else:
            keys = self.joint_keys() | {"sigmoid": sigmoid}
            self.network.joint = _fresh(settings, context, start.image.width, keys)
        self.adapts_a_pair = pair is not None
        self._rates = adapt(start.image, self.joint, settings, context, self.adapts_a_pair)
        self._pairing = Pairing(self.joint, context, settings.group_positives)
        self.cached_blocks: CachedBlocks | None = None
        # A published scale above CLIP's ceiling is not pulled down to it.
        ceiling = self.joint.temperature.log_scale.detach().clamp_min(math.log(_MAX_SCALE))
        self.register_buffer("max_log_scale", ceiling)
        self.find_teacher(settings)
        view = self.first_view(settings, start.image)
        inputs = Inputs((view,), (self.joint.spec.text_form(),))
        self.inputs = self.with_teacher(self._pairing.added_to(inputs))

    def joint_keys(self) -> dict[str, Any]:
        """Return any further keys of a new joint space's spec."""
        return {}

    def first_view(self, settings: Any, encoder: ImageEncoder) -> View:
        """Return the view that the image tower gets."""
        if not settings.cached_views:
            return self.context.corpus.settings.training_view(encoder.spec.size)
        self.cached_blocks = CachedBlocks(encoder, self.joint, self.context, settings.cached_views)
        self.takes_any_size = False  # type: ignore[misc]
        return self.cached_blocks.views

    def rate(self, name: str, parameter: nn.Parameter) -> Rate:
        """Return a tower's layer-wise rate, or else the run's."""
        return self._rates.get(parameter, Rate())

    @property
    def joint(self) -> JointSpace:
        """The text tower, the image projection and the temperature."""
        assert self.network.joint is not None
        return self.network.joint

    @property
    def reads_pooled_only(self) -> bool:
        """True unless a subclass has its own `forward`, which may read the patch tokens."""
        return type(self).forward is Clip.forward

    def train(self, mode: bool = True) -> Self:
        """Set the mode, but keep the BatchNorm statistics of locked layers fixed."""
        super().train(mode)
        locking.freeze_statistics(self.network)
        return self

    @property
    def frozen_text(self) -> pretrained.LibraryText | None:
        """The text tower, if no more of it trains than its projection."""
        text = self.joint.text
        return (
            text
            if isinstance(text, pretrained.LibraryText) and locking.is_locked(text.net)
            else None
        )

    def prepare_frozen_sides(self) -> None:
        """Cache what locked blocks and a frozen text encoder give. A sum's parts read no cache."""
        if self.cached_blocks:
            self.inputs = self.cached_blocks.prepared(self.inputs)
        if (text := self.frozen_text) and not self.context.shared:
            digest = weights_digest(text.net, text.spec.model_dump_json())
            form = self.joint.spec.text_form()
            if cache := frozen.cached_captions(text.pooled, digest, form, self.context):
                cached = {**self.inputs.cached, _CACHED_TEXTS: cache}
                self.inputs = replace(self.inputs, cached=cached)

    def cached_text_features(self, batch: Batch) -> Tensor | None:
        """Return a frozen text encoder's features of the captions, if they are cached."""
        return batch.targets.get(_CACHED_TEXTS)

    def image_features(self, batch: Batch) -> Tensor:
        """Return the tower's features, from whatever part of them is cached."""
        if batch.features is None:
            return self.network.image(batch.views[0]).float()
        blocks = self.cached_blocks
        return (blocks.image_features(batch.features) if blocks else batch.features).float()

    def forward(self, batch: Batch) -> Output:
        """Embed the images, or their cached features, and the captions."""
        return self.paired(self.image_features(batch), batch)

    def paired(self, features: Tensor, batch: Batch) -> Output:
        """Return the unit vectors of these image features and of the batch's captions."""
        vectors = {"images": self.joint.image_vectors(features)}
        if (cached := self.cached_text_features(batch)) is not None:
            projection = self.joint.text.get_submodule("text_projection")
            vectors["texts"] = F.normalize(projection(cached).float(), dim=1)
        elif self.cached_blocks:
            vectors["texts"] = self.cached_blocks.text_vectors(batch)
        else:
            vectors["texts"] = self.joint.text_vectors(batch.captions)
        vectors |= self._pairing.features(batch)
        if not (distillation := self.distillation):
            return Output({}, vectors, {}, features)
        lesson = distillation.lesson(batch)
        vectors |= distillation.pair_vectors(lesson)
        return Output(distillation(features, lesson), vectors, {}, features)

    def batch_loss(self, features: dict[str, Tensor], own: slice) -> dict[str, Term]:
        """Return the softmax or sigmoid loss of this rank's pairs against the global batch."""
        images, texts = features["images"], features["texts"]
        scale, bias = self.joint.temperature()
        related = self._pairing.groups(features), self._pairing.negatives(features)
        if bias is None:
            loss = clip_loss(images, texts, scale, own, *related)
        else:
            loss = siglip_loss(images, texts, scale, bias, own, *related)
        pairs = own.stop - own.start
        if not (self.distillation and (share := self.distillation.pairs)):
            return {"contrastive": Term(loss, pairs)}
        teacher = features["teacher_images"], features["teacher_texts"], self.distillation.scale
        taught = pair_distillation_loss((images, texts, scale), teacher, own)
        return {
            "contrastive": Term((1 - share) * loss, pairs),
            "teacher_pairs": Term(share * taught, pairs),
        }

    def after_step(self, step: Step, statistics: dict[str, Tensor], edit: EditWeights) -> None:
        """Clamp the softmax's logit scale between 1 and its ceiling."""
        if not self.joint.spec.sigmoid:
            with edit([log_scale := self.joint.temperature.log_scale]):
                log_scale.copy_(log_scale.clamp_min(0).minimum(self.max_log_scale))


def _continued(joint: JointSpace, sigmoid: bool, context: Context) -> JointSpace:
    if not context.resumed:
        console.note(f"The text tower comes from {context.init_from}, in place of model.text.")
    if sigmoid and not joint.spec.sigmoid:
        # A softmax's scale has no bias that goes with it, so both start anew.
        joint.temperature = Temperature(sigmoid=True)
    elif not sigmoid:
        joint.temperature.bias = None
    joint.spec = joint.spec.model_copy(update={"sigmoid": sigmoid})
    return joint


def _fresh(
    settings: ClipSettings, context: Context, width: int, keys: dict[str, Any]
) -> JointSpace:
    if context.resumed and context.resumed.joint:
        return JointSpace(context.resumed.joint, width)
    text = context.model.text
    tokenizer = tokenizers.describe(text.name or text.tokenizer)
    projects = settings.unlocked_groups != 0  # A new, locked projection would stay random.
    spec = JointSpec(
        text=text,
        embed_dim=settings.embed_dim if projects else width,
        tokenizer=tokenizer,
        projection=projects,
        **keys,
    )
    if text.name:
        spec.library, weights = pretrained.published_encoder(text.name[3:], text.dropout)
        if settings.vocabulary == "seen":
            console.note(f"{text.name} keeps its whole vocabulary.")
        joint = JointSpace(spec, width)
        joint.text.get_submodule("net").load_state_dict(weights)
        if text.context_length > (most := pretrained.positions(joint.text.get_submodule("net"))):
            raise InputError(f"{text.name} has {most} positions. Lower model.text.context_length.")
        return joint
    seen = context.seen_tokens(spec.text_form()) if settings.vocabulary == "seen" else None
    spec.rows = None if seen is None else len(seen)
    joint = JointSpace(spec, width)
    if seen is not None and isinstance(joint.text, TextEncoder):
        joint.text.vocabulary.choose(seen)
    return joint
