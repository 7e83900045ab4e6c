"""LLaVA: a locked tower's patches become tokens of a language model, which learns to answer."""

from typing import Literal, Self

import torch
from pydantic import Field, PositiveFloat
from torch import nn

from vlp import distributed
from vlp.data.annotators.conversations import Conversations
from vlp.data.batch import Batch, Inputs
from vlp.data.sources.dialogues import is_dialogue
from vlp.errors import InputError
from vlp.models.heads.llava import LlavaModel, LlavaSpec, patch_features
from vlp.models.network import Network
from vlp.models.text import language_models
from vlp.objectives.base import Context, Objective, ObjectiveSettings, Output, Rate, Step, Term
from vlp.utils import console, devices

_AUGMENTATIONS = ("crop_area", "flip", "jitter", "grey_share", "blur_share", "solarise_share")
_PROJECTOR = "network.assistant.projector."


class LlavaSettings(ObjectiveSettings):
    """The keys of `objective` for LLaVA."""

    language_model: str | None = Field(default=None, pattern="^(tiny|hf:.+)$")
    """`hf:NAME`, or `tiny` for a random one. A LLaVA run as `init_from` brings its own."""
    stage: int = Field(default=1, ge=1, le=2)
    """Stage 1 trains the projector. Stage 2 trains the language model too."""
    projector_lr: PositiveFloat = 1.0
    """A factor on the projector's learning rate, which a short second stage needs high."""
    template: Literal["chat", "plain"] = "chat"
    """`chat` is the language model's own template. `plain` is an image, a caption and a newline."""
    caption_prompt: str = Field(default="Describe the image briefly.", min_length=1)
    """The question that a caption answers, in the chat template."""
    pad: bool = False
    """Pad each image to a square instead of cropping it."""
    context_length: int = Field(default=2048, ge=4)
    """The most tokens in a conversation, with the image's. Longer ones are cut, and counted."""


class Llava(Objective):
    """LLaVA trains a language model to answer questions about a frozen tower's patch tokens.

    Paper: Improved Baselines with Visual Instruction Tuning, https://arxiv.org/abs/2310.03744.
    """

    Settings = LlavaSettings
    needs_captions = False
    why_not_in_sum = "it locks the tower"

    def __init__(self, settings: LlavaSettings, context: Context) -> None:
        super().__init__(settings, context)
        self._projector_lr = settings.projector_lr
        corpus = context.corpus
        data = corpus.settings
        for key in (key for key in _AUGMENTATIONS if getattr(data, key)):
            raise InputError(f"LLaVA sees each image as it is. Leave out data.{key}.")
        distributed.on_leader(
            lambda: corpus.require(
                lambda s: is_dialogue(s.metadata()) or data.caption_choice.every(s),
                "captions or conversations",
                "Build the shards from a table of captions, or from LLaVA's JSON",
            )
        )
        start = context.start(text=False)
        self.network = Network(start.image.requires_grad_(False))
        assistant = self.network.assistant = _assistant(settings, context, start)
        assistant.language.requires_grad_(settings.stage == 2)
        most = getattr(assistant.language.config, "max_position_embeddings", None)
        if most and settings.context_length > most:
            raise InputError(
                f"The language model has {most:,} positions. Lower objective.context_length."
            )
        if start.image.cells >= settings.context_length - 1:
            raise InputError(
                f"The image takes {start.image.cells:,} tokens, and leaves none for an answer. "
                "Raise objective.context_length, or lower model.image.size."
            )
        annotator = Conversations.of(
            assistant.spec, start.image.spec, start.image.cells, data.caption_choice
        )
        self.inputs = Inputs(annotator=annotator)

    def train(self, mode: bool = True) -> Self:
        """Set the mode, but keep the tower in evaluation mode."""
        super().train(mode)
        self.network.image.eval()
        return self

    def rate(self, name: str, parameter: nn.Parameter) -> Rate:
        """Apply `projector_lr`."""
        return Rate(self._projector_lr if name.startswith(_PROJECTOR) else 1.0)

    def before_step(self, batches: list[Batch], step: Step) -> dict[str, float]:
        """Count the answer tokens of all ranks."""
        tokens = torch.tensor(sum(len(batch.targets["places"]) for batch in batches))
        total = distributed.all_reduce_sum(devices.to_device_async(tokens, self.context.device))
        return {"answer": int(total)}

    def forward(self, batch: Batch) -> Output:
        """Return the cross-entropy of the answers' tokens."""
        assert self.network.assistant is not None
        patches = patch_features(self.network.image, batch.views[0])
        losses = self.network.assistant(patches, batch.targets["ids"], batch.targets["places"])
        return Output({"answer": Term(losses.sum(), len(losses))}, {}, {})


def _assistant(settings: LlavaSettings, context: Context, start: Network) -> LlavaModel:
    if context.resumed and context.resumed.assistant:
        return LlavaModel(context.resumed.assistant, start.image)
    use = settings.model_dump(include={"context_length", "pad"})
    use["caption_prompt"] = settings.caption_prompt if settings.template == "chat" else None
    if earlier := start.assistant:
        console.note(f"The projector and the language model come from {context.init_from}.")
        if settings.language_model not in (None, name := earlier.spec.tokenizer.name):
            raise InputError(
                f"{context.init_from} was trained with {name}. Set objective.language_model=null."
            )
        earlier.spec = earlier.spec.model_copy(update=use)
        return earlier
    if settings.language_model is None:
        raise InputError(
            "The recipe names no language model. Add objective.language_model=hf:NAME, or start "
            "from a run of the first stage."
        )
    language = language_models.describe(settings.language_model)
    assistant = LlavaModel(
        LlavaSpec(args=language.args, tokenizer=language.tokenizer, **use), start.image
    )
    assistant.language.load_state_dict(language.weights)
    return assistant
