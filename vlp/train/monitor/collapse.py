"""Signs that a run's features carry nothing: figures for the log, and warnings in plain words."""

import torch
import torch.nn.functional as F
from torch import Tensor

from vlp.objectives.base import Step, Term
from vlp.utils import console
from vlp.utils.arithmetic import ceil_div

_MOST_DIMENSIONS = 256  # of a wider tower, evenly spaced ones stand for all
_GRACE = 0.2  # the share of a run in which a start close to collapse is usual
_LINES_IN_A_ROW = 3
_LEAST_BATCH = 8
_FIRST, _SECOND = "watched/mean", "watched/products"
USE = "use/"
"""A statistic `use/NAME` is a mean distribution; the log gets its perplexity as `NAME_in_use`."""

# The end of a figure's name -> whether its value is a sign of collapse, and what that means
_SIGNS = {
    "feature_spread": (lambda value: value < 0.01, "all images get nearly the same features"),
    "effective_rank": (lambda value: value < 2, "the features vary along one direction only"),
    "prototypes_in_use": (lambda value: value < 1.5, "one prototype takes nearly everything"),
    "concepts_in_use": (lambda value: value < 1.2, "one concept takes nearly every patch"),
    "concept_cosine": (lambda value: value > 0.99, "an image's concept tokens are all alike"),
    "teacher_entropy": (lambda value: value > 0.99, "the teacher prefers no prototype"),
}


@torch.no_grad()
def moments(features: Tensor) -> dict[str, Term]:
    x = F.normalize(features.float()[:, :: ceil_div(features.shape[1], _MOST_DIMENSIONS)], dim=1)
    return {_FIRST: Term(x.sum(0), len(x)), _SECOND: Term(x.T @ x, len(x))}


def figures(statistics: dict[str, Tensor]) -> dict[str, float]:
    """What the log gets of a step's statistics."""
    found = {name: value.item() for name, value in statistics.items() if value.ndim == 0}
    for name, value in statistics.items():
        before, marked, what = f"/{name}".partition(f"/{USE}")
        if marked:
            found[f"{before}/{what}_in_use".removeprefix("/")] = _perplexity(value)
    if _FIRST in statistics and statistics[_SECOND].isfinite().all():
        mean, products = (statistics[name].cpu().double() for name in (_FIRST, _SECOND))
        variances = torch.linalg.eigvalsh(products - mean.outer(mean))
        deviations = variances.where(variances > 1e-7, 0).sqrt()  # less is the rounding of fp32
        found["feature_spread"] = deviations.norm().item()
        found["effective_rank"] = _perplexity(deviations)
    return found


def _perplexity(weights: Tensor) -> float:
    return torch.special.entr(weights / weights.sum().clamp_min(1e-30)).sum().exp().item()


class CollapseWatch:
    """Warns once for each sign that lasts."""

    def __init__(self) -> None:
        self._lines: dict[str, int] = {}

    def see(self, line: dict[str, float], step: Step) -> None:
        if step.progress < _GRACE or step.batch_size < _LEAST_BATCH:
            return
        for name, value in line.items():
            for ending, (is_sign, meaning) in _SIGNS.items():
                if name.endswith(ending) and self._lines.get(name, 0) < _LINES_IN_A_ROW:
                    self._lines[name] = self._lines.get(name, 0) + 1 if is_sign(value) else 0
                    if self._lines[name] == _LINES_IN_A_ROW:
                        console.warn(
                            f"The run may be collapsing: {meaning} ({name} is {value:.3g} at step "
                            f"{step.number:,}). Check the data; then try a lower optimizer.lr, a "
                            "longer warm-up or a larger batch."
                        )
