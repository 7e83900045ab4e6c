"""Run an objective's passes on fake tensors, which have shapes and no memory.

Autograd cannot run on a fake GPU, so the tensors are fake CPU ones, and autocast is made to round
as CUDA's does.
"""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch._subclasses import fake_tensor

from vlp.data.batch import Batch
from vlp.data.stream import Stream
from vlp.errors import InputError, first_line
from vlp.models.image import encoder
from vlp.models.image.encoder import ImageSettings
from vlp.models.network import Network
from vlp.objectives import objective_class
from vlp.objectives.base import Context, Objective, Output
from vlp.train import setup
from vlp.train.monitor import flops
from vlp.train.monitor.memory import data_bytes
from vlp.train.monitor.peak_tracker import PeakTracker
from vlp.train.recipe import Recipe
from vlp.train.step.layout_invariance import LayoutInvariantLayers
from vlp.train.step.trial import PROBE_SAMPLES, trial_pass

_aten = torch.ops.aten
# CUDA's autocast runs these in fp32, and so keeps activations of twice the size. A CPU's does not.
_FP32_ON_CUDA = (
    _aten.layer_norm.default,
    _aten.group_norm.default,
    _aten.softmax.int,
    _aten.log_softmax.int,
)
_NEEDS_VALUES = (fake_tensor.DataDependentOutputException, fake_tensor.DynamicOutputShapeException)


class Tracer:
    """A recipe's objective with fake weights, whose passes can be measured."""

    def __init__(
        self, recipe: Recipe, context: Context, tower: ImageSettings | None, as_cuda: bool
    ) -> None:
        """`tower` stands in for that of `init_from`."""
        self._as_cuda = as_cuda
        self._mode = fake_tensor.FakeTensorMode(allow_non_fake_inputs=True)
        self._peaks: dict[int, tuple[int, int]] = {}
        self.objective = objective = _without_weights(recipe, context, tower)
        with self._mode:
            make_fake(objective, context.device)
        if detector := objective.network.detector:
            vars(detector)["forward"] = detector.busiest_pass
        if objective.reads_pooled_only:
            objective.network.image.tower.skip_last_block_patches()
        if recipe.train.activation_checkpointing:
            setup.checkpoint_activations(objective)
        self.layers = LayoutInvariantLayers(objective, context.seed)
        self.stream = Stream(context.corpus, objective.inputs, context.seed)

    def measure(self, size: int, limit: float = 0) -> tuple[int, int]:
        """Return the peak of a pass over a micro-batch and the size of its data, in bytes."""
        if size not in self._peaks:
            batch = self.stream.batch(np.arange(size))
            with self._tracing(), PeakTracker() as tracker:
                trial_pass(self.objective, self.layers, batch, self._batch_loss)
            self._peaks[size] = tracker.peak, data_bytes(batch)
        return self._peaks[size]

    def flops_of_sample(self, side: int | None = None) -> tuple[float, float]:
        """Count the forward pass, and both passes. `side` is a smaller image's, in pixels."""
        context = self.objective.context
        forward = []
        sizes = [(PROBE_SAMPLES, side)] if side else []
        stream = Stream(context.corpus, self.objective.inputs, context.seed, sizes)
        batch: Batch = stream.batch(np.arange(PROBE_SAMPLES))

        def note_forward(_: Output) -> list[Tensor]:
            forward.append(counted.get_total_flops())
            return []

        with self._tracing(), flops.counter(recomputed=False) as counted:
            trial_pass(self.objective, self.layers, batch, note_forward)
        return forward[0] / PROBE_SAMPLES, counted.get_total_flops() / PROBE_SAMPLES

    def _batch_loss(self, output: Output) -> list[Tensor]:
        """Copies of the micro-batch's features stand in for the rest of the global batch."""
        if not self.objective.couples_samples:
            return []
        total, local = self.objective.context.batch_size, len(next(iter(output.features.values())))
        rows = torch.arange(total) % local
        gathered = {name: each.index_select(0, rows) for name, each in output.features.items()}
        # A loss that picks rows by their values has no shape here. The margin has to cover it.
        with suppress(*_NEEDS_VALUES):
            terms = self.objective.batch_loss(gathered, slice(0, local))
            return [term.sum for term in terms.values()]
        return []

    @contextmanager
    def _tracing(self) -> Iterator[None]:
        logger = logging.getLogger(fake_tensor.__name__)
        was_disabled, logger.disabled = logger.disabled, True  # It logs errors that it raises.
        try:
            with self._mode, cuda_autocast_rules() if self._as_cuda else nullcontext():
                yield
        except _NEEDS_VALUES as error:
            raise InputError(
                f"This objective's shapes depend on its values ({first_line(error)}), so it cannot "
                "be traced. `vlp train --dry-run` measures it on the real device."
            ) from error
        finally:
            logger.disabled = was_disabled


def _without_weights(recipe: Recipe, context: Context, tower: ImageSettings | None) -> Objective:
    def build() -> Objective:
        start = context
        if tower and tower.name:
            shared = Network(encoder.from_library(tower.name, tower, pretrained=False))
            start = replace(context, shared=shared, init_from=context.init_from or tower.name)
        return objective_class(recipe.objective.name)(recipe.objective, start).train()

    with torch.random.fork_rng(devices=[]):
        # Counting a vocabulary and reading published weights need values. Such a model is really
        # built, which also raises any error that the meta device did not cause.
        needs_values = suppress(RuntimeError, TypeError, InputError)
        with needs_values, warnings.catch_warnings(), torch.device("meta"):
            warnings.filterwarnings("ignore", ".*to a meta parameter")
            return build()
        return build()


def make_fake(module: nn.Module, device: torch.device) -> None:
    """Inside a `FakeTensorMode`, replace every tensor of a module. Tied weights stay tied."""
    fakes: dict[Tensor, Tensor] = {}
    for part in module.modules():
        named = [
            *part.named_parameters(recurse=False, remove_duplicate=False),
            *part.named_buffers(recurse=False, remove_duplicate=False),
            *((name, value) for name, value in vars(part).items() if isinstance(value, Tensor)),
        ]
        for name, tensor in named:
            if tensor not in fakes:
                fake = torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
                is_weight = isinstance(tensor, nn.Parameter)
                fakes[tensor] = nn.Parameter(fake, tensor.requires_grad) if is_weight else fake
            setattr(part, name, fakes[tensor])


@contextmanager
def cuda_autocast_rules() -> Iterator[None]:
    """Inside this context, a CPU's autocast widens the inputs of norms and softmaxes."""

    def in_fp32(operator: Any, x: Tensor, *arguments: Any, **options: Any) -> Tensor:
        with torch.autocast("cpu", enabled=False):
            return operator(x.float(), *arguments, **options)

    library = torch.library.Library("aten", "IMPL")
    try:
        for operator in _FP32_ON_CUDA:
            library.impl(operator, partial(in_fp32, operator), "AutocastCPU")
        yield
    finally:
        library._destroy()
