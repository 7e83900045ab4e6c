"""Losses between two views of each image. The projections `z` are (batch, 2, width).

A function that takes `own` returns the sum over those samples of the mean over their two views.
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
    weights: Tensor | None = None,  # (batch,), one for each positive pair
) -> tuple[Tensor, Tensor]:
    """Return the InfoNCE or the decoupled (DCL) loss, and the coupling factor.

    With the positive's logit p and the negatives' summed exponentials U, InfoNCE is -p + ln(e^p +
    U), DCL is -p + ln U, and the coupling factor is U / (e^p + U).
    """
    loss, couplings = loss_and_couplings(z, temperature, own, decoupled, weights)
    return loss, couplings.sum() / 2


def loss_and_couplings(
    z: Tensor, temperature: float, own: slice, decoupled: bool, weights: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Do what `contrastive_loss` does, but return the coupling factor of every view."""
    views = F.normalize(z, dim=2).flatten(0, 1)
    anchors = torch.arange(len(views), device=z.device).view(-1, 2)[own].reshape(-1, 1)
    couplings = [z.new_zeros(0)]

    def loss_of(logits: Tensor, part: slice) -> Tensor:
        itself, other = anchors[part], anchors[part] ^ 1
        positive = logits.gather(1, other)[:, 0]
        negatives = logits.scatter(1, torch.cat([itself, other], 1), -math.inf).logsumexp(1)
        couplings.append((negatives - positive).detach().sigmoid())
        pull = positive if weights is None else positive * weights[itself[:, 0] // 2]
        return ((negatives if decoupled else negatives.logaddexp(positive)) - pull).sum()

    loss = sum_over_rows(loss_of, views[anchors[:, 0]] / temperature, views)
    return loss / 2, torch.cat(couplings)


@torch.no_grad()
def dclw_weights(z: Tensor, sigma: float) -> Tensor:
    """Return DCLW's weights of the positive pairs. Their mean is 1; a distant pair weighs more."""
    return 2 - len(z) * (F.cosine_similarity(z[:, 0], z[:, 1]) / sigma).softmax(0)


def queue_loss(
    queries: Tensor, keys: Tensor, queue: Tensor, temperature: float, decoupled: bool = False
) -> Tensor:
    """Return MoCo's loss, summed over the queries. All three tensors have rows of unit norm."""
    positive = (queries * keys).sum(1) / temperature
    negatives = queries @ queue.T / temperature
    rest = negatives.to(positive.dtype).logsumexp(1)
    return ((rest if decoupled else rest.logaddexp(positive)) - positive).sum()


def alignment(z: Tensor, alpha: float = 2.0) -> Tensor:
    """Return the batch's mean distance between two normalised views, each to the power `alpha`."""
    z = F.normalize(z, dim=2)
    return (z[:, 0] - z[:, 1]).norm(dim=1).pow(alpha).mean()


def uniformity(z: Tensor, t: float = 2.0) -> Tensor:
    """Return ln mean exp(-t x squared distance) between different images, averaged over views."""
    views = F.normalize(z, dim=2).transpose(0, 1)
    pairs = len(z) * (len(z) - 1)
    same = torch.eye(len(z), dtype=torch.bool, device=z.device)
    logits = (2 * t * (views @ views.mT - 1)).masked_fill(same, -math.inf)
    return logits.logsumexp((1, 2)).mean() - math.log(pairs)


def crossed_cosines(predicted: Tensor, target: Tensor) -> Tensor:
    """Return (batch, 2) cosines of each view's prediction with the other view's detached target."""
    return F.cosine_similarity(predicted, target.detach().flip(1), dim=2)


def barlow_loss(z: Tensor, off_diagonal: float = 0.005) -> Tensor:
    """Return the Barlow Twins loss of the whole batch."""
    z = (z - z.mean(0)) / (z.var(0, correction=0) + 1e-5).sqrt()
    correlations = z[:, 0].T @ z[:, 1] / len(z)
    diagonal = correlations.diagonal()
    others = correlations.square().sum() - diagonal.square().sum()
    return (1 - diagonal).square().sum() + off_diagonal * others


def ocl_loss(
    z: Tensor,
    scale: Tensor | float,  # 1 / temperature
    kappa: float | None,  # The T-SP similarity's concentration, or None for the plain cosine.
    own: slice = slice(None),
    group: int | None = None,  # So many neighbours in the batch are each other's negatives.
) -> Tensor:
    """Return OCL's symmetric cross-entropy between the two sets of patches of each image."""
    z = F.normalize(z, dim=2)
    first, last, _ = own.indices(len(z))
    group = group or len(z)
    total = z.new_zeros(())
    for start in range(first - first % group, last, group):
        members = z[start : start + group]
        anchors = torch.arange(max(first, start), min(last, start + group), device=z.device) - start
        for view in (0, 1):
            similarity = members[anchors, view] @ members[:, 1 - view].T
            if kappa is not None:
                similarity = (1 + similarity) / (2 + 2 * kappa * (1 - similarity))
            total = total + F.cross_entropy(scale * similarity, anchors, reduction="sum") / 2
    return total
