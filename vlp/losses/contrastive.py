"""CLIP's symmetric softmax loss."""

import torch
import torch.nn.functional as F
from torch import Tensor


def clip_loss(
    images: Tensor,  # (batch, width), unit norm
    texts: Tensor,  # (batch, width), unit norm
    scale: Tensor,
    own: slice = slice(None),
) -> Tensor:
    """The summed loss of the `own` pairs against the whole batch. CLIP's is its mean over all."""
    pairs = torch.arange(len(images), device=images.device)[own]
    by_image = (scale * images[own]) @ texts.T
    by_text = by_image.T if len(pairs) == len(images) else (scale * texts[own]) @ images.T
    image_loss = F.cross_entropy(by_image, pairs, reduction="sum")
    text_loss = F.cross_entropy(by_text, pairs, reduction="sum")
    return (image_loss + text_loss) / 2
