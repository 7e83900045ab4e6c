"""How much memory a run needs, and the micro-batch that `auto` chooses.

Activations are measured, by a pass forward and back over a whole micro-batch. Weights, gradients,
optimiser state and decoded batches are counted.
"""

import gc
import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import psutil
import torch

from vlp import distributed
from vlp.data.batch import Batch
from vlp.data.loader import Held, Layout, batches_held
from vlp.data.stream import Stream
from vlp.errors import InputError
from vlp.objectives.base import Objective
from vlp.train.engine.deepspeed_config import bucket_elements, zero_stage
from vlp.train.monitor import faults
from vlp.train.monitor.peak_tracker import PeakTracker
from vlp.train.optim.optimizers import STATE_NAMES
from vlp.train.recipe import Recipe
from vlp.train.step.layout_invariance import LayoutInvariantLayers
from vlp.train.step.trial import PROBE_SAMPLES, trial_pass

_USABLE = 0.85  # The rest is for the allocator's waste, NCCL and the loss over the global batch.

# Speed stops growing once a pass has this many samples, and this many FLOPs. On an H100 that is
# about 80 ms, against which launching the kernels and adding up the gradients are a few percent.
_SATURATING = {True: (256, 2.5e13), False: (16, 1e12)}  # by whether a GPU trains
_LARGEST_SATURATING = 4096
_SHRINK = "Raise engine.zero_stage, or set train.activation_checkpointing=true."


