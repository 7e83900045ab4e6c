"""How probabilities compare with how often they come true."""

from typing import Any

import numpy as np

_BINS = 10
_THRESHOLDS = (0.5, 0.8)


def report(probabilities: np.ndarray, truth: np.ndarray) -> dict[str, Any]:
    """Return the expected calibration error, its bins, and the tags above two thresholds.

    Each group that has tags gives their count, their mean probability and their precision.
    """

    def group(chosen: np.ndarray) -> dict[str, float]:
        return {
            "tags": int(chosen.sum()),
            "probability": float(probabilities[chosen].mean(dtype=np.float64)),
            "precision": float(truth[chosen].mean()),
        }

    numbers = np.minimum(probabilities * _BINS, _BINS - 1).astype(int)
    bins = [{"from": int(n) / _BINS} | group(numbers == n) for n in np.unique(numbers)]
    gaps = sum(each["tags"] * abs(each["probability"] - each["precision"]) for each in bins)
    above = [
        {"from": t} | group(chosen) for t in _THRESHOLDS if (chosen := probabilities > t).any()
    ]
    return {"error": gaps / probabilities.size, "bins": bins, "above": above}
