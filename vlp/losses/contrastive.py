"""CLIP's and SigLIP's losses, computed a few rows at a time.

Embeddings are (batch, width) and have unit norm. Each loss is summed over the `own` pairs, which
are compared with the whole batch. The published loss is the mean over all pairs.

Each tensor of `groups` has a number for each pair. Two pairs that have the same number in any of
them match each other too.
"""

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from vlp.losses.chunked import sum_over_rows


class HardNegatives(NamedTuple):
    """A wrong caption of each pair. Every image is compared with all of them, as in NegCLIP."""

    texts: Tensor  # (batch, width)
    ids: Tensor  # (batch,). Equal texts have equal ids, and a pair that has none has 0.
    caption_ids: Tensor  # (batch,). These are the ids of the true captions.

    def left_out(self, pairs: Tensor) -> Tensor:
        """Return (pairs, batch) flags on those that are absent, or are an image's true caption."""
        return (self.ids == 0) | (self.ids == self.caption_ids[pairs, None])


def _matches(pairs: Tensor, count: int, groups: Sequence[Tensor]) -> Tensor:
    """Return (pairs, count) flags on the pairs that these ones match."""
    groups = groups or [torch.arange(count, device=pairs.device)]
    return reduce(torch.logical_or, (ids[pairs, None] == ids for ids in groups))


def matching_loss(anchors: Tensor, candidates: Tensor, right: Tensor) -> Tensor:
    """Return the summed cross-entropy of picking each anchor's `right` candidate by dot product."""
    return sum_over_rows(
        lambda logits, part: F.cross_entropy(logits, right[part], reduction="sum"),
        anchors,
        candidates,
    )


def clip_loss(
    images: Tensor,
    texts: Tensor,
    scale: Tensor,
    own: slice = slice(None),
    groups: Sequence[Tensor] = (),
    negatives: HardNegatives | None = None,
) -> Tensor:
    """Return CLIP's loss: the mean of the image-to-text and text-to-image cross-entropies.

    A row's target is spread evenly over the pairs that it matches.
    """
    count = len(images)
    pairs = torch.arange(count, device=images.device)[own]

    def one_way(anchors: Tensor, candidates: Tensor, wrong: HardNegatives | None) -> Tensor:
        if not (groups or wrong):
            return matching_loss(scale * anchors[own], candidates, pairs)

        def loss_of(logits: Tensor, part: slice) -> Tensor:
            matches = _matches(pairs[part], count, groups)
            right = (logits[:, :count] * matches).sum(1) / matches.sum(1)
            if wrong:
                left_out = F.pad(wrong.left_out(pairs[part]), (count, 0))
                logits = logits.masked_fill(left_out, -torch.inf)
            return (logits.logsumexp(1) - right).sum()

        columns = torch.cat([candidates, wrong.texts]) if wrong else candidates
        return sum_over_rows(loss_of, scale * anchors[own], columns)

    return (one_way(images, texts, negatives) + one_way(texts, images, None)) / 2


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
    images: Tensor,
    texts: Tensor,
    scale: Tensor,
    bias: Tensor,
    own: slice = slice(None),
    groups: Sequence[Tensor] = (),
    negatives: HardNegatives | None = None,
) -> Tensor:
    """Return SigLIP's loss: a binary cross-entropy on every pair of an image and a text."""
    count = len(images)
    pairs = torch.arange(count, device=images.device)[own]

    def loss_of(logits: Tensor, part: slice) -> Tensor:
        true, wrong = logits.tensor_split([count], 1)
        loss = F.softplus(torch.where(_matches(pairs[part], count, groups), -true, true)).sum()
        if negatives:
            loss = loss + F.softplus(wrong).masked_fill(negatives.left_out(pairs[part]), 0).sum()
        return loss

    columns = torch.cat([texts, negatives.texts]) if negatives else texts
    return sum_over_rows(loss_of, scale * images[own], columns, bias)
