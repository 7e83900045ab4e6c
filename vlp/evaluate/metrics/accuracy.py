"""Classification metrics: top-1, top-5, each class's recall, and the commonest confusions."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vlp.evaluate.metrics import intervals
from vlp.evaluate.metrics.paired import Outcomes
from vlp.evaluate.metrics.ranking import Scores

_CONFUSIONS = 20


def guesses(scores: Scores, labels: Tensor) -> tuple[np.ndarray, np.ndarray]:
    """Return each sample's predicted class, and the rank of its true class from 0.

    The earlier class wins a tie.
    """
    best = []
    ranks = []
    order = torch.arange(scores.width)
    for part, values in scores.chunks():
        label = labels[part, None]
        true_score = values.gather(1, label)
        beaten = (values < true_score) | ((values == true_score) & (order > label))
        best.append(values.argmax(1))
        ranks.append(scores.width - 1 - beaten.sum(1))
    return torch.cat(best).numpy(), torch.cat(ranks).numpy()


def report(runs: Sequence[Scores], labels: Tensor, names: Sequence[str]) -> dict[str, Any]:
    """Return the accuracies and their intervals, averaged over `runs`, such as several seeds."""
    best, ranks = map(np.stack, zip(*(guesses(run, labels) for run in runs), strict=True))
    truth = labels.numpy()
    hits = (ranks == 0).mean(0)
    sizes = np.bincount(truth, minlength=len(names))
    present = np.flatnonzero(sizes).tolist()
    counts = sizes[present]
    right = np.bincount(truth, hits, len(names))[present]
    metrics = {"top1": float(hits.mean()), "top5": float((ranks < 5).mean())}
    bounds = {name: intervals.wilson(share, len(truth)) for name, share in metrics.items()}

    metrics["mean_per_class_recall"] = recall = float((right / counts).mean())
    # Unequal classes make this mean as uncertain as a plain share of fewer samples.
    bounds["mean_per_class_recall"] = intervals.wilson(
        recall, len(counts) ** 2 / (1 / counts).sum()
    )
    if len(runs) > 1:
        metrics["top1_std"] = float((ranks == 0).mean(1).std())

    wrong = best != truth
    pairs = Counter(zip(np.broadcast_to(truth, best.shape)[wrong], best[wrong], strict=True))
    return {
        "metrics": metrics,
        "intervals": bounds,
        "outcomes": {
            "top1": Outcomes.of_mean(hits),
            "top5": Outcomes.of_mean((ranks < 5).mean(0)),
            "mean_per_class_recall": Outcomes.of_mean(hits)._replace(
                weights=1 / (len(counts) * sizes[truth])
            ),
        },
        "classes": len(names),
        "per_class": {names[c]: float(r) for c, r in zip(present, right / counts, strict=True)},
        "per_class_samples": {names[c]: int(sizes[c]) for c in present},
        "confusions": [
            {
                "true": names[true_class],
                "predicted": names[predicted_class],
                "count": count / len(runs),
            }
            for (true_class, predicted_class), count in pairs.most_common(_CONFUSIONS)
        ],
    }
