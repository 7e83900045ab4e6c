"""LLaVA's samples: an image, and a conversation or a caption as a language model's tokens."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from vlp.data.annotators.base import Annotator, Collated, source_of
from vlp.data.captions import CaptionChoice
from vlp.data.images.colour import Colour
from vlp.data.images.picture import Picture
from vlp.data.limits import BadSample
from vlp.data.order import Integers
from vlp.data.shards.sample import Sample
from vlp.data.sources import dialogues
from vlp.data.views import CentreView, PaddedView
from vlp.errors import InputError
from vlp.text.chat import Chat, Encoded, Turn
from vlp.text.tokenizers import TokenizerSpec


class Exchange(NamedTuple):
    """One sample: an image's pixels, and the tokens of the conversation about it."""

    pixels: Tensor
    tokens: Encoded  # The image's token is there once for each patch.
    is_cut: bool


@dataclass(frozen=True)
class Conversations(Annotator[Exchange]):
    """The annotator of visual instruction tuning, for conversations and for captions."""

    view: CentreView | PaddedView
    tokenizer: TokenizerSpec
    patches: int
    context_length: int
    # With None there is no template, and the first answer is a bare caption.
    caption_prompt: str | None
    captions: CaptionChoice

    draws = 1
    colour = Colour()

    @classmethod
    def of(cls, spec: Any, image: Any, patches: int, captions: CaptionChoice) -> "Conversations":
        """Make the annotator from the specs of a LLaVA model and of its image tower."""
        view = CentreView.of(image)
        whole = PaddedView(replace(view, crop_fraction=1.0), image.mean)
        return cls(
            whole if spec.pad else view,
            spec.tokenizer,
            patches,
            spec.context_length,
            spec.caption_prompt,
            captions,
        )

    @cached_property
    def chat(self) -> Chat:
        """The conversations' encoder, which each process builds for itself."""
        return Chat(self.tokenizer)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "chat"}

    def sample(self, stored: Sample, draws: np.ndarray) -> Exchange:
        """Encode the sample's dialogue or a caption, and crop its image."""
        if dialogues.is_dialogue(metadata := stored.metadata()):
            tokens = self._of_dialogue(dialogues.turns(metadata))
        else:
            tokens = self.of_caption(self.captions.pick(stored, draws[0]))
        kept, is_cut = self.fitted(tokens)
        if not any(kept.is_answer):
            raise BadSample(
                "no answer within the length limit",
                f"{source_of(stored)}; raise objective.context_length from {self.context_length}",
            )
        return Exchange(self.view(Picture(stored.image)), kept, is_cut)

    def _of_dialogue(self, turns: list[Turn]) -> Encoded:
        if self.caption_prompt is not None:
            return self.chat.conversation(turns)
        if len(answers := [turn.text for turn in turns if turn.role == "assistant"]) > 1:
            raise InputError(
                "objective.template=plain has room for one answer, and a conversation has "
                f"{len(answers)}. Set objective.template=chat."
            )
        return self.chat.caption(answers[0])

    def of_caption(self, text: str) -> Encoded:
        """Encode a caption, bare or as the answer to `caption_prompt`."""
        if self.caption_prompt is None:
            return self.chat.caption(text)
        return self.chat.conversation([Turn("user", self.caption_prompt), Turn("assistant", text)])

    def fitted(self, tokens: Encoded) -> tuple[Encoded, bool]:
        """Repeat the image's token for each patch, and cut the ids to the context length.

        Also return whether that cut off part of an answer.
        """
        at = tokens.ids.index(self.chat.image)
        more = self.patches - 1
        ids = tokens.ids[:at] + [self.chat.image] * more + tokens.ids[at:]
        is_answer = tokens.is_answer[:at] + [False] * more + tokens.is_answer[at:]
        limit = self.context_length
        return Encoded(ids[:limit], is_answer[:limit]), any(is_answer[limit:])

    def collate(
        self, samples: list[Exchange], partners: list[Exchange], positions: Integers
    ) -> Collated:
        """Stack the pixels, and pad the tokens."""
        pixels = torch.stack([sample.pixels for sample in samples])
        targets = padded([sample.tokens for sample in samples])
        return Collated(pixels, targets, sum(sample.is_cut for sample in samples))


def padded(rows: list[Encoded]) -> dict[str, Tensor]:
    """Return (rows, longest) `ids`, padded at the end, and the answers' flat `places` in them."""
    ids = np.zeros((len(rows), max(len(row.ids) for row in rows)), np.int64)
    is_answer = np.zeros(ids.shape, bool)
    for index, row in enumerate(rows):
        ids[index, : len(row.ids)], is_answer[index, : len(row.ids)] = row
    return {"ids": torch.from_numpy(ids), "places": torch.from_numpy(np.flatnonzero(is_answer))}
