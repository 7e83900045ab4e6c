"""Scores and gaps with a 95% interval that covers both the seeds and the test set."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from vlp.evaluate.metrics import paired


class Estimate(NamedTuple):
    """A share of 1, and the ends of its interval."""

    value: float
    low: float
    high: float

    def __str__(self) -> str:
        value, low, high = (100 * each for each in self)
        return f"{value:.1f} ({low:.1f} to {high:.1f})"

    def verdict(self) -> str:
        """Judge the claim that this gap is above 0."""
        return "agrees" if self.low > 0 else "disagrees" if self.high < 0 else "not resolved"


@dataclass(frozen=True)
class Scores:
    """What each query scored under each seed. A difference of two is paired by both."""

    by_seed: Sequence[paired.Outcomes]

    @classmethod
    def of_runs(cls, figures: Sequence[float]) -> "Scores":
        """Hold a figure of the training itself, which has no test set."""
        return cls([paired.Outcomes.of_mean(np.array([each])) for each in figures])

    def __sub__(self, other: "Scores") -> "Scores":
        pairs = zip(self.by_seed, other.by_seed, strict=True)
        return Scores([one._replace(values=one.values - two.values) for one, two in pairs])

    def estimate(self) -> Estimate:
        """Add Student's intervals over the seeds and over the queries, in quadrature."""
        first, count = self.by_seed[0], len(self.by_seed)
        values = np.stack([each.values for each in self.by_seed])
        means, of_seeds, of_queries = values @ first.weights, 0.0, 0.0
        if count > 1:
            of_seeds = stdtrit(count - 1, 0.975) * means.std(ddof=1) / math.sqrt(count)
        if values.shape[1] > 1:
            of_queries = paired.half_width(first._replace(values=values.mean(0)))
        mean, half = float(means.mean()), math.hypot(of_seeds, of_queries)
        return Estimate(mean, mean - half, mean + half)
