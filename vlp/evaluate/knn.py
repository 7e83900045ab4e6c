"""DINO's weighted nearest-neighbour classifier."""

import torch
import torch.nn.functional as F
from torch import Tensor

NEIGHBOURS, TEMPERATURE = 20, 0.07
_QUERY_ROWS, _BANK_ROWS = 512, 16_384


def nearest(queries: Tensor, bank: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The cosines and the rows of each query's `k` nearest in the bank, which is never copied."""
    cosines, rows, lengths = [], [], bank.norm(dim=1).clamp_min(1e-12)
    for part in F.normalize(queries, dim=1).split(_QUERY_ROWS):
        best, where = part.new_empty(len(part), 0), part.new_empty(len(part), 0, dtype=torch.int64)
        for start in range(0, len(bank), _BANK_ROWS):
            block = slice(start, start + _BANK_ROWS)
            scores = (part @ bank[block].T).div_(lengths[block])
            top, at = scores.topk(min(k, scores.shape[1]))
            best, where = torch.cat([best, top], 1), torch.cat([where, at + start], 1)
            best, kept = best.topk(min(k, best.shape[1]))
            where = where.gather(1, kept)
        cosines.append(best)
        rows.append(where)
    return torch.cat(cosines), torch.cat(rows)


def votes(
    train: Tensor,
    labels: Tensor,
    classes: int,
    test: Tensor,
    k: int = NEIGHBOURS,
    temperature: float = TEMPERATURE,
) -> Tensor:
    """(test, classes) shares of the vote, in which a neighbour weighs exp(cosine / temperature)."""
    cosines, rows = nearest(test, train, k)
    weights = (cosines / temperature).softmax(1)
    return weights.new_zeros(len(test), classes).scatter_add_(1, labels[rows], weights)
