"""Where the right answer ranks among candidates."""

import torch
from torch import Tensor

_CHUNK_SCORES = 2**24


def ranks_of_truth(
    queries: Tensor,
    owners: Tensor,
    candidates: Tensor | None,
    keys: Tensor,
    first_wins: bool = False,
) -> Tensor:
    """For each query, how many wrong candidates score at least as high as its best right one.

    A candidate is right where its key equals the query's owner. A tie counts as a loss, so a
    model that scores everything alike, or NaN, gets no credit. With `first_wins` it goes to the
    lower key, as in an argmax. Without `candidates`, the queries are the scores themselves.
    """
    rows, found = max(1, _CHUNK_SCORES // len(keys)), []
    for part, owner in zip(queries.split(rows), owners.split(rows), strict=True):
        scores, right = part if candidates is None else part @ candidates.T, owner[:, None] == keys
        best = scores.where(right, -torch.inf).amax(1, keepdim=True)
        beaten = scores < best
        if first_wins:
            beaten |= (scores == best) & (keys > owner[:, None])
        found.append((~beaten & ~right).sum(1))
    return torch.cat(found)


def share_within(ranks: Tensor, k: int) -> float:
    return (ranks < k).sum().item() / len(ranks)
