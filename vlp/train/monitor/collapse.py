"""Detect collapse, in which a run's features stop depending on the image.

This module measures the tower's features. An objective declares the signs of its own method in
`Objective.collapse_signs`.
"""

from collections import Counter
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from vlp.objectives.base import CollapseSign, Step, Term
from vlp.objectives.shared.collapse_signs import UNDECLARED_SIGNS
from vlp.utils import console
from vlp.utils.arithmetic import ceil_div

_MOST_DIMENSIONS = 256  # A wider tower is measured on evenly spaced dimensions.
_GRACE = 0.2  # In this first share of a run, a state close to collapse is usual.
_LINES_IN_A_ROW = 3
_LEAST_BATCH = 8
_MEAN = "watched/mean"
_PRODUCTS = "watched/products"
USE = "use/"
"""A statistic `use/NAME` is a mean distribution. The log gets its perplexity as `NAME_in_use`."""

_FEATURE_SIGNS = (
    CollapseSign("feature_spread", "all images get nearly the same features", below=0.01),
    CollapseSign("effective_rank", "the features vary along one direction only", below=2),
)


@torch.no_grad()
def moments(features: Tensor) -> dict[str, Term]:
    """Return the first and second moments of the normalised features, as statistics of a step."""
    x = F.normalize(features.float()[:, :: ceil_div(features.shape[1], _MOST_DIMENSIONS)], dim=1)
    return {_MEAN: Term(x.sum(0), len(x)), _PRODUCTS: Term(x.T @ x, len(x))}


def figures(statistics: dict[str, Tensor]) -> dict[str, float]:
    """Reduce a step's statistics to the numbers that the log gets."""
    numbers = {name: value.item() for name, value in statistics.items() if value.ndim == 0}
    for name, value in statistics.items():
        part, is_distribution, subject = f"/{name}".partition(f"/{USE}")
        if is_distribution:
            numbers[f"{part}/{subject}_in_use".removeprefix("/")] = _perplexity(value)
    if _MEAN in statistics and statistics[_PRODUCTS].isfinite().all():
        mean, products = (statistics[name].cpu().double() for name in (_MEAN, _PRODUCTS))
        variances = torch.linalg.eigvalsh(products - mean.outer(mean))
        deviations = variances.where(variances > 1e-7, 0).sqrt()  # Less is fp32's rounding.
        numbers["feature_spread"] = deviations.norm().item()
        numbers["effective_rank"] = _perplexity(deviations)
    return numbers


def _perplexity(weights: Tensor) -> float:
    return torch.special.entr(weights / weights.sum().clamp_min(1e-30)).sum().exp().item()


class CollapseWatch:
    """Warns once for each sign of collapse that shows in three logged steps in a row.

    `signs` are those that the objective declares. The tower's features are always watched.
    """

    def __init__(self, signs: Sequence[CollapseSign] = ()) -> None:
        self._declared = signs
        self._streaks: Counter[tuple[str, CollapseSign]] = Counter()

    def see(self, line: dict[str, float], step: Step) -> None:
        """Check the figures of one logged step."""
        if step.progress < _GRACE or step.batch_size < _LEAST_BATCH:
            return
        for name, value in line.items():
            for sign in self._signs_for(name):
                streak = self._streaks[name, sign]
                if streak == _LINES_IN_A_ROW:
                    continue
                streak = self._streaks[name, sign] = streak + 1 if sign.shows(value) else 0
                if streak == _LINES_IN_A_ROW:
                    console.warn(
                        f"The run may be collapsing: {sign.meaning} ({name} is {value:.3g} at step "
                        f"{step.number:,}). Check the data; then try a lower optimizer.lr, a "
                        "longer warm-up or a larger batch."
                    )

    def _signs_for(self, figure: str) -> list[CollapseSign]:
        declared = [sign for sign in self._declared if sign.figure == figure]
        usual = (*_FEATURE_SIGNS, *UNDECLARED_SIGNS)
        return declared or [sign for sign in usual if figure.endswith(sign.figure)]
