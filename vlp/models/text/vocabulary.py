"""Which tokens have a row in a head or an embedding table."""

import torch
from torch import Tensor, nn


class Vocabulary(nn.Module):
    """All tokens, or `size` chosen ones."""

    ids: Tensor | None  # (size,) ascending

    def __init__(self, tokens: int, size: int | None = None) -> None:
        super().__init__()
        self.size = size or tokens
        self.register_buffer("ids", None if size is None else torch.arange(size))

    def choose(self, ids: Tensor) -> None:
        assert self.ids is not None
        self.ids.copy_(ids)

    def rows(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """The row of each id, and whether it has one. Where it has none, the row is arbitrary."""
        if self.ids is None:
            return ids, torch.ones_like(ids, dtype=torch.bool)
        rows = torch.searchsorted(self.ids, ids).clamp_(max=self.size - 1)
        return rows, self.ids[rows] == ids

    def select(self, values: Tensor) -> Tensor:
        """From one value for each token to one for each row."""
        return values if self.ids is None else values[self.ids]
