"""LLaVA: a projector from a tower's patches to a causal language model, and that model."""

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
    args: dict[str, Any]  # the language model's config
    tokenizer: TokenizerSpec
    context_length: int
    caption_prompt: str | None  # None: it was trained on bare captions, with no template
    pad: bool  # images are padded to a square, and not cropped


@torch.no_grad()
def patch_features(encoder: ImageEncoder, images: Tensor) -> Tensor:
    """The second-to-last block's patch tokens, with no norm; a ConvNet's last map."""
    if (trunk := encoder.tower.trunk()) is None or len(trunk.blocks) < 2:
        return encoder.encode(images).patches
    with outputs_of(trunk.blocks[-2:-1]) as outputs:
        last = encoder.encode(images).patches
    tokens = outputs[0][:, trunk.prefix :]
    return tokens if tokens.shape == last.shape else last  # Swin's "blocks" are its stages


class LlavaModel(nn.Module):
    def __init__(self, spec: LlavaSpec, encoder: ImageEncoder) -> None:
        super().__init__()
        self.spec, self.language = spec, language_models.empty(spec.args)
        width = self.language.get_input_embeddings().embedding_dim
        self.projector = nn.Sequential(
            nn.Linear(encoder.patch_width, width), nn.GELU(), nn.Linear(width, width)
        )

    @cached_property
    def chat(self) -> Chat:
        return Chat(self.spec.tokenizer)

    def checkpoint_activations(self) -> None:
        self.language.gradient_checkpointing_enable({"use_reentrant": False})

    def tune_kernels(self, tuner: kernels.Tuner) -> None:
        """Move the language model's linear layers to oneDNN, on a CPU whose BLAS is slower."""
        if tuner.device.type == "cpu" and kernels.blas_lags():
            layers = [each for each in self.language.modules() if type(each) is nn.Linear]
            kernels.tune_each(layers, kernels.on_onednn)

    def forward(self, patches: Tensor, ids: Tensor, places: Tensor) -> Tensor:
        """The loss of each token at the flat `places` of `ids`, which are padded at the end."""

        def keep_predictors(_: nn.Module, arguments: tuple) -> tuple:
            return (arguments[0].flatten(0, 1).index_select(0, places - 1)[None],)

        # By a hook, so that a model's own scaling or capping of its logits still follows.
        with self.language.get_output_embeddings().register_forward_pre_hook(keep_predictors):
            output = self.language(inputs_embeds=self._embedded(patches, ids), use_cache=False)
        return F.cross_entropy(output.logits[0].float(), ids.flatten()[places], reduction="none")

    def _embedded(self, patches: Tensor, ids: Tensor) -> Tensor:
        is_patch = ids == self.chat.image
        words = self.language.get_input_embeddings()(ids.masked_fill(is_patch, 0))
        return words.masked_scatter(is_patch[..., None], self.projector(patches).to(words.dtype))

    def _prompted(self, patches: Tensor, questions: Sequence[str | None]) -> dict[str, Tensor]:
        """Padded at the start, so that every row's answer begins at the end."""
        image, rows = self.chat.image, []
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
        """(batch, vocabulary) of the answer's first token."""
        return self.language(**self._prompted(patches, [question] * len(patches))).logits[:, -1]

    def generate(
        self, patches: Tensor, questions: Sequence[str | None], most: int
    ) -> list[tuple[str, bool]]:
        """Greedy answers, and whether each ended within `most` tokens. None asks for a caption."""
        chat, asked = self.chat, [self.spec.caption_prompt if q is None else q for q in questions]
        ends = {*chat.ends, *([chat.newline] if None in asked else [])}
        rows = self.language.generate(
            **self._prompted(patches, asked),
            do_sample=False,
            max_new_tokens=most,
            eos_token_id=sorted(ends),
            pad_token_id=chat.end,
        ).tolist()
        lengths = [next((n for n, each in enumerate(row) if each in ends), None) for row in rows]
        return [(chat.decode(row[:n]), n is not None) for row, n in zip(rows, lengths, strict=True)]
