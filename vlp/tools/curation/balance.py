"""MetaCLIP's balancing, which thins out the samples whose words are all common.

Paper: Demystifying CLIP Data, https://arxiv.org/abs/2309.16671.
"""

import math
from collections import Counter
from collections.abc import Iterable

import numpy as np


def cap(counts: Counter[str], tail_share: float) -> int:
    """Return the least count t for which the words in at most t captions hold this share of all."""
    ascending = np.sort(np.fromiter(counts.values(), np.int64))
    if not len(ascending):
        return 1
    at = np.searchsorted(ascending.cumsum(), tail_share * ascending.sum())
    return int(ascending[min(at, len(ascending) - 1)])


def chance(words: Iterable[str], counts: Counter[str], most: int) -> float:
    """Return the probability of keeping a sample. Each word keeps it with min(1, t / count)."""
    return 1 - math.prod(1 - min(1, most / counts[word]) for word in set(words))
