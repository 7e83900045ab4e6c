"""CLIP's text tower, computed without padding. Its weights have open_clip's names and shapes.

Captions are packed end to end, and the linear layers see that one long row. Only attention meets
padding, because it sees the captions in a few buckets of similar length.
"""

from collections import OrderedDict
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from pydantic import Field, model_validator
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from vlp.config.settings import Settings
from vlp.losses.recycled import large_empty
from vlp.models.image import kernels
from vlp.models.text.length_buckets import LengthBuckets
from vlp.models.text.vocabulary import Vocabulary
from vlp.text.tokenizer import CONTEXT_LENGTH, VOCABULARY_SIZE
from vlp.text.tokens import Tokens
from vlp.utils import devices


class TextSettings(Settings):
    """The `model.text` section, which chooses the text tower."""

    name: str | None = None
    """`hf:NAME` starts from that pretrained encoder, with its own sizes and tokenizer."""
    tokenizer: str = "clip"
    """The tokenizer of a tower from scratch: `clip` or `hf:NAME`."""
    width: int = Field(default=512, gt=0)
    """The hidden size of a tower from scratch."""
    heads: int = Field(default=8, gt=0)
    """The number of attention heads of a tower from scratch. It must divide the width."""
    layers: int = Field(default=12, gt=0)
    """The number of transformer blocks of a tower from scratch."""
    context_length: int = Field(default=CONTEXT_LENGTH, ge=3)
    """Longer captions are cut, and counted. It includes the start and end tokens."""
    dropout: float = Field(default=0.0, ge=0, lt=1)
    """The rate of element-wise dropout on the embeddings and on each block's two branches."""

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: Any) -> Any:
        return {"name": value} if isinstance(value, str) else value

    @model_validator(mode="after")
    def _consistent(self) -> "TextSettings":
        if self.name and not self.name.startswith("hf:"):
            raise ValueError(f"write hf:{self.name}, or give no name for a tower from scratch")
        if self.name and self.tokenizer != "clip":
            raise ValueError(f"{self.name} has a tokenizer of its own; leave out the other")
        if self.tokenizer.startswith("word"):
            raise ValueError(
                "words and WordNet's nouns are labels for objective.tokenizer, and no sentence"
            )
        if self.width % self.heads:
            raise ValueError(f"width {self.width} is not a multiple of heads {self.heads}")
        return self


class TextEncoder(nn.Module):
    """A causal transformer that encodes packed captions, as CLIP's text tower does."""

    def __init__(
        self,
        settings: TextSettings,
        embed_dim: int,
        rows: int | None = None,
        tokens: int = VOCABULARY_SIZE,
    ) -> None:
        """With `rows`, only so many tokens get an embedding, and all others share a zero one."""
        super().__init__()
        self.settings = settings
        width = settings.width
        self.vocabulary = Vocabulary(tokens, rows)
        self.token_embedding = nn.Embedding(self.vocabulary.size, width)
        self.positional_embedding = nn.Parameter(0.01 * torch.randn(settings.context_length, width))
        self.transformer = nn.Module()
        self.transformer.resblocks = nn.ModuleList(_Block(settings) for _ in range(settings.layers))
        self.ln_final = nn.LayerNorm(width)
        self.text_projection = nn.Parameter(width**-0.5 * torch.randn(width, embed_dim))
        nn.init.normal_(self.token_embedding.weight, std=0.02)
        self._recompute = False

    def checkpoint_activations(self) -> None:
        """Recompute each block's activations in the backward pass."""
        self._recompute = True

    def tune_kernels(self, tuner: kernels.Tuner) -> None:
        """On a CPU, move the linear layers to oneDNN, and recycle the embeddings' gradient."""
        if tuner.device.type != "cpu":
            return
        table = self.token_embedding
        table.forward = partial(_look_up, table)  # type: ignore[method-assign]
        if kernels.has_onednn():
            kernels.tune_each(
                self.transformer.get_submodule("resblocks").children(), kernels.on_onednn
            )

    def forward(self, tokens: Tokens) -> Tensor:
        """Return (captions, embed_dim) features, read at each caption's last token."""
        buckets = LengthBuckets.of(tokens.sizes, tokens.ids.device)
        ends = tokens.lengths.cumsum(0)
        places = torch.arange(len(tokens.ids), device=ends.device)
        places -= (ends - tokens.lengths).index_select(0, tokens.rows)

        rows, known = self.vocabulary.rows(tokens.ids)
        x = self.token_embedding(rows) * known[:, None] + F.embedding(
            places, self.positional_embedding
        )
        x = F.dropout(x, self.settings.dropout, self.training)
        for depth, block in enumerate(self.transformer.get_submodule("resblocks").children(), 1):
            # Only the end tokens are read after the last block, so it computes no others.
            wanted = ends - 1 if depth == self.settings.layers else None
            if self._recompute and torch.is_grad_enabled():
                x = checkpoint(block, x, buckets, wanted, use_reentrant=False)
            else:
                x = block(x, buckets, wanted)
        return self.ln_final(x) @ self.text_projection

    def encode_rows(self, rows: Tensor, known: Tensor, lengths: Tensor) -> Tensor:
        """Compute the same for an export, from what `vocabulary` gives for padded ids."""
        x = self.token_embedding(rows) * known[..., None]
        x = x + F.embedding(torch.arange(rows.shape[1]), self.positional_embedding)
        for block in self.transformer.get_submodule("resblocks").children():
            x = block(x, _OneBucket, None)
        last = x.gather(1, (lengths - 1)[:, None, None].expand(-1, 1, x.shape[2]))[:, 0]
        return self.ln_final(last) @ self.text_projection


