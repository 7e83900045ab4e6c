"""LLaVA's causal language model, and the projector that feeds it a tower's patches."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vlp.config.settings import Settings
from vlp.models.image import kernels
from vlp.models.image.encoder import ImageEncoder
from vlp.models.image.readout import outputs_of
from vlp.models.text import language_models
from vlp.text.chat import Chat
from vlp.text.tokenizers import TokenizerSpec


class LlavaSpec(Settings):
    """The language model, the tokenizer and the prompt format of a `LlavaModel`."""

    args: dict[str, Any]  # This is the language model's config.
    tokenizer: TokenizerSpec
    context_length: int
    caption_prompt: str | None  # None means that it was trained on captions with no template.
    pad: bool  # Whether images are padded to a square instead of cropped.


@torch.no_grad()
def patch_features(encoder: ImageEncoder, images: Tensor) -> Tensor:
    """Return the second-to-last block's patch tokens with no norm, or a ConvNet's last map."""
    if (trunk := encoder.tower.trunk()) is None or len(trunk.blocks) < 2:
        return encoder.encode(images).patches
    with outputs_of(trunk.blocks[-2:-1]) as outputs:
        last = encoder.encode(images).patches
    tokens = outputs[0][:, trunk.prefix :]
    return tokens if tokens.shape == last.shape else last  # Swin's "blocks" are its stages.


class LlavaModel(nn.Module):
    """A causal language model that reads an image's projected patches as tokens."""

    def __init__(self, spec: LlavaSpec, encoder: ImageEncoder) -> None:
        super().__init__()
        self.spec = spec
        self.language = language_models.empty(spec.args)
        width = self.language.get_input_embeddings().embedding_dim
        self.projector = nn.Sequential(
            nn.Linear(encoder.patch_width, width), nn.GELU(), nn.Linear(width, width)
        )

    @cached_property
    def chat(self) -> Chat:
        """The tokenizer with its chat template."""
        return Chat(self.spec.tokenizer)

    def checkpoint_activations(self) -> None:
        """Recompute the language model's activations in the backward pass."""
        self.language.gradient_checkpointing_enable({"use_reentrant": False})

    def tune_kernels(self, tuner: kernels.Tuner) -> None:
        """Move the language model's linear layers to oneDNN, on a CPU whose BLAS is slower."""
        if tuner.device.type == "cpu" and kernels.blas_lags():
            layers = [each for each in self.language.modules() if type(each) is nn.Linear]
            kernels.tune_each(layers, kernels.on_onednn)

    def forward(self, patches: Tensor, ids: Tensor, places: Tensor) -> Tensor:
        """Return the loss of each token at the flat `places` of `ids`, which are right-padded."""

        def keep_predictors(_: nn.Module, arguments: tuple) -> tuple:
            return (arguments[0].flatten(0, 1).index_select(0, places - 1)[None],)

        # A hook selects the places, so that the model still scales or caps its logits itself.
        with self.language.get_output_embeddings().register_forward_pre_hook(keep_predictors):
            output = self.language(inputs_embeds=self._embedded(patches, ids), use_cache=False)
        return F.cross_entropy(output.logits[0].float(), ids.flatten()[places], reduction="none")

    def _embedded(self, patches: Tensor, ids: Tensor) -> Tensor:
        is_patch = ids == self.chat.image
        words = self.language.get_input_embeddings()(ids.masked_fill(is_patch, 0))
        return words.masked_scatter(is_patch[..., None], self.projector(patches).to(words.dtype))

    def _prompted(self, patches: Tensor, questions: Sequence[str | None]) -> dict[str, Tensor]:
        """Embed the prompts, padded on the left so that every answer begins at the same place."""
        image = self.chat.image
        rows = []
        for ids in map(self.chat.prompt, questions):
            at = ids.index(image)
            rows.append(ids[:at] + [image] * patches.shape[1] + ids[at + 1 :])
        longest = max(map(len, rows))
        padded = torch.tensor([[-1] * (longest - len(row)) + row for row in rows]).to(
            patches.device
        )
        embedded = self._embedded(patches, padded.clamp_min(0))
        return {"inputs_embeds": embedded, "attention_mask": (padded >= 0).long()}

    def first_logits(self, patches: Tensor, question: str) -> Tensor:
        """Return the (batch, vocabulary) logits of the answer's first token."""
        return self.language(**self._prompted(patches, [question] * len(patches))).logits[:, -1]

    def generate(
        self, patches: Tensor, questions: Sequence[str | None], most: int
    ) -> list[tuple[str, bool]]:
        """Return greedy answers, each with whether it ended within `most` tokens.

        A question of None asks for a caption.
        """
        chat = self.chat
        prompts = [self.spec.caption_prompt if q is None else q for q in questions]
        ends = {*chat.ends, *([chat.newline] if None in prompts else [])}
        rows = self.language.generate(
            **self._prompted(patches, prompts),
            do_sample=False,
            max_new_tokens=most,
            eos_token_id=sorted(ends),
            pad_token_id=chat.end,
        ).tolist()
        lengths = [next((n for n, each in enumerate(row) if each in ends), None) for row in rows]
        return [(chat.decode(row[:n]), n is not None) for row, n in zip(rows, lengths, strict=True)]
