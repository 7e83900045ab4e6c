"""The mapping from a tokenizer's ids to the rows of a head or an embedding table."""

import torch
from torch import Tensor, nn


class Vocabulary(nn.Module):
    """The tokens that have a row, which are all of them or `size` chosen ones."""

    ids: Tensor | None  # (size,). The ids ascend.

    def __init__(self, tokens: int, size: int | None = None) -> None:
        super().__init__()
        self.size = size or tokens
        self.register_buffer("ids", None if size is None else torch.arange(size))

    def choose(self, ids: Tensor) -> None:
        """Set the ascending ids of the tokens that have a row."""
        assert self.ids is not None
        self.ids.copy_(ids)

    def rows(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """Return each id's row, and whether it has one. The row of an unknown id is arbitrary."""
        if self.ids is None:
            return ids, torch.ones_like(ids, dtype=torch.bool)
        rows = torch.searchsorted(self.ids, ids).clamp_(max=self.size - 1)
        return rows, self.ids[rows] == ids

    def select(self, values: Tensor) -> Tensor:
        """Reduce one value for each token to one value for each row."""
        return values if self.ids is None else values[self.ids]
