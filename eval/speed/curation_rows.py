"""How the search for near copies grows with the data."""

import time

import numpy as np
from measure import Row, Settings

from vlp.tools.curation.neighbours import close_pairs, groups_of

_WIDTH = 512
_PLANTED_SHARE = 0.05
_COSINES = 0.8, 0.98  # ResNet-18's altered copies lie in this range.
_THRESHOLD = 0.78
_ROWS = 50_000


def made_up(count: int) -> tuple[np.ndarray, int]:
    """Return unit vectors whose last rows are near their first ones, and how many those are.

    The variance along the k-th axis falls as 1 / (k + 10), about as that of image features does.
    """
    generator = np.random.default_rng(count)
    spread = ((np.arange(_WIDTH) + 10) ** -0.5).astype(np.float32)
    vectors = np.empty((count, _WIDTH), np.float32)
    for part in np.array_split(vectors, max(1, count // _ROWS)):
        part[:] = generator.standard_normal(part.shape, np.float32) * spread
        part /= np.linalg.norm(part, axis=1, keepdims=True)
    planted = round(_PLANTED_SHARE * count)
    originals, aside = vectors[:planted], vectors[-planted:]
    aside -= (aside * originals).sum(1, keepdims=True) * originals
    aside /= np.linalg.norm(aside, axis=1, keepdims=True)
    cosines = generator.uniform(*_COSINES, (planted, 1))
    aside[:] = cosines * originals + np.sqrt(1 - cosines**2) * aside
    return vectors, planted


def near_copies(settings: Settings) -> list[Row]:
    """Ours is the time for a million vectors, and the peer that for a tenth of them."""
    times, found = [], []
    for count in (25_000, 50_000) if settings.quick else (100_000, 1_000_000):
        vectors, planted = made_up(count)
        started = time.perf_counter()
        groups = groups_of(count, close_pairs(vectors, _THRESHOLD))
        times.append(time.perf_counter() - started)
        found.append(round(float((groups[:planted] == groups[-planted:]).mean()), 4))
    few, many = times
    return [Row("near_copies", "a tenth of the vectors", "s", many, few, details={"found": found})]


ROWS = {"near_copies": near_copies}
