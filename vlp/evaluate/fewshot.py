"""big_vision's few-shot probe: ridge regression on standardised features."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

SEEDS = (0, 1, 2)
RIDGE = 1024.0
_BIAS_FEATURE = 100.0  # large, so that the ridge barely penalises the bias


def pick_shots(labels: np.ndarray, classes: int, shots: int, seed: int) -> np.ndarray:
    generator = np.random.default_rng(seed)
    orders = [generator.permutation(np.flatnonzero(labels == c)) for c in range(classes)]
    return np.concatenate([order[:shots] for order in orders])


def fit(train: Tensor, labels: Tensor, classes: int, test: Tensor) -> tuple[Tensor, Tensor]:
    """The test features as the probe sees them, and a weight vector for each class."""
    train, test = train.double(), test.double()
    mean, std = train.mean(0), train.std(0, correction=0) + 1e-5
    x, test = (F.pad((part - mean) / std, (0, 1), value=_BIAS_FEATURE) for part in (train, test))
    y = 2.0 * F.one_hot(labels, classes).double() - 1
    ridge = RIDGE * torch.eye(min(x.shape), dtype=x.dtype)
    if len(x) >= x.shape[1]:
        weights = torch.linalg.solve(x.T @ x + ridge, x.T @ y)
    else:
        weights = x.T @ torch.linalg.solve(x @ x.T + ridge, y)
    return test, weights.T
