"""CLIP_benchmark's probe: a linear layer on cached unit-norm features, trained with AdamW."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from vlp.evaluate.features.extractor import Extractor, Selection
from vlp.evaluate.metrics import accuracy
from vlp.evaluate.metrics.ranking import Scores
from vlp.evaluate.settings import EvalSettings
from vlp.evaluate.tasks.shared.base import placed, validation_split
from vlp.evaluate.tasks.shared.probe import Probe, numbers
from vlp.utils.schedules import cosine

EPOCHS = 10
BATCH_SIZE = 64
LEARNING_RATE = 0.1
DECAYS = np.logspace(-6, 2, 97).tolist()


def inputs(features: Tensor) -> Tensor:
    """Normalise features to unit length, and append a 1 for the bias."""
    return F.pad(F.normalize(features, dim=1), (0, 1), value=1.0)


@torch.no_grad()
def fit(
    x: Tensor, targets: Tensor, classes: int, decays: Sequence[float], device: torch.device
) -> Tensor:
    """Train (decays, classes, width) weights side by side, from one start on the same batches.

    `targets` are class numbers for a softmax, or rows of 0 and 1 for a sigmoid on each class.
    """
    generator = torch.Generator().manual_seed(0)
    bound = (x.shape[1] - 1) ** -0.5
    start = torch.empty(classes, x.shape[1]).uniform_(-bound, bound, generator=generator)
    weights = start.repeat(len(decays), 1, 1).to(device)
    gradients = torch.zeros_like(weights)
    groups: list[dict[str, Any]] = [
        {"params": [w], "weight_decay": d} for w, d in zip(weights, decays, strict=True)
    ]
    for group, gradient in zip(groups, gradients, strict=True):
        group["params"][0].grad = gradient
    optimizer = torch.optim.AdamW(groups)
    x = placed(x, device)
    targets = targets.to(device)
    steps = EPOCHS * math.ceil(len(x) / BATCH_SIZE)
    step = 0
    for _ in range(EPOCHS):
        for rows in torch.randperm(len(x), generator=generator).to(x.device).split(BATCH_SIZE):
            batch = x[rows].to(device)
            batch_targets = targets[rows]
            logits = batch @ weights.mT
            if batch_targets.ndim == 1:
                errors = logits.softmax(2) - F.one_hot(batch_targets, classes)
            else:
                errors = (logits.sigmoid() - batch_targets) / classes
            torch.matmul(errors.mT / len(rows), batch, out=gradients)
            for group in optimizer.param_groups:
                group["lr"] = cosine(LEARNING_RATE, 0.0, step / steps)
            optimizer.step()
            step += 1
    return weights.cpu()


def search(scores_of: Callable[[list[float]], list[float]]) -> float:
    """Find the best of 97 weight decays, from 7 coarse ones and then in halving steps.

    The smallest decay wins a tie.
    """
    known: dict[int, float] = {}

    def peak(places: list[int]) -> int:
        if new := sorted(set(places) - known.keys()):
            known.update(zip(new, scores_of([DECAYS[place] for place in new]), strict=True))
        return max(places, key=known.__getitem__)

    best = peak(list(range(0, len(DECAYS), 16)))
    for span in (8, 4, 2, 1):
        best = peak([max(0, best - span), best, min(len(DECAYS) - 1, best + span)])
    return DECAYS[best]


def probe(
    settings: EvalSettings,
    train: Selection,
    x: Tensor,
    targets: Tensor,
    classes: int,
    score: Callable[[Scores, Tensor], float],
    device: torch.device,
) -> tuple[Tensor, dict[str, Any]]:
    """Train a linear probe, and return its weights and the hyperparameters for the result."""
    decay = settings.weight_decay or 0.0
    record = {}
    if decay == "search":
        fitted, held = validation_split(len(x), train.examples.source)
        x_fitted = x[fitted]
        x_held = x[held]

        def scores_of(decays: list[float]) -> list[float]:
            trained = fit(x_fitted, targets[fitted], classes, decays, device)
            return [score(Scores(x_held, each), targets[held]) for each in trained]

        decay = search(scores_of)
        record = {"validation_samples": len(held)}
    fixed = {"epochs": EPOCHS, "batch_size": BATCH_SIZE, "lr": LEARNING_RATE}
    return fit(x, targets, classes, [decay], device)[0], fixed | {"weight_decay": decay} | record


def _top1(scores: Scores, labels: Tensor) -> float:
    return float((accuracy.guesses(scores, labels)[1] == 0).mean())


class Linear(Probe):
    """The `linear` task, which fits a linear classifier to frozen features."""

    def run(self, extractor: Extractor) -> dict[str, Any]:
        """Train the probe on the training images, and score it on the test images."""
        train, train_features = self.vectors(extractor, self.train_samples)
        test, test_features = self.vectors(extractor, self.test_samples)
        labels = numbers(train.selection, self.train_index)
        model = extractor.model
        weights, record = probe(
            self.settings,
            train.selection,
            inputs(train_features),
            labels,
            len(self.names),
            _top1,
            model.device,
        )
        return {
            "protocol": "clip-benchmark",
            **self.report(
                [Scores(inputs(test_features), weights)], test.selection, train.selection
            ),
            **self.described_features(model),
            "probe": record,
        }
