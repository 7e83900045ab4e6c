import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression

from vlp.evaluate.metrics import calibration as metrics
from vlp.models.heads.calibration import Calibration

WORDS = ["a", "b", "c", "d", "e", "f"]


def problem(seed, images=400):
    generator = torch.Generator().manual_seed(seed)
    scores = 1.5 * torch.randn(images, len(WORDS), generator=generator)
    log_odds = torch.linspace(-1, -5, len(WORDS))
    true = (1.6 * scores + 0.8 * log_odds + torch.tensor([1, -0.5, 0, 0, 0, 0]) + 0.7).sigmoid()
    return scores, log_odds, true, torch.rand(true.shape, generator=generator) < true


def fitted(scores, log_odds, is_used):
    calibration = Calibration(WORDS[:2])
    calibration.fit(scores, log_odds, rows := calibration.rows(WORDS), is_used)
    return calibration, lambda scores: calibration(scores, log_odds, rows)


@pytest.mark.parametrize("seed", range(3))
def test_the_fit_is_scikit_learns_penalised_regression(seed):
    scores, log_odds, _, is_used = problem(seed)
    s, odds = scores.double().numpy(), np.broadcast_to(log_odds.double(), scores.shape)
    # A column over the root of its penalty gets that penalty.
    columns = [s, odds, np.ones_like(s), np.logaddexp(0, s + odds)]
    for word in np.eye(len(WORDS))[:2]:
        columns += [s * word / 30**0.5, np.ones_like(s) * word / 3**0.5]
    x = np.stack(columns, -1).reshape(-1, 8)
    peer = LogisticRegression(C=1, fit_intercept=False, tol=1e-10).fit(x, is_used.flatten())
    # The peer pulls the first two towards 0 and not 1, which 2,400 samples barely feel.
    expected = peer.predict_proba(x)[:, 1].reshape(scores.shape)
    np.testing.assert_allclose(fitted(scores, log_odds, is_used)[1](scores), expected, atol=0.01)


def test_its_probabilities_and_precisions_hold_on_new_images():
    scores, log_odds, _, is_used = problem(0, 3000)
    calibration, probabilities = fitted(scores, log_odds, is_used)
    calibration.note_precisions(probabilities(scores), is_used)
    scores, _, true, is_used = problem(1, 20_000)
    assert (probabilities(scores) - true).abs().mean() < 0.01
    for precision in (0.6, 0.8, 0.9):
        tags = probabilities(scores) >= calibration.threshold(precision)
        assert is_used[tags].float().mean() == pytest.approx(precision, abs=0.02)
    assert calibration.threshold(1.0) is None


@pytest.mark.parametrize("truth", ["never", "always", "separable"])
def test_degenerate_words_give_finite_probabilities(truth):
    scores, log_odds, *_ = problem(0, 20)
    is_used = scores > {"never": 99, "always": -99, "separable": 0}[truth]
    probabilities = fitted(30 * scores, log_odds, is_used)[1](30 * scores)
    assert ((probabilities > 0.5) == is_used).float().mean() > 0.85


def test_the_calibration_error_of_a_worked_example():
    probabilities = np.array([[0.05, 0.95, 0.6], [0.05, 0.85, 1.0]])
    report = metrics.report(probabilities, np.array([[0, 1, 0], [1, 1, 1]], bool))
    assert report["error"] == pytest.approx((2 * 0.45 + 0.6 + 0.15 + 2 * 0.025) / 6)
    assert report["above"] == [
        {"from": 0.5, "tags": 4, "probability": pytest.approx(0.85), "precision": 0.75},
        {"from": 0.8, "tags": 3, "probability": pytest.approx(2.8 / 3), "precision": 1.0},
    ]
