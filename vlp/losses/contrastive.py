"""CLIP's and SigLIP's losses, computed a few rows at a time.

Embeddings are (batch, width) and have unit norm. Each loss is summed over the `own` pairs, which
are compared with the whole batch. The published loss is the mean over all pairs.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from vlp.losses.chunked import sum_over_rows


def matching_loss(anchors: Tensor, candidates: Tensor, right: Tensor) -> Tensor:
    """Return the summed cross-entropy of picking each anchor's `right` candidate by dot product."""
    return sum_over_rows(
        lambda logits, part: F.cross_entropy(logits, right[part], reduction="sum"),
        anchors,
        candidates,
    )


def clip_loss(images: Tensor, texts: Tensor, scale: Tensor, own: slice = slice(None)) -> Tensor:
    """Return CLIP's loss: the mean of the image-to-text and text-to-image cross-entropies."""
    pairs = torch.arange(len(images), device=images.device)[own]
    by_image = matching_loss(scale * images[own], texts, pairs)
    by_text = matching_loss(scale * texts[own], images, pairs)
    return (by_image + by_text) / 2


def pair_distillation_loss(
    student: tuple[Tensor, Tensor, Tensor],
    teacher: tuple[Tensor, Tensor, Tensor | float],
    own: slice = slice(None),
) -> Tensor:
    """Return the cross-entropy of a student's in-batch softmax against a teacher's, both ways.

    Each is its images, its texts and its scale. The teacher's may have another width.
    """
    *sides, scale = student
    teacher_images, teacher_texts, teacher_scale = teacher

    def one_way(ours: Sequence[Tensor], anchors: Tensor, candidates: Tensor) -> Tensor:
        anchors = teacher_scale * anchors[own]

        def loss_of(logits: Tensor, part: slice) -> Tensor:
            targets = (anchors[part] @ candidates.T).softmax(1)
            return F.cross_entropy(logits, targets.to(logits.dtype), reduction="sum")

        return sum_over_rows(loss_of, scale * ours[0][own], ours[1])

    by_image = one_way(sides, teacher_images, teacher_texts)
    by_text = one_way(sides[::-1], teacher_texts, teacher_images)
    return (by_image + by_text) / 2


def siglip_loss(
    images: Tensor, texts: Tensor, scale: Tensor, bias: Tensor, own: slice = slice(None)
) -> Tensor:
    """Return SigLIP's loss: a binary cross-entropy on every pair of an image and a text."""
    pairs = torch.arange(len(images), device=images.device)[own, None]

    def loss_of(logits: Tensor, part: slice) -> Tensor:
        signs = torch.ones_like(logits).scatter_(1, pairs[part], -1.0)
        return F.softplus(signs * logits).sum()

    return sum_over_rows(loss_of, scale * images[own], texts, bias)
