"""The attention layer and the decoder block that the captioner and the concept tokens share."""

import torch.nn.functional as F
from torch import Tensor, nn


class Attention(nn.Module):
    """Multi-head attention from the queries of one sequence to the keys of another."""

    def __init__(self, width: int, heads: int, bias: bool) -> None:
        super().__init__()
        self.heads = heads
        self.query = nn.Linear(width, width, bias)
        self.key_value = nn.Linear(width, 2 * width, bias)
        self.out = nn.Linear(width, width, bias)

    def forward(self, x: Tensor, source: Tensor, allowed: Tensor | None = None) -> Tensor:
        """Let `x` attend to `source`. `allowed` is a boolean mask over (queries, keys)."""
        parts = (self.query(x), *self.key_value(source).chunk(2, -1))
        q, k, v = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in parts)
        return self.out(self.mix(q, k, v, allowed).transpose(1, 2).flatten(2))

    def mix(self, q: Tensor, k: Tensor, v: Tensor, allowed: Tensor | None) -> Tensor:
        """Combine the values of (batch, heads, tokens, width) tensors. A subclass may differ."""
        return F.scaled_dot_product_attention(q, k, v, allowed)


class DecoderBlock(nn.Module):
    """A pre-norm transformer block with self-attention, cross-attention and an MLP."""

    def __init__(
        self, width: int, heads: int, bias: bool = True, cross: type[Attention] = Attention
    ) -> None:
        super().__init__()
        self.norms = nn.ModuleList(nn.LayerNorm(width, bias=bias) for _ in range(3))
        self.within = Attention(width, heads, bias)
        self.across = cross(width, heads, bias)
        self.mlp = nn.Sequential(
            nn.Linear(width, 4 * width, bias), nn.GELU(), nn.Linear(4 * width, width, bias)
        )

    def forward(self, x: Tensor, source: Tensor, allowed: Tensor | None = None) -> Tensor:
        """Run the block. Several consecutive sequences of `x` may share one row of `source`."""
        normed = self.norms[0](x)
        x = x + self.within(normed, normed, allowed)
        queries = self.norms[1](x).reshape(len(source), -1, x.shape[-1])
        x = x + self.across(queries, source).view_as(x)
        return x + self.mlp(self.norms[2](x))
