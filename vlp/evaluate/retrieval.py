"""Recall in both directions between all images and all of their captions."""

import torch
from torch import Tensor

from vlp.evaluate.ranking import ranks_of_truth, share_within

DEPTHS = (1, 5, 10)


METRICS = (
    *(f"{way}_r{k}" for way in ("text_to_image", "image_to_text") for k in DEPTHS),
    "mean_recall",
)


def recall(images: Tensor, texts: Tensor | None, owners: Tensor) -> dict[str, float]:
    """`owners` gives each text's image. An image is found when any of its captions is.

    Without `texts`, `images` holds each image's score for each text.
    """
    indices = torch.arange(len(images))
    queries, candidates = (images.T, None) if texts is None else (texts, images)
    ranks = (
        ranks_of_truth(queries, owners, candidates, indices),
        ranks_of_truth(images, indices, texts, owners),
    )
    shares = [share_within(found, k) for found in ranks for k in DEPTHS]
    return dict(zip(METRICS, [*shares, sum(shares) / len(shares)], strict=True))
