"""95% intervals for the luck of the test set's draw. They leave out that of training."""

import math
from collections.abc import Callable, Iterator

import numpy as np

Interval = tuple[float, float]

Z = 1.959964
RESAMPLES = 1000


def wilson(share: float, count: float) -> Interval:
    centre, room = share + Z**2 / (2 * count), 1 + Z**2 / count
    half = Z * math.sqrt(max(0.0, share * (1 - share)) / count + Z**2 / (4 * count**2))
    return max(0.0, min(share, (centre - half) / room)), min(
        1.0, max(share, (centre + half) / room)
    )


def clustered(hits: np.ndarray, clusters: np.ndarray) -> Interval:
    """Of the mean of `hits`, which are alike within a cluster, as an image's captions are."""
    share, count = float(hits.mean()), len(np.unique(clusters))
    variance = (np.bincount(clusters, hits - share) ** 2).sum() / len(hits) ** 2
    worth = min(len(hits), share * (1 - share) / variance) if variance > 1e-15 else count
    return wilson(share, worth)


def resamples(count: int, times: int = RESAMPLES) -> Iterator[np.ndarray]:
    """How often each sample is drawn, for each of the bootstrap's draws."""
    generator = np.random.default_rng(0)
    for _ in range(times):
        yield np.bincount(generator.integers(count, size=count), minlength=count).astype(float)


def around(score: float, draws: list[float], most: float = 1.0) -> Interval:
    """The draws' spread, moved to the score: a mean over rare classes is biased in every draw."""
    low, middle, high = np.nanpercentile(draws, [2.5, 50, 97.5])
    least = 0.0 if min(low, score) >= 0 else -1.0  # ARI may be negative
    return max(least, float(score + (low - middle))), min(most, float(score + (high - middle)))


def bootstrap(
    by_sample: np.ndarray, score: Callable[[np.ndarray], float], most: float = 1.0
) -> Interval:
    """Of a score that is a function of the samples' summed rows."""
    rows = by_sample.reshape(len(by_sample), -1).astype(float)
    sums = ((drawn @ rows).reshape(by_sample.shape[1:]) for drawn in resamples(len(rows)))
    return around(score(by_sample.sum(0)), [score(each) for each in sums], most)


def of_mean(values: np.ndarray, most: float = 1.0) -> Interval:
    return bootstrap(values, lambda total: float(total) / len(values), most)
