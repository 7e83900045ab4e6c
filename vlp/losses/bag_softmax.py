"""SuperClass's linear layer and softmax loss, fused and computed a few rows at a time.

The loss's gradient is known in closed form, so each chunk's gradient is computed while its logits
are still in memory. Nothing of size batch x vocabulary is kept and nothing is computed twice, so
the whole costs three matrix products.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from vlp.losses.recycled import large_empty
from vlp.utils.arithmetic import ceil_div

_CHUNK_LOGITS = {"cpu": 2**25, "cuda": 2**27}
_FP16_BOOST = 1024.0  # It lifts probabilities of 1 / vocabulary out of fp16's subnormal range.


class SparseTargets(NamedTuple):
    """The non-zero entries of a (batch, vocabulary) matrix of weights."""

    rows: Tensor
    columns: Tensor
    weights: Tensor


def chunk_softmax(
    logits: Tensor, bias: Tensor, mass: Tensor, boost: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Compute the softmax of 16-bit logits in fp32.

    It returns each row's log-partition, `boost` x its softmax in 16 bits, and the sum of the
    softmaxes weighted by `mass`. When it is compiled, the fp32 matrix is never stored.
    """
    scores = logits + bias
    partition = scores.logsumexp(1)
    softmax = (scores - partition[:, None]).exp()
    return partition, (softmax * boost).to(logits.dtype), (softmax * mass[:, None]).sum(0)


def bag_softmax_loss(
    features: Tensor,  # (batch, width)
    weight: Tensor,  # (vocabulary, width)
    bias: Tensor,  # (vocabulary,)
    targets: SparseTargets,
    chunk_rows: int | None = None,
    softmax: Callable[..., tuple[Tensor, Tensor, Tensor]] = chunk_softmax,
) -> Tensor:
    """Return -sum(targets * log_softmax(features @ weight.T + bias))."""
    if not len(features):  # Every input must still get a gradient, which other ranks wait for.
        return (features @ weight.T + bias).sum()
    device = features.device.type
    matmul = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
    if chunk_rows is None:
        chunks = ceil_div(len(features) * len(weight), _CHUNK_LOGITS.get(device, 2**25))
        chunk_rows = ceil_div(len(features), chunks)
    wanted = torch.is_grad_enabled()
    with torch.autocast(device, enabled=False):
        features = features.to(weight.dtype)
        return _BagSoftmax.apply(
            features, weight, bias, targets, chunk_rows, matmul, softmax, wanted
        )


class _BagSoftmax(torch.autograd.Function):
    """The fused loss. `forward` computes the gradients too, and `backward` only scales them."""

    @staticmethod
    def forward(
        ctx: Any,
        features: Tensor,
        weight: Tensor,
        bias: Tensor,
        targets: SparseTargets,
        chunk_rows: int,
        matmul: torch.dtype,
        softmax: Callable[..., tuple[Tensor, Tensor, Tensor]],
        wants_gradient: bool,
    ) -> Tensor:
        rows, columns, shares = targets.rows, targets.columns, targets.weights.to(weight.dtype)
        mass = shares.new_zeros(len(features)).index_add_(0, rows, shares)
        unit_shares = shares / mass.clamp_min(torch.finfo(mass.dtype).tiny)[rows]
        narrow = matmul != weight.dtype
        table = weight.to(matmul)
        boost = _FP16_BOOST if matmul == torch.float16 else 1.0
        buffer = large_empty(weight, 0 if narrow else min(chunk_rows, len(features)), len(weight))
        loss = weight.new_zeros(())
        if wants_gradient:
            d_features = torch.empty_like(features)
            d_weight = large_empty(weight, *weight.shape)
            d_bias = torch.zeros_like(bias)

        for start in range(0, len(features), chunk_rows):
            part = slice(start, start + chunk_rows)
            inputs = features[part]
            # Other chunks' targets get weight 0, which spares a GPU the wait for an index range.
            local_rows = (rows - start).clamp_(0, len(inputs) - 1)
            inside = local_rows == rows - start
            places = (local_rows, columns)
            if narrow:
                logits = inputs.to(matmul) @ table.T
                partition, errors, sums = softmax(logits, bias.detach(), mass[part], boost)
                chosen = logits[places] + bias[columns] - partition[local_rows]
            else:
                errors = torch.addmm(bias, inputs, table.T, out=buffer[: len(inputs)])
                chosen = torch.log_softmax(errors, 1, out=errors)[places]
            loss -= (chosen * shares * inside).sum()
            if not wants_gradient:
                continue

            # d loss / d logits = mass x (softmax - target / mass); the mass joins the features.
            scaled = inputs * mass[part, None]
            if narrow:
                errors.index_put_(places, (-boost * unit_shares * inside).to(matmul), True)
                d_bias.add_(sums).index_put_((columns,), -shares * inside, accumulate=True)
                d_features[part] = errors @ table
                update = errors.T @ (scaled / len(inputs) ** 0.5).to(matmul)
                if start == 0:
                    d_weight.zero_()
                d_weight.add_(update, alpha=len(inputs) ** 0.5 / boost)
            else:
                errors.exp_().index_put_(places, -unit_shares * inside, accumulate=True)
                d_bias.addmv_(errors.T, mass[part])
                torch.mm(errors, table, out=d_features[part])
                d_weight.addmm_(errors.T, scaled, beta=min(start, 1))

        if wants_gradient:
            ctx.gradients = d_features.mul_(mass[:, None] / boost), d_weight, d_bias
        return loss

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.gradients is None:
            raise RuntimeError("The fused loss hands over its gradients, so it goes backward once.")
        # With no other reference, autograd takes these as `.grad` without a copy.
        gradients, ctx.gradients = ctx.gradients, None
        return *(gradient.mul_(upstream) for gradient in gradients), *[None] * 5
