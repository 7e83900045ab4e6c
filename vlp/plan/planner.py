"""From a recipe and a number of devices to the figures of a plan."""

import math
import tempfile
import time
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import torch

from vlp.config.recipe_files import Overrides
from vlp.data.corpus import Corpus
from vlp.data.loader import Layout
from vlp.errors import InputError, option
from vlp.objectives import objective_class
from vlp.plan import hardware, stand_ins
from vlp.plan.tracing import Tracer
from vlp.train import setup
from vlp.train.engine.deepspeed_config import zero_stage
from vlp.train.monitor import advice, memory
from vlp.train.monitor.flops import ASSUMED_UTILISATION
from vlp.train.optim.optimizers import STATE_NAMES
from vlp.train.resolve import resolve
from vlp.utils import console, devices, host

_TIMED_SAMPLES = 32
_NEED_ANNOTATIONS = ("finetune", "linear_probe", "upernet", "maskrcnn", "llava")


@dataclass(frozen=True)
class Plan:
    """The memory, time and data rates that a run would need. A GB is 10^9 bytes."""

    gpu: str
    gpus: int
    utilisation: float  # assumed, as a share of the device's peak
    zero_stage: int
    parameters: int
    flops_per_sample: float  # with any second pass and any recomputation
    micro_batch_size: int
    micro_batches: int  # in a step, on each device
    memory_gb: float  # the peak on a device
    device_memory_gb: float
    host_memory_gb: float  # on a machine, with the pinned memory
    pinned_memory_gb: float  # on a machine
    samples_per_s: float
    steps: int | None  # None where the length is in epochs of an unknown data set
    days: float | None
    read_mb_per_s: float  # by the whole job
    decode_cores: float  # for the whole job, at the rate of one core of this machine
    loader_workers: int  # in the whole job
    traffic_gb_per_s: float  # sent by each device
    warnings: list[str]


@host.library_call()
def plan(
    recipe: str,
    overrides: Overrides = (),
    gpus: int = 1,
    gpu: str = "h100",
    utilisation: float = ASSUMED_UTILISATION,
    samples: int | None = None,
) -> Plan:
    """Plan a recipe, given by its name or file. `samples` is the size of data not at hand."""
    return Planner(recipe, overrides, gpu, samples).plan(gpus, utilisation)


