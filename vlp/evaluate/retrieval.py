"""Recall in both directions between all images and all of their captions."""

import torch
from torch import Tensor

from vlp.evaluate.ranking import ranks_of_truth, share_within

DEPTHS = (1, 5, 10)


def recall(images: Tensor, texts: Tensor, owners: Tensor) -> dict[str, float]:
    """`owners` gives each text's image. An image is found when any of its captions is."""
    indices = torch.arange(len(images))
    ranks = {
        "text_to_image": ranks_of_truth(texts, owners, images, indices),
        "image_to_text": ranks_of_truth(images, indices, texts, owners),
    }
    return {f"{way}_r{k}": share_within(found, k) for way, found in ranks.items() for k in DEPTHS}
