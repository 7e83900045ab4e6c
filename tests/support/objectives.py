"""Objectives that use the hooks of the loop which the built-in ones leave alone."""

import weakref

import torch
from torch import nn

from vlp import distributed
from vlp.data.batch import Inputs
from vlp.models.network import Network
from vlp.objectives.base import Objective, ObjectiveSettings, Output, Term
from vlp.objectives.superclass import SuperClass, SuperClassSettings


class EveryHookSettings(ObjectiveSettings):
    poisoned_steps: list[int] = []  # noqa: RUF012
    poison: str = "loss"


class EveryHook(Objective):
    """A term over some samples only, a coupled term with parameters and a BatchNorm of its own,
    per-tensor clipping, a teacher, a centre, and an edit of a trained weight."""

    Settings = EveryHookSettings
    needs_captions = False

    def __init__(self, settings, context):
        super().__init__(settings, context)
        self.settings = settings
        self.network = Network(context.image_encoder())
        width = self.network.image.width
        self.inputs = Inputs((context.corpus.settings.training_view(self.network.spec.image.size),))
        self.student = nn.Linear(width, 5)
        self.teacher = nn.Linear(width, 5).requires_grad_(False)
        self.projector = nn.Sequential(nn.Linear(width, 7, bias=False), nn.BatchNorm1d(7))
        self.register_buffer("centre", torch.zeros(5))

    def before_step(self, batches, step):
        # The step's last position is in one micro-batch of one rank.
        poisoned = step.number in self.settings.poisoned_steps
        self.poisoned_position = step.number * step.batch_size - 1 if poisoned else -1

    def forward(self, batch):
        features = self.network.image(batch.views[0])
        target = self.teacher(features.detach())
        chosen = torch.from_numpy(batch.positions % 3 == 0).to(features.device)
        errors = ((self.student(features) - target + self.centre).square().sum(1) * chosen).sum()
        if self.poisoned_position in batch.positions:
            # The root of 0 is finite, and its gradient is not.
            bad = errors * torch.nan if self.settings.poison == "loss" else (errors * 0).sqrt()
            errors = errors + bad
        statistics = {"centre": Term(target.sum(0), len(batch))}
        return Output({"some": Term(errors, chosen.sum())}, {"all": features}, statistics)

    def batch_loss(self, features, own):
        z = self.projector(features["all"])
        return {"spread": Term((z[own] @ z.T / 7).logsumexp(1).sum(), len(z[own]))}

    def before_update(self, norms, step):
        return {name: 0.5 / norm for name, norm in norms.items() if norm > 0.5}

    def after_step(self, step, statistics, edit):
        self.centre.lerp_(statistics["centre"], 0.1)
        with edit([self.teacher.weight, self.student.weight]):
            self.teacher.weight.lerp_(self.student.weight, 0.1)
            self.student.weight.clamp_(-0.1, 0.1)


class Routed(Objective):
    """Each sample picks one of five layers, so ranks and passes reach different parameters."""

    Settings = ObjectiveSettings
    needs_captions = False

    def __init__(self, settings, context):
        super().__init__(settings, context)
        self.network = Network(context.image_encoder())
        self.inputs = Inputs((context.corpus.settings.training_view(self.network.spec.image.size),))
        self.experts = nn.ModuleList(nn.Linear(self.network.image.width, 100) for _ in range(5))

    def forward(self, batch):
        features = self.network.image(batch.views[0])
        routes = zip(features, batch.positions.tolist(), strict=True)
        errors = sum((self.experts[p // 2 % 5](row) - 1).square().mean() for row, p in routes)
        return Output({"routed": Term(errors, len(batch))}, {}, {})

    def after_step(self, step, statistics, edit):
        with torch.no_grad():  # Without `edit`, this lasts at every stage but the third.
            self.experts[0].bias.mul_(0.5)


class HungrySettings(SuperClassSettings):
    largest: int
    rank: int = 0
    step: int = 2
    where: str = "forward"


class Hungry(SuperClass):
    """On one rank, from some step on, a micro-batch above the `largest` runs out of memory."""

    Settings = HungrySettings
    alive = weakref.WeakSet()  # noqa: RUF012

    def __init__(self, settings, context):
        super().__init__(settings, context)
        self.settings = settings
        assert not self.alive, "an earlier attempt still holds its weights"
        self.alive.add(self.network.head.norm)

    def forward(self, batch):
        output, settings = super().forward(batch), self.settings
        is_due = settings.step <= self.step.number <= self.context.samples  # and so no trial pass
        if is_due and len(batch) > settings.largest and distributed.rank() == settings.rank:
            if settings.where == "forward":
                _run_out()
            output.terms["classification"].sum.register_hook(_run_out)
        return output


def _run_out(*_):
    raise torch.OutOfMemoryError("CUDA out of memory.")