class Planner:
    """A recipe's model, traced once, that can be planned for any number of devices of one kind."""

    def __init__(
        self,
        name: str,
        overrides: Overrides = (),
        gpu: str = "h100",
        samples: int | None = None,
    ) -> None:
        self.gpu = gpu
        self.recipe = resolve(name, overrides)
        self._on_gpu = hardware.device_of(gpu, 1).is_gpu
        recipe = self.recipe.model_copy(deep=True)
        if (precision := recipe.engine.precision) == "auto" or precision == "fastest":
            on_cpu = devices.pick_precision(precision, torch.device("cpu"))
            recipe.engine.precision = "bf16" if self._on_gpu else on_cpu
        if self._on_gpu and precision == "fp32" and not recipe.engine.peak_tflops:
            console.warn(
                "The plan's time assumes the GPU's 16-bit peak, which fp32 falls far short of. "
                "Give its fp32 peak as engine.peak_tflops."
            )
        tower = stand_ins.first_stage_tower(name, recipe)
        has_data = bool(recipe.data.sources)
        if not has_data:
            if recipe.objective.name in _NEED_ANNOTATIONS:
                raise InputError(
                    f"{recipe.objective.name} takes its sizes from its annotations. Add "
                    f"data.train=SHARDS; one shard will do, with {option('samples')} for the "
                    "whole set."
                )
            self._scratch = tempfile.TemporaryDirectory(prefix="vlp-plan-")
            recipe = stand_ins.without_counted_vocabulary(recipe)
            recipe.data.train = str(stand_ins.write_web_shard(Path(self._scratch.name)))
            recipe.data.caption_field = recipe.data.caption_weights = None
        needs_captions = objective_class(recipe.objective.name).reads_captions(recipe.objective)
        corpus = Corpus.open(recipe.data, needs_captions)
        self._corpus = corpus if has_data else None
        self._samples = samples or (corpus.samples if has_data else None)
        self._stored_bytes = sum(shard.file.size for shard in corpus.shards) / corpus.samples
        workers = hardware.CORES_FOR_A_GPU - 1 if self._on_gpu else 0
        context = setup.context_of(recipe, corpus, torch.device("cpu"), workers)
        context = replace(context, teacher=setup.teacher_of(recipe, corpus, context.device))
        self.tracer = Tracer(recipe, context, tower, as_cuda=self._on_gpu)

    def plan(self, gpus: int, utilisation: float = ASSUMED_UTILISATION) -> Plan:
        """Plan the run for so many devices."""
        recipe, train, objective = self.recipe, self.recipe.train, self.tracer.objective
        if not 0 < utilisation <= 1:
            raise InputError(f"The utilisation is {utilisation:g}. Give a share, such as 0.3.")
        setup.check_batch_size(recipe, gpus)
        device = hardware.device_of(self.gpu, gpus)
        estimate = self._estimate(gpus, device)
        layout = Layout(train.batch_size, gpus, 0, estimate.micro_batch_size)
        needed = estimate.needed(estimate.micro_batch_size) + device.reserved

        forward, both = self._mean_flops
        repeated = (layout.passes - 1) / layout.passes * memory.needs_second_pass(objective)
        flops = both + repeated * forward
        peak = recipe.engine.peak_tflops * 1e12 if recipe.engine.peak_tflops else device.peak
        rate = gpus * peak * utilisation / flops
        steps = train.total_steps(self._samples or 1) if self._samples or not train.epochs else None

        local = min(gpus, hardware.GPUS_IN_A_MACHINE)
        # torch's allocator for pinned memory rounds each block up to a power of two.
        pinned = estimate.held.pinned * 2 ** math.ceil(math.log2(estimate.batch_bytes))
        host_bytes = pinned + self._host_bytes(estimate) if device.is_gpu else needed
        warnings = advice.warnings_for(recipe, self._corpus, self._samples, math.ceil(gpus / local))
        if not estimate.fits:
            warnings.append(
                f"A micro-batch of {estimate.micro_batch_size:,} needs {needed / 1e9:.0f} GB of "
                f"{device.memory / 1e9:.0f}, which leaves no margin. Set "
                "train.micro_batch_size=auto."
            )
        if steps is None:
            warnings.append(
                f"The length is in epochs. Add data.train=SHARDS or {option('samples', 'N')}."
            )
        return Plan(
            gpu=self.gpu,
            gpus=gpus,
            utilisation=utilisation,
            zero_stage=zero_stage(recipe, gpus),
            parameters=sum(parameter.numel() for parameter in objective.parameters()),
            flops_per_sample=flops,
            micro_batch_size=estimate.micro_batch_size,
            micro_batches=layout.passes,
            memory_gb=needed / 1e9,
            device_memory_gb=device.memory / 1e9,
            host_memory_gb=(local * host_bytes + self._checkpoint_bytes) / 1e9,
            pinned_memory_gb=local * pinned / 1e9,
            samples_per_s=rate,
            steps=steps,
            days=steps and steps * train.batch_size / rate / 86_400,
            read_mb_per_s=rate * self._stored_bytes / 1e6,
            decode_cores=rate / self._decode_rate,
            loader_workers=gpus * objective.context.workers,
            traffic_gb_per_s=self._sent_in_a_step(layout) * rate / train.batch_size / 1e9,
            warnings=warnings,
        )

    def _estimate(self, gpus: int, device: hardware.Device) -> memory.Estimate:
        tracer, size = self.tracer, self.recipe.train.micro_batch_size
        available = int(device.memory - device.reserved)
        sizer = memory.Sizer(
            tracer.objective,
            tracer.layers,
            self.recipe,
            gpus,
            self._on_gpu,
            available,
            tracer.measure,
        )
        return sizer.choose(self._full_size_flops[1]) if size == "auto" else sizer.estimate(size)

    @cached_property
    def _full_size_flops(self) -> tuple[float, float]:
        return self.tracer.flops_of_sample()

    @cached_property
    def _mean_flops(self) -> tuple[float, float]:
        """The FLOPs of a sample, averaged over a run whose first parts may have smaller images."""
        early = self.recipe.train.first_sizes or []
        shares = np.diff([0, *(end for end, _ in early), 1])
        counts = [*(self.tracer.flops_of_sample(side) for _, side in early), self._full_size_flops]
        forward, both = shares @ np.array(counts)
        return float(forward), float(both)

    @cached_property
    def _decode_rate(self) -> float:
        """The samples that one thread decodes in a second, as a loader worker would."""
        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        try:
            started = time.thread_time()
            self.tracer.stream.batch(np.arange(_TIMED_SAMPLES))
            return _TIMED_SAMPLES / max(time.thread_time() - started, 1e-3)
        finally:
            torch.set_num_threads(threads)

    def _host_bytes(self, estimate: memory.Estimate) -> float:
        workers = self.tracer.objective.context.workers * hardware.WORKER_HOST_BYTES
        return hardware.RANK_HOST_BYTES + workers + estimate.held.host * estimate.batch_bytes

    @cached_property
    def _checkpoint_bytes(self) -> int:
        """Rank 0 holds a copy of the weights and the optimiser's state while they are written."""
        weights, trained = memory.weight_bytes(self.tracer.objective)
        return weights + len(STATE_NAMES[self.recipe.optimizer.name]) * trained

    def _sent_in_a_step(self, layout: Layout) -> float:
        """In a ring, an all-gather sends a tensor's bytes once and an all-reduce twice."""
        weights, trained = memory.weight_bytes(self.tracer.objective)
        by_stage = (
            2 * trained,
            3 * trained,
            (2 * layout.passes + 1) * trained,
            layout.passes * (2 * weights + trained),
        )
        return by_stage[zero_stage(self.recipe, layout.world)] * (1 - 1 / layout.world)
