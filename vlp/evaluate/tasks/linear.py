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

EPOCHS, BATCH_SIZE, LEARNING_RATE = 10, 64, 0.1
DECAYS = np.logspace(-6, 2, 97).tolist()


def inputs(features: Tensor) -> Tensor:
    """Of unit norm, and then a 1 for the bias."""
    return F.pad(F.normalize(features, dim=1), (0, 1), value=1.0)


@torch.no_grad()
def fit(
    x: Tensor, targets: Tensor, classes: int, decays: Sequence[float], device: torch.device
) -> Tensor:
    """(decays, classes, width) weights, trained side by side from one start on the same batches.

    `targets` are class numbers for a softmax, or rows of 0 and 1 for a sigmoid on each class.
    """
    generator, bound = torch.Generator().manual_seed(0), (x.shape[1] - 1) ** -0.5
    start = torch.empty(classes, x.shape[1]).uniform_(-bound, bound, generator=generator)
    weights = start.repeat(len(decays), 1, 1).to(device)
    gradients = torch.zeros_like(weights)
    groups: list[dict[str, Any]] = [
        {"params": [w], "weight_decay": d} for w, d in zip(weights, decays, strict=True)
    ]
    for group, gradient in zip(groups, gradients, strict=True):
        group["params"][0].grad = gradient
    optimizer, x, targets = torch.optim.AdamW(groups), placed(x, device), targets.to(device)
    steps, step = EPOCHS * math.ceil(len(x) / BATCH_SIZE), 0
    for _ in range(EPOCHS):
        for rows in torch.randperm(len(x), generator=generator).to(x.device).split(BATCH_SIZE):
            batch, wanted = x[rows].to(device), targets[rows]
            logits = batch @ weights.mT
            if wanted.ndim == 1:
                errors = logits.softmax(2) - F.one_hot(wanted, classes)
            else:
                errors = (logits.sigmoid() - wanted) / classes
            torch.matmul(errors.mT / len(rows), batch, out=gradients)
            for group in optimizer.param_groups:
                group["lr"] = cosine(LEARNING_RATE, 0.0, step / steps)
            optimizer.step()
            step += 1
    return weights.cpu()


def search(scores_of: Callable[[list[float]], list[float]]) -> float:
    """The best of 97 decays, from 7 coarse ones and then steps that halve. The least wins a tie."""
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
    """The weights, and what a result records of their training."""
    decay, record = settings.weight_decay or 0.0, {}
    if decay == "search":
        fitted, held = validation_split(len(x), train.examples.source)
        x_fitted, x_held = x[fitted], x[held]

        def scores_of(decays: list[float]) -> list[float]:
            trained = fit(x_fitted, targets[fitted], classes, decays, device)
            return [score(Scores(x_held, each), targets[held]) for each in trained]

        decay, record = search(scores_of), {"validation_samples": len(held)}
    usual = {"epochs": EPOCHS, "batch_size": BATCH_SIZE, "lr": LEARNING_RATE}
    return fit(x, targets, classes, [decay], device)[0], usual | {"weight_decay": decay} | record


def _top1(scores: Scores, labels: Tensor) -> float:
    return float((accuracy.guesses(scores, labels)[1] == 0).mean())


class Linear(Probe):
    def run(self, extractor: Extractor) -> dict[str, Any]:
        (train, known), (test, unknown) = (
            self.vectors(extractor, s) for s in (self.taught, self.asked)
        )
        labels, model = numbers(train.selection, self.train_index), extractor.model
        weights, record = probe(
            self.settings,
            train.selection,
            inputs(known),
            labels,
            len(self.names),
            _top1,
            model.device,
        )
        return {
            "protocol": "clip-benchmark",
            **self.report([Scores(inputs(unknown), weights)], test.selection, train.selection),
            **self.described_features(model),
            "probe": record,
        }
