"""Multi-label losses on sparse targets, computed a few rows of logits at a time.

Each takes (batch, width) features and a linear layer's weight and bias. A target's weight is 1, or
0 to ignore it.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from vlp.losses.bag_softmax import SparseTargets
from vlp.losses.chunked import RowLoss, sum_over_rows

_LEAST_PROBABILITY = 1e-8
_EXCLUDED = -100.0


def _with_labels(loss_of: Callable[[Tensor, Tensor], Tensor], targets: SparseTargets) -> RowLoss:
    """Give `loss_of` each chunk's logits and its dense labels."""

    def on_chunk(logits: Tensor, part: slice) -> Tensor:
        # Other chunks' targets get weight 0, which spares a GPU the wait for an index range.
        rows = (targets.rows - part.start).clamp_(0, len(logits) - 1)
        weights = targets.weights.to(logits.dtype) * (rows == targets.rows - part.start)
        labels = torch.zeros_like(logits).index_put_(
            (rows, targets.columns), weights, accumulate=True
        )
        return loss_of(logits, labels)

    return on_chunk


def bce_loss(features: Tensor, weight: Tensor, bias: Tensor, targets: SparseTargets) -> Tensor:
    """Return the binary cross-entropy, summed over samples and classes.

    The soft-margin loss is this divided by the number of classes.
    """

    def loss_of(logits: Tensor, labels: Tensor) -> Tensor:
        return F.binary_cross_entropy_with_logits(logits, labels, reduction="sum")

    return sum_over_rows(_with_labels(loss_of, targets), features, weight, bias)


def asymmetric_loss(
    features: Tensor,
    weight: Tensor,
    bias: Tensor,
    targets: SparseTargets,
    gamma_positive: float = 0.0,
    gamma_negative: float = 4.0,
    margin: float = 0.05,
) -> Tensor:
    """Return the asymmetric loss (ASL), summed over samples and classes.

    The gradient also flows through the focusing factors.
    """

    def loss_of(logits: Tensor, labels: Tensor) -> Tensor:
        p = logits.sigmoid()
        present = labels > 0
        right = torch.where(present, p, (1 - p + margin).clamp(max=1))
        # The floor keeps a power below 1 differentiable where the answer is fully right.
        miss = (1 - right).clamp_min(_LEAST_PROBABILITY)
        focus = torch.where(present, miss**gamma_positive, miss**gamma_negative)
        return -(focus * right.clamp_min(_LEAST_PROBABILITY).log()).sum()

    return sum_over_rows(_with_labels(loss_of, targets), features, weight, bias)


def two_way_loss(
    features: Tensor,
    weight: Tensor,
    bias: Tensor,
    targets: SparseTargets,
    own: slice = slice(None),
    positive_temperature: float = 4.0,
    negative_temperature: float = 1.0,
) -> Tensor:
    """Return the two-way multi-label loss, multiplied by the batch size.

    That loss is a mean over the samples plus a mean over the classes, each of those that have a
    positive. The result is the `own` samples' part and a proportional share of the classes' part.
    """

    def loss_of(logits: Tensor, labels: Tensor) -> Tensor:
        tp, tn = positive_temperature, negative_temperature
        positives = tp * (-logits / tp + _EXCLUDED * (1 - labels)).logsumexp(1)
        negatives = tn * (logits / tn + _EXCLUDED * labels).logsumexp(1)
        return (F.softplus(negatives + positives) * labels.amax(1)).sum()

    batch = len(features)
    first, last, _ = own.indices(batch)
    rows, columns, ones = (each[targets.weights > 0] for each in targets)
    by_sample = _with_labels(loss_of, SparseTargets(rows - first, columns, ones))
    samples = sum_over_rows(by_sample, features[own], weight, bias)

    present, places = columns.unique(return_inverse=True)
    start, stop = (len(present) * edge // batch for edge in (first, last))
    by_class = _with_labels(loss_of, SparseTargets(places - start, rows, ones))
    # In the transposed product, the bias is one more feature.
    layer = torch.cat([weight[present[start:stop]], bias[present[start:stop], None]], 1)
    classes = sum_over_rows(by_class, layer, F.pad(features, (0, 1), value=1.0))
    return batch * (samples / max(1, len(rows.unique())) + classes / max(1, len(present)))


def asymmetric_prior(log_odds: Tensor, positive: float, negative: float, margin: float) -> Tensor:
    """Return the constant logits that minimise ASL for tokens with these log-odds.

    ASL forgives unlikely negatives, so these logits lie far above the log-odds.
    """
    p = (logits := torch.linspace(-16, 4, 201, device=log_odds.device)).sigmoid()
    shifted = (p - margin).clamp_min(0)
    share = log_odds.sigmoid()[:, None]
    present = (1 - p) ** positive * p.log()
    absent = shifted**negative * torch.log1p(-shifted)
    return logits[(share * present + (1 - share) * absent).argmax(1)]
