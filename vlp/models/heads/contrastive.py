"""The embedding space that images and texts share, as in CLIP and SigLIP."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vlp.config.settings import Stored
from vlp.models.heads.adapter import Adapter, AdapterSpec
from vlp.models.text.encoder import TextEncoder, TextSettings
from vlp.models.text.pretrained import LibraryText, LibraryTextSpec
from vlp.text.tokenizers import CLIP, TokenizerSpec, open_tokenizer
from vlp.text.tokens import TextForm, Tokens


class JointSpec(Stored):
    """The architecture and the tokenizer of a `JointSpace`."""

    text: TextSettings
    embed_dim: int
    rows: int | None = None  # It is set where only the tokens that occur have an embedding.
    tokenizer: TokenizerSpec = CLIP
    library: LibraryTextSpec | None = None  # It replaces the tower that `text` describes.
    projection: bool = True  # Whether the image's features are projected.
    sigmoid: bool = False  # Whether the logits have a bias, as in SigLIP.
    adapter: AdapterSpec | None = None  # One takes the place of each side's projection.
    adds_head: bool = False  # Whether a score is the cosine plus the SuperClass head's score.

    later_keys = ("adapter", "adds_head")

    def text_form(self) -> TextForm:
        """Return the way in which captions are tokenized for the text tower."""
        return TextForm("sequence", self.text.context_length, tokenizer=self.tokenizer)


class Temperature(nn.Module):
    """The learned scale of the logits, and SigLIP's bias.

    It is a module of its own, so that ZeRO-3 gathers the parameters when it is called.
    """

    def __init__(self, sigmoid: bool) -> None:
        super().__init__()
        self.log_scale = nn.Parameter(torch.tensor([math.log(10 if sigmoid else 1 / 0.07)]))
        self.bias = nn.Parameter(torch.tensor([-10.0])) if sigmoid else None

    def forward(self) -> tuple[Tensor, Tensor | None]:
        """Return the scale, and the bias if there is one."""
        return self.log_scale.exp(), None if self.bias is None else self.bias.clone()


class JointSpace(nn.Module):
    """A text tower, a projection of the image's features and a temperature."""

    head_weight: Tensor | None  # () the factor on the head's score, where that is added

    def __init__(self, spec: JointSpec, image_width: int) -> None:
        super().__init__()
        self.spec = spec
        tokenizer = open_tokenizer(spec.tokenizer)
        self.projection: nn.Module = nn.Identity()
        if spec.adapter:
            self.projection = Adapter(spec.adapter, image_width, spec.embed_dim)
        elif spec.projection:
            self.projection = nn.Linear(image_width, spec.embed_dim, bias=False)
            nn.init.normal_(self.projection.weight, std=image_width**-0.5)
        self.text: LibraryText | TextEncoder = (
            LibraryText(spec.library, spec.embed_dim, spec.text.context_length, tokenizer.pad)
            if spec.library
            else TextEncoder(spec.text, spec.embed_dim, spec.rows, tokenizer.size)
        )
        if spec.adapter and isinstance(self.text, LibraryText):
            width = self.text.net.config.hidden_size
            self.text.text_projection = Adapter(spec.adapter, width, spec.embed_dim)
        self.temperature = Temperature(spec.sigmoid)
        self.register_buffer("head_weight", torch.zeros(()) if spec.adds_head else None)

    def image_vectors(self, features: Tensor) -> Tensor:
        """Project pooled image features to (batch, embed_dim) unit vectors."""
        return F.normalize(self.projection(features).float(), dim=1)

    def text_vectors(self, tokens: Tokens) -> Tensor:
        """Encode captions as (captions, embed_dim) unit vectors."""
        return F.normalize(self.text(tokens).float(), dim=1)
