"""Cache what enters the first trained block of each tower, so that a step runs only the rest."""

from dataclasses import replace

import torch.nn.functional as F
from torch import Tensor

from vlp.data.batch import Batch, Inputs
from vlp.data.views import FixedViews
from vlp.errors import InputError
from vlp.models.heads.contrastive import JointSpace
from vlp.models.image import kernels, locking
from vlp.models.image.encoder import ImageEncoder
from vlp.models.locked_blocks import LockedBlocks, LockedImageBlocks
from vlp.models.text.pretrained import LibraryText
from vlp.objectives.base import Context
from vlp.objectives.shared import frozen
from vlp.text.tokens import Tokens

_TEXT_TOKENS = "text tokens"
# Every caption is stored at the full context, which a longer one would mostly fill with padding.
_LONGEST_CONTEXT = 128


class CachedBlocks:
    """The locked first blocks of a pair whose images come in `count` fixed views."""

    def __init__(
        self, image: ImageEncoder, joint: JointSpace, context: Context, count: int
    ) -> None:
        self.image, self.joint, self.context = image, joint, context
        self.is_frozen = locking.is_locked(image)
        self.image_blocks = None if self.is_frozen else LockedImageBlocks.of(image)
        if context.shared:
            raise InputError(
                "The parts of objective.name=sum read no cache. Leave out cached_views."
            )
        if not (self.is_frozen or self.image_blocks):
            raise InputError(
                "objective.cached_views needs a locked tower, or a ViT whose first blocks are "
                "locked. Add objective.unlocked_groups=2, or set objective.cached_views=null."
            )
        hint = "Set objective.cached_views=null"
        self.views: FixedViews = frozen.fixed_views(image, context, count, hint)
        self._text_blocks: LockedBlocks | None = None

    def prepared(self, inputs: Inputs) -> Inputs:
        """Fill the caches, and return the inputs that read them."""
        cache = frozen.cached_images(self.image, self.views, self.context, blocks=self.image_blocks)
        return self._with_text_tokens(frozen.instead_of_first_view(inputs, cache))

    def _with_text_tokens(self, inputs: Inputs) -> Inputs:
        text, context = self.joint.text, self.context
        if not isinstance(text, LibraryText) or locking.is_locked(text.net):
            return inputs
        locked = LockedBlocks.of(text, text.blocks())
        if not locked or text.context > _LONGEST_CONTEXT:
            return inputs
        form = self.joint.spec.text_form()
        trial = form(["a trial", "a longer trial"]).to(context.device)

        def replay(tokens: Tensor) -> Tensor:
            with locked.giving(tokens):
                return text(trial)

        def encode(captions: Tokens) -> Tensor:
            with kernels.fastest_linear(context.device):
                tokens = locked.output(lambda: text(captions))
            return F.pad(tokens, (0, 0, 0, text.context - tokens.shape[1])).flatten(1)

        if not locked.can_replay(lambda: text(trial), replay):
            return inputs
        digest = locked.digest(text.spec.model_dump_json())
        if not (cache := frozen.cached_captions(encode, digest, form, context)):
            return inputs
        self._text_blocks = locked
        return replace(inputs, cached={**inputs.cached, _TEXT_TOKENS: cache})

    def image_features(self, cached: Tensor) -> Tensor:
        """Map a batch's cached rows to pooled features."""
        return self.image_blocks.rest(cached) if self.image_blocks else cached

    def text_vectors(self, batch: Batch) -> Tensor:
        """Return the captions' unit vectors, from their cached tokens if there are any."""
        text = self.joint.text
        if not (self._text_blocks and isinstance(text, LibraryText)):
            return self.joint.text_vectors(batch.captions)
        tokens = batch.targets[_TEXT_TOKENS].unflatten(1, (text.context, -1))
        with self._text_blocks.giving(tokens[:, : text.padded_length(batch.captions)].contiguous()):
            return self.joint.text_vectors(batch.captions)
