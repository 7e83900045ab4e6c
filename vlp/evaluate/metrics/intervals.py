"""95% confidence intervals. They cover the sampling of the test set, and not that of training."""

import math
from collections.abc import Callable, Iterator

import numpy as np

Interval = tuple[float, float]

Z = 1.959964
RESAMPLES = 1000


def wilson(share: float, count: float) -> Interval:
    """Return Wilson's score interval for a proportion of `count` samples."""
    centre = share + Z**2 / (2 * count)
    denominator = 1 + Z**2 / count
    half_width = Z * math.sqrt(max(0.0, share * (1 - share)) / count + Z**2 / (4 * count**2))
    low = max(0.0, min(share, (centre - half_width) / denominator))
    high = min(1.0, max(share, (centre + half_width) / denominator))
    return low, high


def clustered(hits: np.ndarray, clusters: np.ndarray) -> Interval:
    """Return Wilson's interval for the mean of `hits`, at their effective sample size.

    Hits in one cluster are correlated, as those of one image's captions are.
    """
    share = float(hits.mean())
    count = len(np.unique(clusters))
    variance = (np.bincount(clusters, hits - share) ** 2).sum() / len(hits) ** 2
    effective_size = min(len(hits), share * (1 - share) / variance) if variance > 1e-15 else count
    return wilson(share, effective_size)


def resamples(count: int, times: int = RESAMPLES) -> Iterator[np.ndarray]:
    """Yield, for each bootstrap resample, how often each sample is drawn."""
    generator = np.random.default_rng(0)
    for _ in range(times):
        yield np.bincount(generator.integers(count, size=count), minlength=count).astype(float)


def around(score: float, draws: list[float], most: float = 1.0) -> Interval:
    """Return the percentile interval of bootstrap `draws`, shifted to centre on `score`.

    The shift is needed because a mean over rare classes is biased in every resample.
    """
    low, middle, high = np.nanpercentile(draws, [2.5, 50, 97.5])
    least = 0.0 if min(low, score) >= 0 else -1.0  # ARI may be negative.
    return max(least, float(score + (low - middle))), min(most, float(score + (high - middle)))


def bootstrap(
    by_sample: np.ndarray, score: Callable[[np.ndarray], float], most: float = 1.0
) -> Interval:
    """Return the bootstrap interval of a score that is a function of the samples' summed rows."""
    rows = by_sample.reshape(len(by_sample), -1).astype(float)
    sums = ((drawn @ rows).reshape(by_sample.shape[1:]) for drawn in resamples(len(rows)))
    return around(score(by_sample.sum(0)), [score(each) for each in sums], most)


def of_mean(values: np.ndarray, most: float = 1.0) -> Interval:
    """Return the bootstrap interval of the mean of `values`."""
    return bootstrap(values, lambda total: float(total) / len(values), most)
