"""Losses of a student against a teacher's distribution, or against the pixels of a patch."""

import math

import torch
from torch import Tensor

STUDENT_TEMPERATURE = 0.1


def distillation(scores: Tensor, targets: Tensor) -> Tensor:
    """Return the cross-entropy, over the last axis, of the student's scores against the targets."""
    return -(targets * (scores / STUDENT_TEMPERATURE).log_softmax(-1)).sum(-1)


def multi_crop_loss(scores: Tensor, targets: Tensor) -> Tensor:
    """Return DINO's loss, averaged over all pairs of different crops and summed over the batch.

    Both tensors are (crops, batch, prototypes). The teacher's crops are the student's first ones.
    """
    others = targets.sum(0).repeat(len(scores), 1, 1)
    others[: len(targets)] -= targets
    return distillation(scores, others).sum() / (len(targets) * (len(scores) - 1))


def entropy_share(targets: Tensor) -> Tensor:
    """Return each distribution's entropy as a fraction of the uniform distribution's."""
    return torch.special.entr(targets).sum(-1) / math.log(targets.shape[-1])


def patch_errors(predicted: Tensor, pixels: Tensor, standardise: bool = True) -> Tensor:
    """Return MAE's (batch, patches) mean squared errors, given (batch, 3, size, size) pixels."""
    patch, side = math.isqrt(predicted.shape[2] // 3), math.isqrt(predicted.shape[1])
    grid = pixels[..., : side * patch, : side * patch].reshape(-1, 3, side, patch, side, patch)
    target = grid.permute(0, 2, 4, 3, 5, 1).reshape(predicted.shape)
    if standardise:
        variance, mean = torch.var_mean(target, 2, keepdim=True)
        target = (target - mean) / (variance + 1e-6).sqrt()
    return (predicted - target).square().mean(2)
