"""L2-regularised logistic regression by L-BFGS, as scikit-learn defines it, on any device."""

import torch
import torch.nn.functional as F
from torch import Tensor

ITERATIONS = 1000
_TOLERANCE = 1e-4  # The search stops when the mean loss's gradient is this small.
# These are for a CPU, where a chunk stays in the cache for its second product, and for a GPU.
_CHUNK_VALUES = 2**20, 2**28


@torch.no_grad()
def fit(x: Tensor, labels: Tensor, strength: float, start: Tensor) -> Tensor:
    """Fit (classes, width + 1) weights, with the bias last, to minimise C * loss + |W|^2 / 2.

    The loss is summed over the samples, and `strength` is C. The search begins at `start`, and runs
    on its device.
    """
    device = start.device
    penalty = 1 / (strength * len(x))
    # A strong penalty makes the weights far stiffer than the biases, which this scale undoes.
    scale = F.pad(start.new_full((x.shape[1],), (1 + penalty) ** -0.5), (0, 1), value=1.0)
    free = start / scale
    rows = max(1, _CHUNK_VALUES[device.type != "cpu"] // x.shape[1])

    def loss_and_gradient() -> Tensor:
        weights = free * scale
        matrix = weights[:, :-1].contiguous()
        bias = weights[:, -1:]
        loss = torch.zeros((), dtype=torch.float64)
        gradient = torch.zeros_like(weights)
        for part, targets in zip(x.split(rows), labels.split(rows), strict=True):
            part = part.to(device)
            targets = targets.to(device)[None]
            log_p = torch.addmm(bias, matrix, part.T).log_softmax(0)
            loss -= log_p.gather(0, targets).sum().cpu()
            errors = log_p.exp_().scatter_add_(0, targets, log_p.new_full(targets.shape, -1))
            gradient[:, :-1] += errors @ part
            gradient[:, -1] += errors.sum(1)
        free.grad = (gradient / len(x) + F.pad(penalty * matrix, (0, 1))) * scale
        return loss / len(x) + penalty * matrix.square().sum().cpu() / 2

    torch.optim.LBFGS(
        [free],
        max_iter=ITERATIONS,
        tolerance_grad=_TOLERANCE,
        history_size=20,
        line_search_fn="strong_wolfe",
    ).step(loss_and_gradient)
    return free * scale


def predict(x: Tensor, weights: Tensor) -> Tensor:
    """Return the most likely class of each row, by weights that `fit` returned."""
    parts = (part.to(weights.device) for part in x.split(2**14))
    return torch.cat([F.linear(p, weights[:, :-1], weights[:, -1]).argmax(1).cpu() for p in parts])
