"""The image-only methods' formulas, written out slowly for float64. They use no code of vlp."""

from itertools import combinations

import torch
from torchvision.ops import roi_align


def unit(x):
    return x / x.square().sum(-1, keepdim=True).sqrt()


def mean(values):
    return torch.stack(list(values)).mean(0)


def pick(logits, right):
    return logits.exp().sum().log() - logits[right]


def anchor_terms(a, b, temperature):
    """For each of the 2B anchors: its image, its positive score p, and its negatives' sum U."""
    a, b = unit(a), unit(b)
    for i in range(len(a)):
        others = torch.cat([a[:i], a[i + 1 :], b[:i], b[i + 1 :]])
        for anchor in (a[i], b[i]):
            yield i, a[i] @ b[i] / temperature, (others @ anchor / temperature).exp().sum()


def info_nce(a, b, temperature):
    return mean(-p + (p.exp() + u).log() for _, p, u in anchor_terms(a, b, temperature))


def dcl(a, b, temperature, sigma=None):
    weights = torch.ones(len(a))
    if sigma:
        scores = ((unit(a) * unit(b)).sum(1) / sigma).exp().detach()
        weights = 2 - scores / scores.mean()
    return mean(-weights[i] * p + u.log() for i, p, u in anchor_terms(a, b, temperature))


def moco(queries, keys, queue, temperature, decoupled):
    losses = []
    for q, k in zip(unit(queries), unit(keys), strict=True):
        p, u = q @ k / temperature, (queue @ q / temperature).exp().sum()
        losses.append(-p + (u if decoupled else p.exp() + u).log())
    return mean(losses)


def alignment(a, b, alpha):
    return (unit(a) - unit(b)).square().sum(1).pow(alpha / 2).mean()


def uniformity(x, t):
    return mean((-t * (u - v).square().sum()).exp() for u, v in combinations(unit(x), 2)).log()


def cosine(predicted, target):
    return (unit(predicted) * unit(target.detach())).sum(1).mean()


def barlow(a, b, weight):
    a, b = ((x - x.mean(0)) / ((x - x.mean(0)).square().mean(0) + 1e-5).sqrt() for x in (a, b))
    c, eye = mean(x.outer(y) for x, y in zip(a, b, strict=True)), torch.eye(a.shape[1])
    return ((c - eye).square() * (eye.double() + weight * (1 - eye.double()))).sum()


def diagonal_entropy(logits):
    return mean(pick(row, i) for i, row in enumerate(logits))


def ocl(a, b, temperature, kappa, group=None):
    total = 0
    for x, y in zip(a.split(group or len(a)), b.split(group or len(a)), strict=True):
        c = unit(x) @ unit(y).T
        logits = (c if kappa is None else (1 + c) / (2 * (1 + kappa * (1 - c)))) / temperature
        total += len(x) * (diagonal_entropy(logits) + diagonal_entropy(logits.T)) / 2
    return total / len(a)


def distance(student, teacher, centre, temperature):
    """The centred and sharpened cross-entropy, over the last axis."""
    target = ((teacher.detach() - centre) / temperature).softmax(-1)
    return -(target * (student / 0.1).softmax(-1).log()).sum(-1)


def multi_crop(students, teachers, centre, temperature):
    pairs = [(s, t) for b, s in enumerate(students) for a, t in enumerate(teachers) if a != b]
    return mean(distance(s, t, centre, temperature).mean() for s, t in pairs)


def masked_by_image(student, teacher, hidden, centre, temperature):
    losses = distance(student, teacher, centre, temperature)
    return mean(x[h].sum() / max(1, h.sum()) for x, h in zip(losses, hidden, strict=True))


def sinkhorn(scores, temperature):
    q = (scores / temperature).exp()
    for _ in range(3):
        q = q / q.sum(0, keepdim=True)
        q = q / q.sum(1, keepdim=True)
    return q


def aligned(cells, crop, other):
    """One crop's (cells, channels) map on what the other shows too, or None if that is nothing."""
    (left, top, width, height, flipped), side = map(int, crop), round(len(cells) ** 0.5)
    x1, x2 = max(left, other[0]), min(left + width, other[0] + other[2])
    y1, y2 = max(top, other[1]), min(top + height, other[1] + other[3])
    if x1 >= x2 or y1 >= y2:
        return None
    box = [(x1 - left) / width, (y1 - top) / height, (x2 - left) / width, (y2 - top) / height]
    if flipped:
        box = [1 - box[2], box[1], 1 - box[0], box[3]]
    grid = cells.T.reshape(1, -1, side, side)
    grid = roi_align(grid, [torch.tensor([box], dtype=grid.dtype)], side, side, aligned=True)[0]
    return (grid.flip(2) if flipped else grid).flatten(1).T
