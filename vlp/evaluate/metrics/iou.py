"""Intersection over union (IoU) of predicted and true segmentation maps."""

import numpy as np


def overlaps(predicted: np.ndarray, truth: np.ndarray, classes: int) -> np.ndarray:
    """Count an image's right, predicted and true pixels, as (3, classes). Void is left out."""
    predicted = predicted[truth < classes]
    truth = truth[truth < classes]
    parts = truth[predicted == truth], predicted, truth
    return np.stack([np.bincount(part, minlength=classes + 1)[:classes] for part in parts])


def ious(counts: np.ndarray) -> np.ndarray:
    """Return each class's IoU from `overlaps`, or NaN if it is neither true nor predicted."""
    union = counts[1] + counts[2] - counts[0]
    return np.where(union > 0, counts[0] / union.clip(min=1), np.nan)


def miou(counts: np.ndarray) -> float:
    """Return the mean IoU over the classes that occur, or NaN if every pixel is void."""
    return float(np.nanmean(ious(counts))) if counts[2].any() else np.nan