class _OneBucket:
    """It stands for `LengthBuckets` where the captions are padded already."""

    @staticmethod
    def pad(tokens: Tensor) -> list[Tensor]:
        return [tokens]

    @staticmethod
    def unpad(buckets: list[Tensor], wanted: None) -> Tensor:
        return buckets[0].flatten(2)


def _look_up(table: nn.Embedding, rows: Tensor) -> Tensor:
    return _Embedding.apply(table.weight, rows)


class _Embedding(torch.autograd.Function):
    """A lookup whose gradient reuses its memory. Fresh pages for it take a tenth of LiT's step."""

    @staticmethod
    def forward(ctx: Any, table: Tensor, rows: Tensor) -> Tensor:
        ctx.save_for_backward(rows)
        ctx.shape = table.shape
        return F.embedding(rows, table)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        (rows,) = ctx.saved_tensors
        gradient = large_empty(upstream, *ctx.shape).zero_()
        return gradient.index_add_(0, rows, upstream), None


class _Block(nn.Module):
    def __init__(self, settings: TextSettings) -> None:
        super().__init__()
        width = settings.width
        self.ln_1 = nn.LayerNorm(width)
        self.ln_2 = nn.LayerNorm(width)
        self.attn = _Attention(width, settings.heads)
        widen = nn.Linear(width, 4 * width)
        narrow = nn.Linear(4 * width, width)
        self.mlp = nn.Sequential(OrderedDict(c_fc=widen, gelu=nn.GELU(), c_proj=narrow))
        self.dropout = nn.Dropout(settings.dropout)
        nn.init.normal_(widen.weight, std=(2 * width) ** -0.5)
        for output in (self.attn.out_proj, narrow):
            nn.init.normal_(output.weight, std=(2 * settings.layers * width) ** -0.5)

    def forward(self, x: Tensor, buckets: LengthBuckets, ends: Tensor | None) -> Tensor:
        with devices.attention_of_any_shape():
            mixed = self.attn(self.ln_1(x), buckets, ends)
        x = (x if ends is None else x.index_select(0, ends)) + self.dropout(mixed)
        return x + self.dropout(self.mlp(self.ln_2(x)))


class _Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.in_proj_weight = nn.Parameter(width**-0.5 * torch.randn(3 * width, width))
        self.in_proj_bias = nn.Parameter(torch.zeros(3 * width))
        self.out_proj = nn.Linear(width, width)
        nn.init.zeros_(self.out_proj.bias)

    def forward(self, x: Tensor, buckets: LengthBuckets, ends: Tensor | None) -> Tensor:
        outputs = []
        for padded in buckets.pad(F.linear(x, self.in_proj_weight, self.in_proj_bias)):
            q, k, v = (
                t.transpose(1, 2) for t in padded.unflatten(2, (3, self.heads, -1)).unbind(2)
            )
            # Padding comes after a caption's tokens, so the causal mask hides it from them.
            mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
            outputs.append(mixed.transpose(1, 2))
        return self.out_proj(buckets.unpad(outputs, ends))
