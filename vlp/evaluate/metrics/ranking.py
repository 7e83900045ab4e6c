"""Score matrices that are computed in chunks, and the rank of the right answer in them."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

_CHUNK_SCORES = 2**23
_CHUNK_ROWS = 1024  # With few candidates, the mask of right answers takes the memory.


class Scores(NamedTuple):
    """The matrix `queries @ candidates.T`, or `queries` itself if there are no candidates."""

    queries: Tensor
    candidates: Tensor | None = None

    @property
    def width(self) -> int:
        """The number of candidates."""
        return self.queries.shape[1] if self.candidates is None else len(self.candidates)

    def rows(self, index: slice | Tensor) -> Tensor:
        """Compute the scores of some queries."""
        part = self.queries[index]
        return part if self.candidates is None else part @ self.candidates.T

    def chunks(self) -> Iterator[tuple[slice, Tensor]]:
        """Yield slices of the queries with their scores, so that the whole is never in memory."""
        step = max(1, min(_CHUNK_ROWS, _CHUNK_SCORES // self.width))
        for start in range(0, len(self.queries), step):
            yield (part := slice(start, start + step)), self.rows(part)

    def transposed(self) -> "Scores":
        """Return the scores with the queries and the candidates swapped."""
        if self.candidates is None:
            return Scores(self.queries.T)
        return Scores(self.candidates, self.queries)


def ranks_of_truth(scores: Scores, is_right: Callable[[slice], Tensor]) -> Tensor:
    """Count, for each query, the wrong candidates that score as high as its best right one.

    A tie counts as a loss, so a model that scores everything alike, or NaN, gets no credit.
    """
    ranks = []
    for part, values in scores.chunks():
        right = is_right(part)
        best = values.where(right, -torch.inf).amax(1, keepdim=True)
        ranks.append(((values < best) | right).logical_not_().sum(1, dtype=torch.int32))
    return torch.cat(ranks)
