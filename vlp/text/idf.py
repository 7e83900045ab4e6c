"""Inverse document frequency, and the weighted targets that it makes from bags of tokens."""

import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from vlp import distributed
from vlp.text.tokens import Tokens


class Idf(nn.Module):
    """The document frequencies of tokens, and the inverse document frequency (IDF) weights.

    The counts are integers, so that the order of the sums cannot change a weight.
    """

    captions: Tensor  # () how many were counted
    frequency: Tensor  # (vocabulary,) how many of them hold each token

    def __init__(self, vocabulary: int) -> None:
        super().__init__()
        self.register_buffer("captions", torch.zeros((), dtype=torch.int64))
        self.register_buffer("frequency", torch.zeros(vocabulary, dtype=torch.int64))

    def count(self, bags: list[Tokens]) -> None:
        """Add one step's bags, summed over the ranks."""
        counts = self.frequency.new_zeros(len(self.frequency) + 1)
        for bag in bags:
            counts.index_add_(0, bag.ids, torch.ones_like(bag.ids))
            counts[-1] += len(bag)
        distributed.all_reduce_sum(counts)
        self.frequency += counts[:-1]
        self.captions += counts[-1]

    def weights(self, ids: Tensor | slice = slice(None)) -> Tensor:
        """Return ln((N + 1) / (df + 1)), where N captions were counted and df hold the token."""
        frequency = self.frequency[ids]
        # The difference is exact in integers, which keeps a very common token's weight accurate.
        return torch.log1p((self.captions - frequency).float() / (frequency + 1).float())

    def targets(self, bags: Tokens, weighted: bool = True, known_only: bool = True) -> Tensor:
        """Return (tokens,) weights that sum to 1 over each bag, or to 0 where all are 0."""
        weights = self.weights(bags.ids) if weighted else torch.ones_like(bags.ids).float()
        if known_only:
            weights = weights * (self.frequency[bags.ids] > 0)
        totals = weights.new_zeros(len(bags)).index_add_(0, bags.rows, weights)
        return weights / totals.clamp_min(1e-12)[bags.rows]

    def log_prior(self, weighted: bool = True) -> Tensor:
        """Return the log of each token's share of the target mass, which is df times its weight."""
        mass = self.frequency * self.weights() if weighted else self.frequency.float()
        # A floor far below one occurrence keeps the logarithm finite for a token with no mass.
        return mass.clamp_min(1e-3).log() - mass.sum().clamp_min(1e-3).log()

    def log_odds(self) -> Tensor:
        """Return, for each token, the log-odds that a caption holds it."""
        return ((self.frequency + 0.5) / (self.captions - self.frequency + 0.5)).log().float()

    def assign(self, captions: int, frequency: ArrayLike) -> None:
        """Replace the counts with ones that were made offline."""
        self.captions.fill_(captions)
        self.frequency.copy_(torch.as_tensor(frequency))
