"""big_vision's few-shot probe: ridge regression on standardised features."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from vlp.errors import InputError, abbreviated, option
from vlp.evaluate.features.extractor import Extractor
from vlp.evaluate.metrics import accuracy
from vlp.evaluate.metrics.ranking import Scores
from vlp.evaluate.settings import EvalSettings
from vlp.evaluate.tasks.shared.base import Opener
from vlp.evaluate.tasks.shared.probe import Probe, numbers

SEEDS = (0, 1, 2)
RIDGE = 1024.0
_BIAS_FEATURE = 100.0  # It is large, so that the ridge barely penalises the bias.


def pick_shots(labels: np.ndarray, classes: int, shots: int, seed: int) -> np.ndarray:
    """Return the positions of `shots` random images of each class."""
    generator = np.random.default_rng(seed)
    orders = [generator.permutation(np.flatnonzero(labels == c)) for c in range(classes)]
    return np.concatenate([order[:shots] for order in orders])


def fit(train: Tensor, labels: Tensor, classes: int, test: Tensor) -> Scores:
    """Solve the ridge regression on the training features, and return the test set's scores."""
    train = train.double()
    test = test.double()
    mean = train.mean(0)
    std = train.std(0, correction=0) + 1e-5
    x, test = (F.pad((part - mean) / std, (0, 1), value=_BIAS_FEATURE) for part in (train, test))
    y = 2.0 * F.one_hot(labels, classes).double() - 1
    ridge = RIDGE * torch.eye(min(x.shape), dtype=x.dtype)
    if len(x) >= x.shape[1]:
        weights = torch.linalg.solve(x.T @ x + ridge, x.T @ y)
    else:
        weights = x.T @ torch.linalg.solve(x @ x.T + ridge, y)
    return Scores(test, weights.T)


class FewShot(Probe):
    """The `fewshot` task, which fits a ridge probe to a few images of each class."""

    features = "pooled"

    def __init__(self, settings: EvalSettings, opener: Opener) -> None:
        super().__init__(settings, opener)
        shots = settings.shots or 10
        self.shots = sorted({shots} if isinstance(shots, int) else set(shots))
        self.labels = numbers(self.train_samples, self.train_index).numpy()
        sizes = zip(self.names, np.bincount(self.labels), strict=True)
        if short := [f"{name} ({size})" for name, size in sizes if size < self.shots[-1]]:
            raise InputError(
                f"{self.train_samples.examples.source} has fewer than {self.shots[-1]} of "
                f"{abbreviated(short)}. Lower {option('shots')}."
            )

    def run(self, extractor: Extractor) -> dict[str, Any]:
        """Fit a probe for each number of shots and each seed, and average over the seeds."""
        classes = len(self.names)
        picks = {n: [pick_shots(self.labels, classes, n, s) for s in SEEDS] for n in self.shots}
        needed = np.unique(picks[self.shots[-1]])
        train, train_features = self.vectors(extractor, self.train_samples.only(needed))
        if len(train_features) < len(needed):
            broken = train.selection.rejections[-1]
            raise InputError(
                f"The shot {broken.source} cannot be used: {broken.reason}. Remove it."
            )
        test, test_features = self.vectors(extractor, self.test_samples)

        def runs(shots: int) -> list[Scores]:
            return [
                fit(
                    train_features[np.searchsorted(needed, p)],
                    torch.tensor(self.labels[p]),
                    classes,
                    test_features,
                )
                for p in picks[shots]
            ]

        main_shots = 10 if 10 in self.shots else self.shots[-1]
        result = self.report(runs(main_shots), test.selection, train.selection)
        for shots in self.shots if len(self.shots) > 1 else []:
            other = accuracy.report(
                runs(shots), numbers(test.selection, self.test_index), self.names
            )
            result["metrics"][f"top1_{shots}shot"] = other["metrics"]["top1"]
            result["metrics"][f"top1_{shots}shot_std"] = other["metrics"]["top1_std"]
            result["intervals"][f"top1_{shots}shot"] = other["intervals"]["top1"]
        described = self.described_features(extractor.model)
        return {
            "protocol": "ridge",
            **result,
            **described,
            "shots": main_shots,
            "seeds": list(SEEDS),
        }
