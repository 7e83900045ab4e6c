"""COCO's average precision on a resample of the images, without matching the detections again."""

from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np


class _Category(NamedTuple):
    images: np.ndarray
    """Each detection's image, from the highest score down."""
    is_right: np.ndarray
    """This and `counts` are (IoU thresholds, detections)."""
    counts: np.ndarray
    truths: np.ndarray
    """The image of each true object that is no crowd."""


class Matches:
    """The matches that a `COCOeval` has made, for images that are numbered from 0."""

    def __init__(self, scorer: Any) -> None:
        self._recalls = scorer.params.recThrs
        self._thresholds = len(scorer.params.iouThrs)
        by_category = defaultdict(list)
        for cell in filter(None, scorer.evalImgs):
            by_category[cell["category_id"]].append(cell)
        self._categories = [*map(_joined, by_category.values())]

    def average_precision(self, drawn: np.ndarray) -> np.ndarray:
        """Return the AP at each IoU threshold, with each image counted as often as `drawn` says."""
        scores = []
        for images, is_right, counts, truths in self._categories:
            if not (total := drawn[truths].sum()):
                continue
            scores.append(np.zeros(self._thresholds))
            weights = drawn[images]
            for iou in range(self._thresholds):
                # Precision peaks at the right detections, so the curve needs no others.
                hits = weights[is_right[iou]].cumsum()
                seen = (weights * counts[iou]).cumsum()[is_right[iou]]
                best = np.maximum.accumulate(np.append(hits / seen.clip(1), 0)[::-1])[::-1]
                scores[-1][iou] = best[np.searchsorted(hits / total, self._recalls)].mean()
        return np.mean(scores, 0) if scores else np.full(self._thresholds, np.nan)


def _joined(cells: list[dict[str, Any]]) -> _Category:
    order = np.argsort(-np.concatenate([cell["dtScores"] for cell in cells]), kind="stable")
    matched, ignored = (
        np.hstack([cell[key] for cell in cells])[:, order] > 0 for key in ("dtMatches", "dtIgnore")
    )
    images = np.array([cell["image_id"] for cell in cells])
    return _Category(
        images.repeat([len(cell["dtScores"]) for cell in cells])[order],
        matched & ~ignored,
        ~ignored,
        images.repeat([np.count_nonzero(cell["gtIgnore"] == 0) for cell in cells]),
    )
