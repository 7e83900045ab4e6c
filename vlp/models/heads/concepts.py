"""CG-SSL's concept tokens and their decoder, built from the paper because it has no public code."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vlp.config.settings import Stored
from vlp.losses.slots import mixture_logits
from vlp.models.heads.blocks import Attention, DecoderBlock
from vlp.models.patches import sin_cos


class ConceptsSpec(Stored):
    """The architecture of `Concepts`."""

    count: int
    layers: int
    heads: int
    cells: int
    decoder_width: int
    slot_attention: bool
    softness: float = 0.1

    later_keys = ("softness",)


class _SlotAttention(Attention):
    """Concepts compete for each patch, and each then takes the mean of what it won."""

    def mix(self, q: Tensor, k: Tensor, v: Tensor, allowed: Tensor | None) -> Tensor:
        won = (q @ k.mT * q.shape[-1] ** -0.5).float().softmax(-2) + 1e-8
        return (won / won.sum(-1, keepdim=True)).to(v.dtype) @ v


class _Clustering(nn.Module):
    def __init__(self, spec: ConceptsSpec, width: int) -> None:
        super().__init__()
        self.queries = nn.Parameter(torch.randn(spec.count, width))
        cross = _SlotAttention if spec.slot_attention else Attention
        self.blocks = nn.ModuleList(
            DecoderBlock(width, spec.heads, cross=cross) for _ in range(spec.layers)
        )
        self.norm = nn.LayerNorm(width)

    def forward(self, patches: Tensor) -> Tensor:
        concepts = self.queries.repeat(len(patches), 1, 1)
        # A tower's last features say little of their place, which the decoder must recover.
        patches = patches + sin_cos(math.isqrt(patches.shape[1]), patches.shape[2]).to(patches)
        for block in self.blocks:
            concepts = block(concepts, patches)
        return self.norm(concepts)


class _Decoder(nn.Module):
    """One MLP gives each concept a logit at each position, and one feature for all of them.

    Its first layer is linear, so it runs once for each concept, and the positions come after it.
    """

    def __init__(self, spec: ConceptsSpec, width: int) -> None:
        super().__init__()
        hidden = spec.decoder_width
        self.first = nn.Linear(width, hidden)
        self.middle = nn.Linear(hidden, hidden)
        self.positions = nn.Parameter(sin_cos(math.isqrt(spec.cells), hidden))
        self.logit = nn.Linear(hidden, 1, bias=False)
        self.feature = nn.Linear(hidden, width)

    def forward(self, concepts: Tensor, cells: int) -> tuple[Tensor, Tensor]:
        """Return (batch, cells, concepts) log-shares and (batch, concepts, width) features."""
        positions = self.positions
        if cells != len(positions):
            from timm.layers import resample_abs_pos_embed

            positions = resample_abs_pos_embed(positions[None], [math.isqrt(cells)] * 2, None, 0)[0]
        hidden = F.gelu(self.middle(F.gelu(self.first(concepts)[:, None] + positions[:, None])))
        log_shares = self.logit(hidden)[..., 0].float().log_softmax(2)
        return log_shares, self.feature(hidden.mean(1)).float()


class Concepts(nn.Module):
    """CG-SSL's head, which groups patches into a few concept tokens and decodes a mask for each."""

    def __init__(self, spec: ConceptsSpec, width: int) -> None:
        super().__init__()
        self.spec = spec
        self.clustering = _Clustering(spec, width)
        self.decoder = _Decoder(spec, width)

    def forward(self, patches: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the concept tokens, the logarithms of their priors, and the feature of each."""
        tokens = self.clustering(patches)
        return tokens, *self.decoder(tokens, patches.shape[1])

    def tokens_and_masks(self, patches: Tensor) -> tuple[Tensor, Tensor]:
        """Return the concept tokens, and each patch's posterior over them.

        The prior alone knows a patch's place but not its content, so it is a blob in the middle.
        """
        tokens, log_priors, features = self(patches)
        logits = mixture_logits(log_priors, features, patches.float(), self.spec.softness)
        return tokens, logits.softmax(2)

    def assignments(self, patches: Tensor) -> Tensor:
        """Return (batch, cells, concepts) shares that sum to 1 for each cell."""
        return self.tokens_and_masks(patches)[1]
