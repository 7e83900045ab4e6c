"""CAPI's attentive probe on cached patches. A grid of probes trains, and the best is scored."""

import math
from itertools import chain, count, islice, product
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vlp.data.features.store import Rows
from vlp.evaluate.features.extractor import Extractor
from vlp.evaluate.metrics.ranking import Scores
from vlp.evaluate.tasks.shared.base import PatchTask, validation_split
from vlp.evaluate.tasks.shared.probe import Probe, numbers
from vlp.utils import console
from vlp.utils.schedules import cosine

_EPOCHS = 10
_LEAST_STEPS = 100
_MOST_STEPS = 12_500
_BASE_RATES = (1e-5, 2e-5, 5e-5, 1e-4, 2e-4, 5e-4, 1e-3, 2e-3, 5e-3, 1e-2)
_DECAYS = (5e-4, 1e-3, 5e-2)
_SHORT_RUN_RATES = (3e-4, 1e-3, 3e-3, 1e-2, 3e-2)


class ProbePlan(NamedTuple):
    """The schedule of the probes' training, and the grid of their hyperparameters."""

    steps: int
    batch_size: int
    grid: list[tuple[float, float]]
    """The learning rate and the weight decay of each probe."""

    @classmethod
    def for_data(cls, samples: int) -> "ProbePlan":
        """Return the published plan at ImageNet's size, and ten epochs on smaller data."""
        batch_size = min(samples, 1024, max(32, 2 ** round(math.log2(samples / 128))))
        steps = min(_MOST_STEPS, max(_LEAST_STEPS, math.ceil(_EPOCHS * samples / batch_size)))
        if samples > 1_000_000:
            steps = _MOST_STEPS
        # A short run is too short for the low rates to learn, or for the decay to matter.
        if steps < _MOST_STEPS / 4:
            return cls(steps, batch_size, [(rate, _DECAYS[-1]) for rate in _SHORT_RUN_RATES])
        rates = [rate * batch_size / 256 for rate in _BASE_RATES]
        return cls(steps, batch_size, list(product(rates, _DECAYS)))


class AttentiveProbe(nn.Module):
    """Attention pooling with one learned query, followed by a linear classifier."""

    def __init__(self, width: int, classes: int, generator: torch.Generator) -> None:
        super().__init__()
        heads = next(n for n in range(max(1, width // 64), 0, -1) if width % n == 0)

        def drawn(*shape: int) -> nn.Parameter:
            return nn.Parameter(0.02 * torch.randn(shape, generator=generator))

        self.query = drawn(heads, width // heads)
        # A bias on the keys would add the same to all of a head's logits.
        self.keys, self.values = (drawn(heads, width // heads, width) for _ in range(2))
        self.value_bias = nn.Parameter(torch.zeros(width))
        self.weight = drawn(classes, width)
        self.bias = nn.Parameter(torch.zeros(classes))

    def directions(self) -> Tensor:
        """Return (heads, width) rows. A patch's attention logit is its product with a row."""
        return torch.einsum("hk,hkd->hd", self.query, self.keys) / self.query.shape[1] ** 0.5

    def forward(self, attended: Tensor) -> Tensor:
        """Return class logits from each head's weighted mean of patches, (batch, heads, width)."""
        pooled = torch.einsum("bhd,hkd->bhk", attended, self.values).flatten(1) + self.value_bias
        return F.linear(pooled, self.weight, self.bias)


def logits(probes: list[AttentiveProbe], patches: Tensor) -> Tensor:
    """Return the logits of all probes, as (probes, batch, classes).

    With one query, the key and value maps can be applied once for each head and not to each patch.
    """
    attention = (patches @ torch.cat([probe.directions() for probe in probes]).T).softmax(1)
    means = (attention.mT @ patches).chunk(len(probes), 1)
    return torch.stack([probe(attended) for probe, attended in zip(probes, means, strict=True)])


def fit(
    rows: Rows, labels: Tensor, classes: int, plan: ProbePlan, device: torch.device
) -> list[AttentiveProbe]:
    """Train one probe for each point of the plan's grid, all on the same batches."""
    generator = torch.Generator().manual_seed(0)
    shuffler = np.random.default_rng(0)
    probes = [AttentiveProbe(rows.shape[-1], classes, generator).to(device) for _ in plan.grid]
    groups = [
        {"params": [p], "peak": rate, "weight_decay": 0 if "bias" in name else decay}
        for probe, (rate, decay) in zip(probes, plan.grid, strict=True)
        for name, p in probe.named_parameters()
    ]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95), fused=True)
    warmup = plan.steps // 10
    order = chain.from_iterable(shuffler.permutation(len(rows)) for _ in count())
    with torch.enable_grad(), console.progress("training probes", plan.steps) as bar:
        for step in range(plan.steps):
            progress = (step - warmup) / (plan.steps - warmup)
            for group in optimizer.param_groups:
                group["lr"] = group["peak"] * (
                    cosine(1, 0, progress) if progress >= 0 else (step + 1) / warmup
                )
            chosen = np.fromiter(islice(order, plan.batch_size), int)
            predicted = logits(probes, rows[chosen].to(device))
            targets = labels[chosen].to(device).repeat(len(probes))
            (F.cross_entropy(predicted.flatten(0, 1), targets) * len(probes)).backward()
            optimizer.step()
            optimizer.zero_grad()
            bar.advance()
    return probes


@torch.no_grad()
def predict(probes: list[AttentiveProbe], rows: Rows, device: torch.device) -> Tensor:
    """Return the logits of all probes for all rows, as (probes, rows, classes)."""
    parts = (rows[start : start + 128].to(device) for start in range(0, len(rows), 128))
    return torch.cat([logits(probes, part).cpu() for part in parts], 1)


class Attentive(Probe, PatchTask):
    """The `attentive` task, which scores an attention-pooling classifier on frozen patches."""

    def run(self, extractor: Extractor) -> dict[str, Any]:
        """Train the grid, choose a probe on the validation images, and score it on the test set."""
        readout = self.readout(self.settings)
        device = extractor.model.device
        train, test = (
            extractor.encode(each, readout) for each in (self.train_samples, self.test_samples)
        )
        labels = numbers(train.selection, self.train_index)
        fitted, held = validation_split(len(labels), self.train_samples.examples.source)
        plan = ProbePlan.for_data(len(fitted))
        probes = fit(train.rows.subset(fitted), labels[fitted], len(self.names), plan, device)
        log_probabilities = (
            predict(probes, train.rows.subset(held), device).nan_to_num(0).log_softmax(2)
        )
        right = (log_probabilities.argmax(2) == labels[held]).double().mean(1).tolist()
        likelihood = log_probabilities[:, torch.arange(len(held)), labels[held]].mean(1).tolist()
        best = max(range(len(probes)), key=lambda index: (right[index], likelihood[index]))
        scores = Scores(predict([probes[best]], test.rows, device)[0])
        grid = [
            {"lr": rate, "weight_decay": decay, "validation_top1": top1}
            for (rate, decay), top1 in zip(plan.grid, right, strict=True)
        ]
        sizes = {
            "steps": plan.steps,
            "batch_size": plan.batch_size,
            "validation_samples": len(held),
        }
        return {
            "protocol": "capi-cached",
            **self.report([scores], test.selection, train.selection),
            "features": str(readout),
            "probe": sizes | grid[best] | {"grid": grid},
        }
