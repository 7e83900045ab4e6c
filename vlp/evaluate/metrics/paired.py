"""The difference between two models on the same queries, with a paired 95% interval."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from vlp.evaluate.metrics.intervals import Interval


class Outcomes(NamedTuple):
    """What each query scored. The metric is `weights @ values`, and the weights sum to 1."""

    values: np.ndarray
    weights: np.ndarray
    clusterings: Sequence[np.ndarray]
    """Each numbers the queries, with one number for those that are not independent."""

    @classmethod
    def of_mean(cls, values: np.ndarray, *clusterings: np.ndarray) -> "Outcomes":
        """Return the outcomes of a plain mean. With no clustering, every query stands alone."""
        count = len(values)
        return cls(
            values.astype(float), np.full(count, 1 / count), clusterings or [np.arange(count)]
        )

    @classmethod
    def averaged(cls, parts: Sequence["Outcomes"]) -> "Outcomes":
        """Return the outcomes of the mean of several metrics."""
        values, weights, clusterings = zip(*parts, strict=True)
        joined = [np.concatenate(each) for each in zip(*clusterings, strict=True)]
        return cls(np.concatenate(values), np.concatenate(weights) / len(parts), joined)


def difference(first: Outcomes, second: Outcomes) -> tuple[float, Interval]:
    """Return the first metric less the second, with Student's interval over the clusters.

    A query that both get right, or both wrong, adds no noise. So this resolves gaps that the two
    models' own intervals would hide.
    """
    gaps = first._replace(values=first.values - second.values)
    gap, half = float(gaps.weights @ gaps.values), half_width(gaps)
    return gap, (max(-1.0, gap - half), min(1.0, gap + half))


def half_width(outcomes: Outcomes) -> float:
    """Return half of Student's interval for a metric. Of several clusterings, the widest counts."""
    from scipy.special import stdtrit  # Every command that encodes images loads this module.

    values, weights, clusterings = outcomes

    def by(clusters: np.ndarray) -> float:
        if (count := len(np.unique(clusters))) < 2:
            return math.inf
        residuals = np.bincount(clusters, weights * (values - weights @ values))
        return stdtrit(count - 1, 0.975) * math.sqrt(residuals @ residuals * count / (count - 1))

    return float(max(map(by, clusterings)))
