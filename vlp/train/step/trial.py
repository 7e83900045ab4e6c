"""Trial passes, which show what a step will cost before the engine holds the weights."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

import numpy as np
import torch
from torch import Tensor

from vlp.data.batch import Batch
from vlp.data.stream import Stream
from vlp.objectives.base import Objective, Output, Step
from vlp.train.step.layout_invariance import LayoutInvariantLayers

PROBE_SAMPLES = 2

MoreTerms = Callable[[Output], list[Tensor]]


def last_step(objective: Objective) -> Step:
    """Return a step at which every phase of a method is under way."""
    return Step(2**40, 2**40, objective.context.batch_size)


def trial_pass(
    objective: Objective,
    layers: LayoutInvariantLayers,
    batch: Batch,
    more_terms: MoreTerms | None = None,
) -> list[str]:
    """Run one pass forward and back that keeps no gradient, writes no state and asks no rank.

    Returns the names of the parameters in the order in which their gradients arrived.
    """
    arrived: list[str] = []

    def note_and_drop(name: str, parameter: Tensor) -> None:
        arrived.append(name)
        parameter.grad = None

    objective.begin(last_step(objective))
    with ExitStack() as stack:
        for name, parameter in objective.named_parameters():
            if parameter.requires_grad:
                hook = parameter.register_post_accumulate_grad_hook(partial(note_and_drop, name))
                stack.enter_context(hook)
        stack.enter_context(layers.forward_pass(batch.positions, final=False))
        stack.enter_context(layers.on_global_batch())
        with objective.context.autocast():
            output = objective(batch)
        parts = [*(term.sum for term in output.terms.values()), *output.features.values()]
        parts += more_terms(output) if more_terms else []
        torch.autograd.backward([part.sum() for part in parts if part.requires_grad])
    return arrived


def gradient_order(
    objective: Objective, layers: LayoutInvariantLayers, stream: Stream
) -> list[str]:
    """Find the order in which to reduce gradients, so that few wait for a later one."""
    try:
        batch = stream.batch(np.arange(PROBE_SAMPLES)).to(objective.context.device)
        return trial_pass(objective, layers, batch)
    except Exception:  # A user's objective need not run out of turn, and any order is right.
        return []
