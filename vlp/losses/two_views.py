"""Losses between two views of each image. `z` is (batch, 2, width).

Where there is an `own`, the result is the sum over those samples of the mean over their views.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from vlp.losses.chunked import sum_over_rows


def contrastive_loss(
    z: Tensor,
    temperature: float,
    own: slice = slice(None),
    decoupled: bool = False,
    weights: Tensor | None = None,  # (batch,) on the positive pairs
) -> tuple[Tensor, Tensor]:
    """InfoNCE, -p + ln(e^p + U), or DCL, -p + ln U; and the coupling factor U / (e^p + U)."""
    views = F.normalize(z, dim=2).flatten(0, 1)
    anchors = torch.arange(len(views), device=z.device).view(-1, 2)[own].reshape(-1, 1)
    couplings = [z.new_zeros(())]

    def loss_of(logits: Tensor, part: slice) -> Tensor:
        itself, other = anchors[part], anchors[part] ^ 1
        positive = logits.gather(1, other)[:, 0]
        negatives = logits.scatter(1, torch.cat([itself, other], 1), -math.inf).logsumexp(1)
        couplings.append((negatives - positive).detach().sigmoid().sum())
        pull = positive if weights is None else positive * weights[itself[:, 0] // 2]
        return ((negatives if decoupled else negatives.logaddexp(positive)) - pull).sum()

    loss = sum_over_rows(loss_of, views[anchors[:, 0]] / temperature, views)
    return loss / 2, torch.stack(couplings).sum() / 2


@torch.no_grad()
def dclw_weights(z: Tensor, sigma: float) -> Tensor:
    """Their mean is 1, and a pair that is far apart weighs more."""
    return 2 - len(z) * (F.cosine_similarity(z[:, 0], z[:, 1]) / sigma).softmax(0)


def queue_loss(
    queries: Tensor, keys: Tensor, queue: Tensor, temperature: float, decoupled: bool = False
) -> Tensor:
    """MoCo's, summed over the queries. All three have rows of unit norm."""
    positive, negatives = (queries * keys).sum(1) / temperature, queries @ queue.T / temperature
    rest = negatives.to(positive.dtype).logsumexp(1)
    return ((rest if decoupled else rest.logaddexp(positive)) - positive).sum()


def alignment(z: Tensor, alpha: float = 2.0) -> Tensor:
    """The mean over the batch."""
    z = F.normalize(z, dim=2)
    return (z[:, 0] - z[:, 1]).norm(dim=1).pow(alpha).mean()


def uniformity(z: Tensor, t: float = 2.0) -> Tensor:
    """The mean over the views of ln mean exp(-t x squared distance) within each."""
    views, pairs = F.normalize(z, dim=2).transpose(0, 1), len(z) * (len(z) - 1)
    same = torch.eye(len(z), dtype=torch.bool, device=z.device)
    logits = (2 * t * (views @ views.mT - 1)).masked_fill(same, -math.inf)
    return logits.logsumexp((1, 2)).mean() - math.log(pairs)


def crossed_cosines(predicted: Tensor, target: Tensor) -> Tensor:
    """(batch, 2) of each view's prediction with the other's target, which gets no gradient."""
    return F.cosine_similarity(predicted, target.detach().flip(1), dim=2)


def barlow_loss(z: Tensor, off_diagonal: float = 0.005) -> Tensor:
    """Of the whole batch."""
    z = (z - z.mean(0)) / (z.var(0, correction=0) + 1e-5).sqrt()
    correlations = z[:, 0].T @ z[:, 1] / len(z)
    diagonal = correlations.diagonal()
    others = correlations.square().sum() - diagonal.square().sum()
    return (1 - diagonal).square().sum() + off_diagonal * others


def ocl_loss(
    z: Tensor,
    scale: Tensor | float,  # 1 / temperature
    kappa: float | None,  # of the T-SP similarity; None for the plain cosine
    own: slice = slice(None),
    group: int | None = None,  # neighbours in the batch that are each other's negatives
) -> Tensor:
    z, (first, last, _) = F.normalize(z, dim=2), own.indices(len(z))
    group, total = group or len(z), z.new_zeros(())
    for start in range(first - first % group, last, group):
        members = z[start : start + group]
        anchors = torch.arange(max(first, start), min(last, start + group), device=z.device) - start
        for view in (0, 1):
            similarity = members[anchors, view] @ members[:, 1 - view].T
            if kappa is not None:
                similarity = (1 + similarity) / (2 + 2 * kappa * (1 - similarity))
            total = total + F.cross_entropy(scale * similarity, anchors, reduction="sum") / 2
    return total
