"""Attention over a few tokens on a CPU, where keeping the weights is cheaper than a second pass.

torch's fused kernel computes them again in the backward pass, to save memory on long sequences.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

_MOST_TOKENS = 128


def attend(query: Tensor, key: Tensor, value: Tensor, *more: Any, **options: Any) -> Tensor:
    """Compute `F.scaled_dot_product_attention`, by plain products where they are faster."""
    is_plain = not (more or options.get("dropout_p") or options.get("is_causal"))
    is_plain &= options.get("attn_mask") is None and query.shape[:-2] == key.shape[:-2]
    is_short = query.ndim == 4 and key.shape[2] <= _MOST_TOKENS
    in_fp32 = query.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    if is_plain and is_short and in_fp32 and query.is_cpu and query.requires_grad:
        return _Attention.apply(query, key, value, options.get("scale") or query.shape[3] ** -0.5)
    return F.scaled_dot_product_attention(query, key, value, *more, **options)


def _by_token(heads: list[Tensor]) -> Tensor:
    """Join heads in the order of memory in which the linear layers read them."""
    return torch.stack(heads, 2).transpose(1, 2)


class _Attention(torch.autograd.Function):
    """One head at a time, since BLAS can read a head where the projection has left it."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        pairs = zip(query.unbind(1), key.unbind(1), strict=True)
        weights = [torch.bmm(q, k.mT).mul_(scale).softmax(-1) for q, k in pairs]
        ctx.save_for_backward(query, key, value, *weights)
        ctx.scale = scale
        return _by_token(list(map(torch.bmm, weights, value.unbind(1))))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, *weights = ctx.saved_tensors
        for_query, for_key, for_value = [], [], []
        for head, weight in enumerate(weights):
            for_weight = torch.bmm(upstream[:, head], value[:, head].mT)
            for_scores = torch.ops.aten._softmax_backward_data(for_weight, weight, -1, weight.dtype)
            for_scores.mul_(ctx.scale)
            for_query.append(torch.bmm(for_scores, key[:, head]))
            for_key.append(torch.bmm(for_scores.mT, query[:, head]))
            for_value.append(torch.bmm(weight.mT, upstream[:, head]))
        return _by_token(for_query), _by_token(for_key), _by_token(for_value), None
