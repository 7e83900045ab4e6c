"""DINO's weighted nearest-neighbour classifier."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from vlp.evaluate.features.extractor import Extractor
from vlp.evaluate.metrics.ranking import Scores
from vlp.evaluate.tasks.shared.base import placed
from vlp.evaluate.tasks.shared.probe import Probe, numbers

NEIGHBOURS = 20
TEMPERATURE = 0.07
_QUERY_ROWS = 1024
_BANK_ROWS = 8192


def nearest(queries: Tensor, bank: Tensor, k: int, cosine: bool = True) -> tuple[Tensor, Tensor]:
    """Return the scores and rows of each query's `k` nearest neighbours in the bank.

    A score is a cosine, or else it falls with the Euclidean distance. The work is done on the
    queries' device, and the bank is never copied whole.
    """
    scores = []
    rows = []
    device = queries.device
    lengths = torch.linalg.vector_norm(bank, dim=1).clamp_min(1e-12).to(device)
    for part in queries.split(_QUERY_ROWS):
        part = F.normalize(part, dim=1) if cosine else part
        best = part.new_empty(len(part), 0)
        where = part.new_empty(len(part), 0, dtype=torch.int64)
        for start in range(0, len(bank), _BANK_ROWS):
            block = slice(start, start + _BANK_ROWS)
            near = part @ bank[block].to(device).T
            near = near.div_(lengths[block]) if cosine else near.sub_(lengths[block] ** 2 / 2)
            top, at = near.topk(min(k, near.shape[1]))
            best = torch.cat([best, top], 1)
            where = torch.cat([where, at + start], 1)
            best, kept = best.topk(min(k, best.shape[1]))
            where = where.gather(1, kept)
        scores.append(best.cpu())
        rows.append(where.cpu())
    return torch.cat(scores), torch.cat(rows)


def votes(
    train: Tensor,
    labels: Tensor,
    classes: int,
    test: Tensor,
    k: int = NEIGHBOURS,
    temperature: float = TEMPERATURE,
) -> Tensor:
    """Return each class's share of the vote, where a neighbour weighs exp(cosine / temperature)."""
    cosines, rows = nearest(test, train, k)
    weights = (cosines / temperature).softmax(1)
    return weights.new_zeros(len(test), classes).scatter_add_(1, labels[rows], weights)


class Knn(Probe):
    """The `knn` task, which classifies each image by its nearest training images."""

    def run(self, extractor: Extractor) -> dict[str, Any]:
        """Classify the test images by a weighted vote of their neighbours."""
        train, bank = self.vectors(extractor, self.train_samples)
        test, queries = self.vectors(extractor, self.test_samples)
        k = min(self.settings.k or NEIGHBOURS, len(bank))
        temperature = self.settings.temperature or TEMPERATURE
        device = extractor.model.device
        labels = numbers(train.selection, self.train_index)
        shares = votes(
            placed(bank, device), labels, len(self.names), queries.to(device), k, temperature
        )
        return {
            "protocol": "weighted",
            **self.report([Scores(shares)], test.selection, train.selection),
            **self.described_features(extractor.model),
            "k": k,
            "temperature": temperature,
        }
