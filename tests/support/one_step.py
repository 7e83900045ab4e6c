"""An objective outside the loop and the engine, for tests that look inside one step."""

import torch
from torch.profiler import ProfilerActivity, profile

from tests.support.running import train_words
from vlp.data.stream import Stream
from vlp.objectives.base import Statistic, Step
from vlp.train import setup
from vlp.train.resolve import resolve
from vlp.train.step.layout_invariance import LayoutInvariantLayers


def build(words):
    """The objective that `vlp train` makes of these arguments."""
    recipe, device = setup.check_and_join(resolve(words[0], [*words[1:], "engine.name=torch"]))
    return setup.build_objective(recipe, setup.open_corpus(recipe), device)


def job_of(recipe, shards, *overrides):
    """All that the loop would get, on the plain engine."""
    words = train_words(
        recipe, shards, "unused", "engine.name=torch", "train.batch_size=8", *overrides
    )
    recipe, device = setup.check_and_join(resolve(words[0], words[1:]))
    return setup.start(recipe, setup.build_objective(recipe, setup.open_corpus(recipe), device))


class OneStep:
    """One pass over the stream's whole first batch. `change` gets the objective before it."""

    def __init__(self, words, number=1, total=1, change=None):
        objective = self.objective = build(words)
        if change:
            with torch.no_grad():
                change(objective)
        objective.prepare()
        size, seed = objective.context.batch_size, objective.context.seed
        stream = Stream(objective.context.corpus, objective.inputs, seed)
        batch = self.batch = stream.batch(stream.order.batch(0, size)).to(torch.device("cpu"))
        self.step = Step(number, total, size, logged=True)
        objective.begin(self.step)
        objective.before_step([batch], self.step)
        layers = LayoutInvariantLayers(objective, seed)
        with torch.no_grad(), layers.forward_pass(batch.positions, final=False):
            objective.preview_step(lambda work: [work(batch)])
        with layers.forward_pass(batch.positions, final=True):
            self.output = objective(batch)
            terms = self.output.terms | objective.batch_loss(self.output.features, slice(0, size))
        means = {name: term.sum / max(1, term.over) for name, term in terms.items()}
        self.noted = {n: mean for n, mean in means.items() if isinstance(terms[n], Statistic)}
        self.losses = {n: mean for n, mean in means.items() if n not in self.noted}


def allocator_peak(work):
    """By torch's profiler, which hears from the allocator itself."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recorded:
        work()
    events = [e for e in recorded.profiler.kineto_results.events() if e.name() == "[memory]"]
    in_order = sorted(events, key=lambda event: event.start_ns())
    return torch.tensor([event.nbytes() for event in in_order]).cumsum(0).max().item()
