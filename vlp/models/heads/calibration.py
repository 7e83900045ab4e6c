"""The map from a head's score of a word to the probability that a caption would use the word.

    logit = (a + own a) x score + b x odds + (c + own c) + d x softplus(score + odds)

Here odds are the word's log-odds in a caption. The last term bends the curve upwards, since any of
several captions may use the word. Only common words have an a and a c of their own.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

THRESHOLDS = 100  # The precision is kept for each hundredth of probability.
_OWN_PENALTY = (30.0, 3.0)  # These pull a word's own slope and offset towards 0.
_BAYES = (1.0, 1.0, 0.0, 0.0)
_SHARED_PENALTY = 1.0  # This pulls the shared four towards those.
_NEWTON_STEPS = 60
_LEAST_TAGS = 10


class Calibration(nn.Module):
    """A logistic regression for each word. Before it is fitted, it is Bayes's rule on the score."""

    shared: Tensor  # (4,) a, b, c and d
    own: Tensor  # (words + 1, 2). The last row stays 0, for the words that have none.
    precisions: Tensor  # (THRESHOLDS,) of the held-out tags from each threshold up

    def __init__(self, words: Sequence[str]) -> None:
        super().__init__()
        self._rows = {word: row for row, word in enumerate(words)}
        self.register_buffer("shared", torch.tensor(_BAYES))
        self.register_buffer("own", torch.zeros(len(words) + 1, 2))
        self.register_buffer("precisions", torch.zeros(THRESHOLDS))

    def rows(self, words: Sequence[str]) -> Tensor:
        """Return each word's row of `own`."""
        rows = [self._rows.get(word, len(self._rows)) for word in words]
        return torch.tensor(rows, dtype=torch.int64, device=self.own.device)

    def forward(self, scores: Tensor, log_odds: Tensor, rows: Tensor) -> Tensor:
        """Map (images, words) scores to probabilities, given each word's log-odds and row."""
        return _logits(self.shared, self.own[rows], scores, log_odds).sigmoid()

    def fit(self, scores: Tensor, log_odds: Tensor, rows: Tensor, is_used: Tensor) -> None:
        """Fit to whether each image's captions use each word, by Newton's method."""
        scores, log_odds, truth = scores.double(), log_odds.double(), is_used.double()
        start = scores.new_tensor(_BAYES)
        shared, own = start.clone(), scores.new_zeros(len(rows), 2)
        has_own = rows < len(self._rows)
        penalty = scores.new_tensor(_OWN_PENALTY)
        # A word's logit is linear in three terms. This maps the shared four to their weights.
        terms = [scores, torch.ones_like(scores[:1]), F.softplus(scores + log_odds)]
        to_terms = scores.new_zeros(len(rows), 3, 4)
        to_terms[:, 0, 0] = to_terms[:, 1, 2] = to_terms[:, 2, 3] = 1
        to_terms[:, 1, 1] = log_odds
        for _ in range(_NEWTON_STEPS):
            gradient, hessian = _derivatives(_logits(shared, own, scores, log_odds), terms, truth)
            own_gradient = gradient[:, :2] + (penalty * own)[..., None]
            own_inverse = (hessian[:, :2, :2] + penalty.diag()).inverse() * has_own[:, None, None]
            # Eliminating the words' own parts leaves a system of four unknowns.
            passed = hessian[..., :2] @ own_inverse
            left = to_terms.mT @ (hessian - passed @ hessian[:, :2]) @ to_terms
            right = to_terms.mT @ (gradient - passed @ own_gradient)
            step = torch.linalg.solve(
                left.sum(0) + _SHARED_PENALTY * torch.eye(4, device=scores.device),
                right.sum(0)[:, 0] + _SHARED_PENALTY * (shared - start),
            )
            own_step = own_inverse @ (own_gradient - hessian[:, :2] @ to_terms @ step[:, None])
            # Far from the optimum, a whole step can overshoot.
            largest = max(step.abs().max().item(), own_step.abs().max().item())
            shared -= step / max(1, 2 * largest)
            own -= own_step[..., 0] / max(1, 2 * largest)
            if largest < 1e-6:
                break
        self.shared.copy_(shared)
        self.own.zero_()[rows[has_own]] = own[has_own].float()

    def note_precisions(self, probabilities: Tensor, is_used: Tensor) -> None:
        """Keep the share of right tags among those from each threshold up.

        Fewer than ten tags prove nothing, so wrong ones make up that number.
        """
        # A tag is divided between the thresholds around it, so that rounding cannot move it.
        place = (probabilities.flatten().double() * THRESHOLDS).clamp(max=THRESHOLDS - 1)
        low, above = place.floor().long(), place.frac()

        def from_each_up(weights: Tensor) -> Tensor:
            counts = low.bincount(weights * (1 - above), THRESHOLDS + 1)
            counts += (low + 1).bincount(weights * above, THRESHOLDS + 1)
            return counts.flip(0).cumsum(0).flip(0)[:THRESHOLDS]

        right, tags = from_each_up(is_used.flatten().double()), from_each_up(torch.ones_like(place))
        self.precisions.copy_(right / tags.clamp_min(_LEAST_TAGS))

    def threshold(self, precision: float) -> float | None:
        """Return the lowest threshold at which the held-out tags had this precision, if any."""
        reached = (self.precisions >= precision).nonzero()
        return int(reached[0]) / THRESHOLDS if len(reached) else None


def _logits(shared: Tensor, own: Tensor, scores: Tensor, log_odds: Tensor) -> Tensor:
    a, b, c, d = shared
    straight = (a + own[:, 0]) * scores + (b * log_odds + c + own[:, 1])
    return straight + d * F.softplus(scores + log_odds)


def _derivatives(logits: Tensor, terms: list[Tensor], truth: Tensor) -> tuple[Tensor, Tensor]:
    """Return each word's (terms, 1) gradient and (terms, terms) Hessian of the log-loss."""
    probabilities = logits.sigmoid()
    errors, weights = probabilities - truth, probabilities * (1 - probabilities)
    gradient = torch.stack([(errors * term).sum(0) for term in terms], 1)
    moments = [(weights * one * other).sum(0) for one in terms for other in terms]
    return gradient[..., None], torch.stack(moments, 1).unflatten(1, (len(terms), -1))
