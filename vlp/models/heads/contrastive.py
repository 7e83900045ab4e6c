"""The space that images and texts share: a text tower, a projection and a temperature."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vlp.config.settings import Settings
from vlp.models.text.encoder import TextEncoder, TextSettings
from vlp.models.text.pretrained import LibraryText, LibraryTextSpec
from vlp.text.tokenizers import CLIP, TokenizerSpec, open_tokenizer
from vlp.text.tokens import TextForm, Tokens


class JointSpec(Settings):
    text: TextSettings
    embed_dim: int
    rows: int | None = None  # where only the tokens that occur have an embedding
    tokenizer: TokenizerSpec = CLIP
    library: LibraryTextSpec | None = None  # in place of the tower that `text` describes
    projection: bool = True  # of the image's features
    sigmoid: bool = False  # the logits have a bias, as in SigLIP

    def text_form(self) -> TextForm:
        return TextForm("sequence", self.text.context_length, tokenizer=self.tokenizer)


class Temperature(nn.Module):
    """A module of its own, so that ZeRO-3 gathers the parameters when it is called."""

    def __init__(self, sigmoid: bool) -> None:
        super().__init__()
        self.log_scale = nn.Parameter(torch.tensor([math.log(10 if sigmoid else 1 / 0.07)]))
        self.bias = nn.Parameter(torch.tensor([-10.0])) if sigmoid else None

    def forward(self) -> tuple[Tensor, Tensor | None]:
        return self.log_scale.exp(), None if self.bias is None else self.bias.clone()


class JointSpace(nn.Module):
    def __init__(self, spec: JointSpec, image_width: int) -> None:
        super().__init__()
        self.spec, tokenizer = spec, open_tokenizer(spec.tokenizer)
        self.projection: nn.Module = nn.Identity()
        if spec.projection:
            self.projection = nn.Linear(image_width, spec.embed_dim, bias=False)
            nn.init.normal_(self.projection.weight, std=image_width**-0.5)
        self.text: LibraryText | TextEncoder = (
            LibraryText(spec.library, spec.embed_dim, spec.text.context_length, tokenizer.pad)
            if spec.library
            else TextEncoder(spec.text, spec.embed_dim, spec.rows, tokenizer.size)
        )
        self.temperature = Temperature(spec.sigmoid)

    def image_vectors(self, features: Tensor) -> Tensor:
        return F.normalize(self.projection(features).float(), dim=1)

    def text_vectors(self, tokens: Tokens) -> Tensor:
        return F.normalize(self.text(tokens).float(), dim=1)
