"""Where the right answer ranks among candidates."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

_CHUNK_SCORES = 2**23
_CHUNK_ROWS = 1024  # with few candidates, what is right for each query takes the memory


class Scores(NamedTuple):
    """Each query's score for each candidate. Without `candidates`, the queries are the scores."""

    queries: Tensor
    candidates: Tensor | None = None

    @property
    def width(self) -> int:
        return self.queries.shape[1] if self.candidates is None else len(self.candidates)

    def rows(self, index: slice | Tensor) -> Tensor:
        part = self.queries[index]
        return part if self.candidates is None else part @ self.candidates.T

    def chunks(self) -> Iterator[tuple[slice, Tensor]]:
        step = max(1, min(_CHUNK_ROWS, _CHUNK_SCORES // self.width))
        for start in range(0, len(self.queries), step):
            yield (part := slice(start, start + step)), self.rows(part)

    def transposed(self) -> "Scores":
        if self.candidates is None:
            return Scores(self.queries.T)
        return Scores(self.candidates, self.queries)


def ranks_of_truth(scores: Scores, is_right: Callable[[slice], Tensor]) -> Tensor:
    """For each query, how many wrong candidates score at least as high as its best right one.

    A tie counts as a loss, so a model that scores everything alike, or NaN, gets no credit.
    """
    found = []
    for part, values in scores.chunks():
        right = is_right(part)
        best = values.where(right, -torch.inf).amax(1, keepdim=True)
        found.append(((values < best) | right).logical_not_().sum(1, dtype=torch.int32))
    return torch.cat(found)
