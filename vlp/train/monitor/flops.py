"""Count the operations of matrix products, convolutions and attention, and a device's peak."""

import math
import re
import time
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

from vlp.data.stream import Stream
from vlp.errors import first_line
from vlp.models.image import kernels
from vlp.objectives.base import Objective
from vlp.train.recipe import Recipe
from vlp.train.step.layout_invariance import LayoutInvariantLayers
from vlp.train.step.trial import PROBE_SAMPLES, trial_pass
from vlp.utils import console, devices

_aten = torch.ops.aten
# Dense 16-bit TFLOP/s, as NVIDIA gives them. The first name that matches counts.
PEAK_TFLOPS = {
    "H100 NVL": 835, "H100 PCIe": 756, "H100": 989, "H200 NVL": 835, "H200": 989, "A100": 312,
}  # fmt: skip
ASSUMED_UTILISATION = 0.3
"""For estimates. The best public figure for a ViT on an H100 is 29%, in NVIDIA's NeMo docs."""


def _attention(query: Any, key: Any, *_: Any, **__: Any) -> int:
    return 4 * math.prod(query) * key[-2]


def _product_added(_: Any, left: Any, right: Any, *__: Any, **___: Any) -> int:
    return 2 * math.prod(left) * right[-1]


def _linear(x: Any, weight: Any, *_: Any, **__: Any) -> int:
    return 2 * math.prod(x) * weight[0]


def counter(recomputed: bool = True) -> FlopCounterMode:
    """Return torch's FLOP counter, extended by a CPU's attention and products made in place.

    Fused attention computes its scores again in the backward pass, and `recomputed` counts that.
    """

    def backward(_: Any, query: Any, key: Any, *__: Any, **___: Any) -> int:
        return _attention(query, key) * (5 if recomputed else 4) // 2

    fused = ("flash_attention_for_cpu", "flash_attention", "efficient_attention", "cudnn_attention")
    formulas: dict[Any, Any] = {
        getattr(_aten, f"_scaled_dot_product_{name}_backward"): backward for name in fused
    }
    formulas[_aten._scaled_dot_product_flash_attention_for_cpu] = _attention
    formulas[_aten.addmm_] = _product_added
    if kernels.has_onednn():
        formulas[torch.ops.mkldnn._linear_pointwise] = _linear
    return FlopCounterMode(display=False, custom_mapping=formulas)


def matmul_rate(device: torch.device, dtype: torch.dtype, side: int, turns: int = 3) -> float:
    """Measure the FLOP/s of the fastest of a few square products, on the fastest library."""
    square = torch.full((side, side), 0.5).triu_().to(device, dtype)
    times = []
    products: list[Callable[[Tensor, Tensor], Tensor]] = [torch.mm]
    if device.type == "cpu" and dtype == torch.float32 and kernels.has_onednn():
        products.append(kernels.product)
    for product in products * (turns + 1):
        started = time.perf_counter()
        product(square, square)[0, 0].item()
        times.append(time.perf_counter() - started)
    return 2 * side**3 / min(times)


@cache
def peak(device: torch.device, precision: str) -> float:
    """Return a device's peak FLOP/s: the maker's figure for a known GPU, or else a timed one."""
    if device.type != "cuda":
        is_narrow = precision == "bf16" and devices.has_bf16(device)
        return matmul_rate(device, torch.bfloat16 if is_narrow else torch.float32, 1024)
    name = torch.cuda.get_device_name(device)
    known = next(
        (tera for part, tera in PEAK_TFLOPS.items() if re.search(rf"{part}\b", name)), None
    )
    if known and precision != "fp32":
        return known * 1e12
    return matmul_rate(device, torch.float32 if precision == "fp32" else torch.float16, 8192)


class Utilisation:
    """The FLOPs of a sample and the device's peak, from which the log's `mfu` follows.

    It counts one pass forward and back, with nothing computed twice. So make it before activations
    are checkpointed, and before the engine has split the weights.
    """

    def __init__(
        self, objective: Objective, layers: LayoutInvariantLayers, stream: Stream, recipe: Recipe
    ) -> None:
        self.device = objective.context.device
        given = recipe.engine.peak_tflops
        self.peak = given * 1e12 if given else peak(self.device, recipe.engine.precision)
        self._stream = stream
        self._by_size = {}
        try:
            for start in (0, *(end for end, _ in stream.first_sizes)):
                self._by_size[stream.size_at(start)] = self._count(objective, layers, start)
        except Exception as error:  # A user's objective need not be able to run outside a step.
            console.warn(
                f"A trial pass of the objective failed: {first_line(error)}. "
                f"If its real steps work, the log only lacks mfu."
            )

    def flops_at(self, position: int) -> float:
        """Return the FLOPs of the sample at a position, or 0 where they are unknown."""
        return self._by_size.get(self._stream.size_at(position), 0.0)

    def _count(self, objective: Objective, layers: LayoutInvariantLayers, start: int) -> float:
        batch = self._stream.batch(start + np.arange(PROBE_SAMPLES)).to(self.device)
        with counter(recomputed=False) as counted:
            trial_pass(objective, layers, batch)
        return counted.get_total_flops() / PROBE_SAMPLES