@dataclass(frozen=True)
class Estimate:
    """The bytes that one rank needs on its device."""

    fixed: int  # weights, gradients, optimiser state and decoded batches
    per_sample: int  # activations
    available: int
    micro_batch_size: int = 1  # the size that it was made for
    batch_bytes: int = 0  # of one decoded micro-batch
    held: Held = Held(0, 0, 0)  # noqa: RUF009

    def needed(self, micro_batch_size: int) -> int:
        """Return the bytes that a micro-batch of this size needs."""
        return self.fixed + self.per_sample * micro_batch_size

    @property
    def fits(self) -> bool:
        """Whether the estimated micro-batch fits with a margin."""
        return self.needed(self.micro_batch_size) <= _USABLE * self.available

    def largest_micro_batch(self) -> int:
        """Return the largest micro-batch that fits, or raise if none does."""
        if (fits := int((_USABLE * self.available - self.fixed) // self.per_sample)) < 1:
            raise self.refusal()
        return fits

    def refusal(self) -> InputError:
        """Return the error for a model of which not one sample fits."""
        return InputError(
            f"One sample needs {self.needed(1) / 1e9:.1f} GB, and a rank has "
            f"{self.available / 1e9:.1f} GB. {_SHRINK}"
        )


Measure = Callable[[int, float], tuple[int, int] | None]
"""A function from a micro-batch's size and a limit in bytes, to the peak of its pass and the size
of its data. It returns None if the pass runs out of memory."""


@dataclass
class Sizer:
    """The search for one rank's micro-batch. A run measures real passes, and a plan fake ones."""

    objective: Objective
    layers: LayoutInvariantLayers
    recipe: Recipe
    world: int
    on_gpu: bool
    available: int
    measure: Measure

    def estimate(self, most: int | None) -> Estimate:
        """Estimate micro-batches of at most so many samples, whether they fit or not."""
        size = self._layout(most).largest_micro_batch
        room = _USABLE * self.available - self._state_bytes()
        tried = max(PROBE_SAMPLES, size)
        while (
            measured := self.measure(tried, math.inf if tried == PROBE_SAMPLES else room)
        ) is None:
            if tried == PROBE_SAMPLES:
                raise InputError(f"A pass over {tried} samples runs out of memory. {_SHRINK}")
            tried = max(PROBE_SAMPLES, tried // 2)
        peak, data = measured
        # A size that has run out must not seem to fit, whatever a smaller one suggests.
        activations = max(peak / tried, (room + 1) / size if tried < size else 0)
        return self._estimate(size, math.ceil(activations), math.ceil(data / tried))

    def choose(self, flops_per_sample: float, most: int | None = None) -> Estimate:
        """Return the estimate for the micro-batch that `auto` stands for."""
        share = self._layout(None).largest_micro_batch
        most = min(share, most or share)
        chosen = self.estimate(min(most, saturating_size(flops_per_sample, self.on_gpu)))
        if chosen.micro_batch_size < share == most and self._accumulation_costs():
            per_sample = chosen.batch_bytes // chosen.micro_batch_size
            if self._estimate(share, chosen.per_sample, per_sample).fits:
                whole = self.estimate(share)
                chosen = whole if whole.fits else chosen
        while not chosen.fits:
            if chosen.micro_batch_size == 1:
                raise chosen.refusal()
            chosen = self.estimate(chosen.micro_batch_size // 2)
        return chosen

    def _accumulation_costs(self) -> bool:
        """Whether several micro-batches need a second forward pass, or change the statistics."""
        return needs_second_pass(self.objective) or bool(self.layers.batch_norms)

    def _layout(self, most: int | None) -> Layout:
        return Layout(self.recipe.train.batch_size, self.world, 0, most)

    def _estimate(self, size: int, activations: int, data: int) -> Estimate:
        held = batches_held(self._layout(size), self.objective.context.workers, self.on_gpu)
        decoded = (held.device if self.on_gpu else held.host) * size * data
        fixed = self._state_bytes() + decoded
        return Estimate(fixed, max(1, activations), self.available, size, size * data, held)

    def _state_bytes(self) -> int:
        weights, trained = weight_bytes(self.objective)
        stage, world = zero_stage(self.recipe, self.world), self.world
        states = len(STATE_NAMES[self.recipe.optimizer.name])
        if stage == 0:
            reducing = trained if world > 1 else 0
            return weights + (1 + states) * trained + reducing
        # ZeRO keeps a master copy and two of the reduced gradient, and fills two buckets.
        pieces = (states + 3) * trained // world + 2 * 4 * bucket_elements(trained // 4)
        return weights // (world if stage == 3 else 1) + (trained if stage == 1 else 0) + pieces


def needs_second_pass(objective: Objective) -> bool:
    """Whether a step of several micro-batches first encodes them without gradients."""
    return objective.couples_samples or type(objective).before_step is Objective.before_step


def saturating_size(flops_per_sample: float, on_gpu: bool) -> int:
    """Return the micro-batch, a power of two, past which a sample gets no cheaper."""
    samples, flops = _SATURATING[on_gpu]
    if flops_per_sample:
        samples = max(samples, 2 ** math.ceil(math.log2(flops / flops_per_sample)))
    return min(samples, _LARGEST_SATURATING)


def real_sizer(
    objective: Objective,
    layers: LayoutInvariantLayers,
    stream: Stream,
    recipe: Recipe,
    step: int = 0,
) -> Sizer:
    """Return a sizer that measures this rank's samples of a step. Make it before the engine."""
    device = objective.context.device
    local_rows = Layout(recipe.train.batch_size, distributed.world(), distributed.rank()).own
    positions = stream.order.batch(step, recipe.train.batch_size)[local_rows]

    def measure(size: int, limit: float) -> tuple[int, int] | None:
        try:
            batch = stream.batch(positions.take(range(size), mode="wrap")).to(device)
            return _peak_of_pass(objective, layers, batch, limit), data_bytes(batch)
        except RuntimeError as error:
            if not faults.is_out_of_memory(error):
                raise
        release_cached(device)
        return None

    available = _free_bytes(device) + weight_bytes(objective)[0]
    on_gpu = device.type == "cuda"
    return Sizer(objective, layers, recipe, distributed.world(), on_gpu, available, measure)


def estimate(
    objective: Objective, layers: LayoutInvariantLayers, stream: Stream, recipe: Recipe
) -> Estimate:
    """Estimate the recipe's own micro-batch, changing no state. Call it before the engine."""
    sizer, size = real_sizer(objective, layers, stream, recipe), recipe.train.micro_batch_size
    return sizer.choose(0) if size == "auto" else sizer.estimate(size)


def agreed(local: Estimate) -> Estimate:
    """Return this rank's estimate, with the least micro-batch that any rank chose."""
    return replace(local, micro_batch_size=min(distributed.gather_objects(local.micro_batch_size)))


def weight_bytes(objective: Objective) -> tuple[int, int]:
    """Return the bytes of all parameters, and of those that train."""
    sizes = [(p.numel() * p.element_size(), p.requires_grad) for p in objective.parameters()]
    return sum(size for size, _ in sizes), sum(size for size, trains in sizes if trains)


def data_bytes(batch: Batch) -> int:
    """Return the bytes of a decoded batch."""
    return sum(tensor.nbytes for tensor in batch.tensors())


def release_cached(device: torch.device) -> None:
    """Give back what dead tensors hold, so that the next attempt finds the memory in one piece."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()


def _peak_of_pass(
    objective: Objective, layers: LayoutInvariantLayers, batch: Batch, limit: float
) -> int:
    device = objective.context.device
    on_gpu = device.type == "cuda"
    if on_gpu:
        torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device) if on_gpu else 0
    with PeakTracker(limit) as tracker:
        trial_pass(objective, layers, batch)
    # Only the allocator sees the workspaces of cuDNN and cuBLAS.
    return max(tracker.peak, torch.cuda.max_memory_allocated(device) - before if on_gpu else 0)


def _free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        release_cached(device)
        return torch.cuda.mem_get_info(device)[0]
    free = psutil.virtual_memory().available
    try:  # a container's limit, where it is lower than the machine's
        with open("/sys/fs/cgroup/memory.max") as limit:
            free = min(free, int(limit.read()) - psutil.Process().memory_info().rss)
    except (OSError, ValueError):
        pass
    return free // distributed.RankInfo.from_environment().local_world
