"""Intersection over union (IoU) of predicted and true segmentation maps."""

import numpy as np


def overlaps(predicted: np.ndarray, truth: np.ndarray, classes: int) -> np.ndarray:
    """(3, classes): one image's right, predicted and true pixels. Void pixels count nowhere."""
    predicted, truth = predicted[truth < classes], truth[truth < classes]
    parts = truth[predicted == truth], predicted, truth
    return np.stack([np.bincount(part, minlength=classes + 1)[:classes] for part in parts])


def ious(counts: np.ndarray) -> np.ndarray:
    """Of each class; NaN for one that is neither true nor predicted anywhere."""
    union = counts[1] + counts[2] - counts[0]
    return np.where(union > 0, counts[0] / union.clip(min=1), np.nan)


def miou(counts: np.ndarray) -> float:
    return float(np.nanmean(ious(counts))) if counts[2].any() else np.nan
