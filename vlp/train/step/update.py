"""One optimiser step: the gradient, the ranks' agreement on it, and the update or the skip."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from vlp import distributed
from vlp.data.batch import Batch
from vlp.data.loader import Layout
from vlp.objectives.base import Objective, Step
from vlp.train.engine import Engine
from vlp.train.optim.optimizers import Anchors, LossScale, OptimizerSettings
from vlp.train.step.grad_cache import GradientCache
from vlp.train.step.layout_invariance import LayoutInvariantLayers
from vlp.utils import devices


@dataclass
class Outcome:
    """The figures of one step, which are the same on every rank."""

    losses: dict[str, float]
    statistics: dict[str, Tensor]
    gradient_norm: float
    learning_rate: float
    applied: bool
    tallies: dict[str, int]

    @property
    def loss(self) -> float:
        return sum(self.losses.values())


class Updater:
    """The optimiser step: it accumulates, clips and applies the gradient, or skips the step."""

    def __init__(
        self,
        objective: Objective,
        engine: Engine,
        layers: LayoutInvariantLayers,
        layout: Layout,
        settings: OptimizerSettings,
        anchors: Anchors | None = None,
    ) -> None:
        self.anchors = anchors
        self.objective, self.engine, self.settings = objective, engine, settings
        self.gradient = GradientCache(objective, engine, layers, layout)
        self._running = layers.running_statistics()

    def step(
        self, batches: list[Batch], step: Step, loss_scale: LossScale, tallies: dict[str, int]
    ) -> Outcome:
        """Take one step on this rank's micro-batches.

        `tallies` are this rank's counts and flags, which the step's one all-reduce sums too.
        """
        engine = self.engine
        scale = loss_scale.value
        running = [buffer.clone() for buffer in self._running]
        sums = self.gradient.accumulate(batches, step, scale)

        pieces = [norm.to(engine.device) for norm in torch._foreach_norm(engine.gradients())]
        squares = (torch.stack(pieces) / scale) ** 2
        if not engine.splits_gradients and distributed.rank():
            squares.zero_()
        statistics = [torch.as_tensor(part) for term in sums.statistics.values() for part in term]
        local = [
            squares,
            torch.stack(list(sums.losses.values())),
            torch.tensor(list(tallies.values())),
        ]
        squares, losses, counts, *statistics = _all_reduce_to_host(
            [*local, *statistics], engine.device
        )

        norms = dict(zip(engine.parameters, squares.sqrt().tolist(), strict=True))
        means = [
            total / over.clamp_min(1e-12)
            for total, over in zip(statistics[::2], statistics[1::2], strict=True)
        ]
        rates = self.settings.rates(step.number - 1, step.total, step.batch_size, self.anchors)
        outcome = Outcome(
            losses=dict(zip(sums.losses, losses.tolist(), strict=True)),
            statistics={
                name: devices.to_device_async(mean, engine.device)
                for name, mean in zip(sums.statistics, means, strict=True)
            },
            gradient_norm=math.hypot(*norms.values()),
            learning_rate=rates.lr,
            applied=bool(squares.sum().isfinite() and losses.isfinite().all()),
            tallies=dict(zip(tallies, counts.round().long().tolist(), strict=True)),
        )
        if outcome.applied:
            factors = self.objective.before_update(norms, step)
            self._scale_gradients(norms, factors, scale)
            with self._unchanged([engine.parameters[name] for name, f in factors.items() if not f]):
                engine.step(rates)
            self.objective.after_step(step, outcome.statistics, engine.edit)
        else:
            engine.skip()
            for buffer, before in zip(self._running, running, strict=True):
                buffer.copy_(before)
        self.gradient.guard.end_step()
        return outcome

    @contextmanager
    def _unchanged(self, frozen: list[nn.Parameter]) -> Iterator[None]:
        """Decay and momentum would move a parameter whose gradient is 0, so it is put back."""
        with self.engine.edit([], read=frozen):
            before = [parameter.clone() for parameter in frozen]
        yield
        with self.engine.edit(frozen):
            for parameter, value in zip(frozen, before, strict=True):
                parameter.copy_(value)

    def _scale_gradients(
        self, norms: dict[str, float], chosen: dict[str, float], loss_scale: float
    ) -> None:
        factors = [chosen.get(name, 1.0) for name in norms]
        norm = math.hypot(*(f * n for f, n in zip(factors, norms.values(), strict=True)))
        clip = min(1.0, self.settings.clip_norm / (norm + 1e-6)) if self.settings.clip_norm else 1.0
        factors = [factor * clip / loss_scale for factor in factors]
        if any(factor != 1 for factor in factors):
            self.engine.scale_gradients(factors)


def _all_reduce_to_host(tensors: list[Tensor], device: torch.device) -> list[Tensor]:
    """Sum over ranks in one collective, and bring the result to the host in one wait."""
    flat = torch.cat(
        [devices.to_device_async(tensor.float(), device).flatten() for tensor in tensors]
    )
    parts = distributed.all_reduce_sum(flat).cpu().split([tensor.numel() for tensor in tensors])
    return [part.view(tensor.shape) for part, tensor in zip(parts, tensors, strict=True)]
