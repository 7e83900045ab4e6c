"""Pool patches into slots, pair the slots of two views, and explain patches by concepts."""

import torch
from torch import Tensor


def active(scores: Tensor) -> Tensor:
    """Return which prototypes win at least one patch, from (..., patches, prototypes) scores."""
    none = torch.zeros_like(scores[..., 0, :], dtype=torch.bool)
    return none.scatter_(-1, scores.argmax(-1), True)


def pooled(z: Tensor, scores: Tensor, temperature: float, chosen: Tensor) -> Tensor:
    """Return (..., slots, width) means of z, weighted by the patches' shares in a prototype."""
    shares = (scores / temperature).softmax(-1).take_along_dim(chosen[..., None, :], -1) + 1e-12
    with torch.autocast(z.device.type, enabled=False):
        return (shares / shares.sum(-2, keepdim=True)).mT @ z


def paired_slots(
    student: tuple[Tensor, Tensor], teacher: tuple[Tensor, Tensor], temperature: float
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the student's slots, the teacher's, and which of them each has active.

    Each argument is a pair of projections and scores. A view has no more active slots than patches,
    so only that many are kept, and the teacher's active ones come first.
    """
    in_teacher = active(teacher[1])
    cells = teacher[1].shape[-2]
    chosen = in_teacher.byte().argsort(dim=-1, descending=True, stable=True)[..., :cells]
    return (
        pooled(*student, temperature, chosen),
        pooled(*teacher, temperature, chosen),
        active(student[1]).gather(-1, chosen),
        in_teacher.gather(-1, chosen),
    )


def mixture_logits(log_masks: Tensor, features: Tensor, patches: Tensor, softness: float) -> Tensor:
    """Return the (batch, patches, concepts) log-probabilities of a patch and a concept together.

    The masks are the mixture's weights. A concept's cost is the patch's mean squared error divided
    by `softness`. A constant is left out.
    """
    with torch.autocast(patches.device.type, enabled=False):
        squares = patches.square().sum(2, keepdim=True) + features.square().sum(2)[:, None]
        errors = (squares - 2 * patches @ features.mT) / patches.shape[2]
    return log_masks - errors / softness


def mixture_error(log_masks: Tensor, features: Tensor, patches: Tensor, softness: float) -> Tensor:
    """Return the (batch, patches) negative log-likelihoods under that mixture."""
    return -mixture_logits(log_masks, features, patches, softness).logsumexp(2)
