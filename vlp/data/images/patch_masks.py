"""Which patches a view hides or keeps. Each row is decided by its own row of draws."""

import math

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

_TRIES = 96
_FAILURES_IN_A_ROW = 10
_LOG_ASPECT = math.log(1 / 0.3)
BLOCK_DRAWS = 4 * _TRIES


def block_masks(side: int, ratios: Floats, draws: Floats) -> NDArray[np.bool_]:
    """Draw (rows, side * side) masks that are unions of rectangles, as in BEiT.

    A mask may fall short of its ratio.
    """
    masks = np.zeros((len(ratios), side, side), bool)
    left = (ratios * side * side).astype(np.int64)
    failures = np.zeros(len(ratios), np.int64)
    least = max(1, side // 3) ** 2
    cells = np.arange(side)
    for attempt in draws.reshape(len(ratios), _TRIES, 4).swapaxes(0, 1):
        rows = np.flatnonzero((left > 0) & (failures < _FAILURES_IN_A_ROW))
        if not len(rows):
            break
        area = least + (left[rows] - least) * attempt[rows, 0]
        aspect = np.exp(_LOG_ASPECT * (2 * attempt[rows, 1] - 1))
        sizes = np.sqrt(np.stack([area * aspect, area / aspect], 1)).round()
        starts = np.floor(attempt[rows, 2:] * (side - sizes + 1))
        inside = (cells >= starts[..., None]) & (cells < (starts + sizes)[..., None])
        new = inside[:, 0, :, None] & inside[:, 1, None, :] & ~masks[rows]
        added = new.sum((1, 2))
        fits = (sizes < side).all(1) & (added >= 1) & (added <= left[rows])
        masks[rows[fits]] |= new[fits]
        left[rows] -= added * fits
        failures[rows] = np.where(fits, 0, failures[rows] + 1)
    return masks.reshape(len(ratios), -1)


def disjoint_sets(draws: Floats, sets: int, size: int) -> NDArray[np.int64]:
    """Choose (sets, rows, size) distinct patch numbers, from a random number for each patch."""
    return draws.argsort(1)[:, : sets * size].reshape(-1, sets, size).swapaxes(0, 1).copy()
