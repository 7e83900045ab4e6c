"""The exact gradient of one global batch, from any number of ranks and micro-batches.

Where terms couple samples, all micro-batches but the first are encoded without gradients. The
first then runs with gradients, joined by those features as leaves, through the batch loss. That
one backward pass differentiates the loss's own parameters and leaves each cached feature its
gradient, against which its micro-batch is replayed.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from vlp import distributed
from vlp.data.batch import Batch
from vlp.data.loader import Layout
from vlp.objectives.base import Objective, Output, Statistic, Step, Term
from vlp.train.engine import Engine
from vlp.train.monitor import collapse
from vlp.train.monitor.memory_guard import MemoryGuard
from vlp.train.step.layout_invariance import LayoutInvariantLayers
from vlp.utils import console, devices


@dataclass
class StepSums:
    """This rank's part of the step's loss terms and statistics."""

    losses: dict[str, Tensor] = field(default_factory=dict)  # already divided by global counts
    statistics: dict[str, Term] = field(default_factory=dict)


class GradientCache:
    """Gradient accumulation that stays exact for losses which couple samples (GradCache)."""

    def __init__(
        self, objective: Objective, engine: Engine, layers: LayoutInvariantLayers, layout: Layout
    ) -> None:
        self.objective, self.engine, self.layers, self.layout = objective, engine, layers, layout
        self.guard = MemoryGuard(engine.device, layout.largest_micro_batch)
        self._warned = False

    def accumulate(self, batches: list[Batch], step: Step, loss_scale: float) -> StepSums:
        """Leave the reduced gradient of `loss_scale` x the step's loss in the engine."""
        engine = self.engine
        real = len(batches)
        loss_scale *= self.layout.world  # The engine averages the ranks' parts, which must add up.
        self.sums = StepSums()
        self.guard.check()
        self.objective.begin(step)
        counts = self.objective.before_step(batches, step)
        self._counts: dict[str, Tensor | float] = dict(counts or {})
        self._knows_counts = counts is not None and not self.objective.couples_samples
        # A rank that is a sample short repeats one at weight 0, to keep step with the others.
        batches = batches + batches[-1:] * (self.layout.passes - real)
        self.objective.preview_step(lambda work: self._preview(work, batches)[:real])
        cached: list[Output] = []
        if not self._knows_counts:
            with torch.no_grad():
                cached = [engine.run(partial(self._forward, b, False)) for b in batches[1:]]
            del cached[real - 1 :]

        for index, batch in enumerate(batches):
            if index == 0:
                loss = engine.run(partial(self._first, batch, cached)) * loss_scale
            elif index < real:
                leaves = cached[index - 1].features if cached else {}
                loss = engine.run(partial(self._replay, batch, leaves, loss_scale))
            else:
                loss = engine.run(partial(self._idle, batch))
            self.guard.check()
            engine.backward(loss, last=index == len(batches) - 1)
            self.guard.check()
        if self.layers.saw_part_of_batch and len(batches) > 1 and not self._warned:
            self._warned = True
            console.warn(
                f"BatchNorm takes its statistics from each of the {len(batches)} micro-batches in "
                "turn, so the result differs from that of one pass over the whole batch."
            )
        return self.sums

    def _forward(self, batch: Batch, final: bool = True) -> Output:
        with self.layers.forward_pass(batch.positions, final), self.objective.context.autocast():
            output = self.objective(batch)
        if final and self.objective.step.logged and output.watched is not None:
            return output._replace(statistics=output.statistics | collapse.moments(output.watched))
        return output

    @torch.no_grad()
    def _preview(self, work: Callable[[Batch], Tensor], batches: list[Batch]) -> list[Tensor]:
        def run(batch: Batch) -> Tensor:
            with (
                self.layers.forward_pass(batch.positions, False),
                self.objective.context.autocast(),
            ):
                return work(batch)

        return [self.engine.run(partial(run, batch)) for batch in batches]

    def _first(self, batch: Batch, cached: list[Output]) -> Tensor:
        output = self._forward(batch)
        coupled = {}
        self.guard.check()
        if self.objective.couples_samples:
            features = {}
            for name, rows in output.features.items():
                leaves = [each.features[name].requires_grad_(rows.requires_grad) for each in cached]
                features[name] = distributed.gather_rows(
                    torch.cat([rows, *leaves]), self.layout.batch_size
                )
            with self.layers.forward_pass(batch.positions, True), self.layers.on_global_batch():
                coupled = self.objective.batch_loss(features, self.layout.own)
            self.guard.check()
        noted = {name: term for name, term in coupled.items() if isinstance(term, Statistic)}
        coupled = {name: term for name, term in coupled.items() if name not in noted}
        if not self._knows_counts:
            self._count([output.terms, coupled, *(each.terms for each in cached)])
        return self._mean(output.terms | coupled, output.statistics | noted)

    def _replay(self, batch: Batch, leaves: dict[str, Tensor], loss_scale: float) -> Tensor:
        output = self._forward(batch)
        loss = self._mean(output.terms, output.statistics) * loss_scale
        for name, leaf in leaves.items():
            if leaf.grad is not None:
                loss = loss + (output.features[name] * leaf.grad).sum()
        return loss

    def _idle(self, batch: Batch) -> Tensor:
        output = self._forward(batch)
        parts = [*(term.sum for term in output.terms.values()), *output.features.values()]
        return torch.stack([part.float().sum() for part in parts]).sum() * 0

    def _count(self, parts: Iterable[dict[str, Term]]) -> None:
        local: dict[str, Tensor | float] = {}
        for terms in parts:
            for name, term in terms.items():
                local[name] = local.get(name, 0) + term.over
        device = self.engine.device
        counts = torch.stack(
            [devices.to_device_async(torch.as_tensor(n).float(), device) for n in local.values()]
        )
        # A term with nothing to average over is 0.
        totals = distributed.all_reduce_sum(counts.detach()).clamp_min(
            torch.finfo(counts.dtype).eps
        )
        self._counts = dict(zip(local, totals, strict=True)) | self._counts

    def _mean(self, terms: dict[str, Term], statistics: dict[str, Term]) -> Tensor:
        """Return this pass's part of the loss, and add it to the step's sums."""
        sums = self.sums
        loss = torch.zeros((), device=self.engine.device)
        for name, term in terms.items():
            part = term.sum.float() / self._counts[name]
            sums.losses[name] = sums.losses.get(name, 0) + part.detach()
            loss = loss + part
        for name, term in statistics.items():
            before = sums.statistics.get(name, Term(loss.new_zeros(()), 0))
            sums.statistics[name] = Term(
                before.sum + term.sum.detach().float(), before.over + term.over
            )
        return loss
