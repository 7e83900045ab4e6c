"""Dense formulas for the losses on captions, and ways to compare a loss with one."""

from contextlib import contextmanager

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from vlp.losses import chunked


def with_gradients(loss_of, inputs):
    inputs = [tensor.clone().requires_grad_() for tensor in inputs]
    loss = loss_of(*inputs)
    return [tensor.double() for tensor in (loss, *torch.autograd.grad(0.37 * loss, inputs))]


@contextmanager
def chunks_of(logits):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(chunked, "_CHUNK_LOGITS", {"cpu": logits, "cuda": logits})
        yield


def largest_tensor(loss_of, inputs):
    """The elements of the largest tensor that going forward and backward makes."""
    sizes = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), options=None):
            result = function(*arguments, **(options or {}))
            sizes.append(result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    with Watch():
        with_gradients(loss_of, inputs)
    return max(sizes)


# Each of these takes (batch, classes) logits and 0-or-1 labels, and gives the batch's mean.


def softmax(logits, labels, weights=1.0):
    targets = labels * weights
    targets = targets / targets.sum(1, keepdim=True).clamp_min(1e-12)
    return -(targets * (logits.exp() / logits.exp().sum(1, keepdim=True)).log()).sum(1).mean()


def idf_softmax(logits, labels):
    return softmax(logits, labels, ((len(labels) + 1) / (labels.sum(0) + 1)).log())


def bce(logits, labels):
    present, absent = 1 / (1 + (-logits).exp()), 1 / (1 + logits.exp())
    return -(labels * present.log() + (1 - labels) * absent.log()).sum(1).mean()


def soft_margin(logits, labels):
    return bce(logits, labels) / labels.shape[1]


def asl(logits, labels, plus=0.0, minus=4.0, margin=0.05):
    p = 1 / (1 + (-logits).exp())
    present, absent = p[labels == 1], p[(labels == 0) & (p > margin)] - margin
    positive = (1 - present) ** plus * present.clamp_min(1e-8).log()
    negative = absent**minus * (1 - absent).clamp_min(1e-8).log()
    return -(positive.sum() + negative.sum()) / len(labels)


def two_way(logits, labels, tp=4.0, tn=1.0):
    total = 0 * logits.sum()
    for scores, marks in ((logits, labels), (logits.T, labels.T)):
        terms = [
            (1 + (z[k == 0] / tn).exp().sum() ** tn * (-z[k == 1] / tp).exp().sum() ** tp).log()
            for z, k in zip(scores, marks, strict=True)
            if k.any()
        ]
        total = total + sum(terms) / max(1, len(terms))
    return total


# These take (batch, width) unit vectors.


def clip(images, texts, scale):
    odds = (scale * images @ texts.T).exp()
    right = odds.diagonal()
    return -((right / odds.sum(1)).log() + (right / odds.sum(0)).log()).mean() / 2


def siglip(images, texts, scale, bias):
    signs = 2 * torch.eye(len(images)) - 1
    return (1 + (-signs * (scale * images @ texts.T + bias)).exp()).log().sum() / len(images)
