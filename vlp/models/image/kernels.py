"""Faster kernels for a tower's layers, which change the rounding and nothing else."""

import platform
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.overrides import TorchFunctionMode

from vlp.models.image import short_attention
from vlp.utils import devices

Tuning = Callable[[Callable[..., Any]], Callable[..., Any]]
"""A map from a function to a faster one with the same result, such as `torch.compile`."""

_BEFORE_ATTENTION = ("qkv", "q_proj", "k_proj", "v_proj", "query", "key", "value")


@dataclass(frozen=True)
class Tuner:
    """What a run offers to each module that has a method `tune_kernels(tuner)`."""

    device: torch.device
    compile: Tuning | None = None
    """The compiler for a function. It is None where the run is not compiled."""
    compile_block: Tuning | None = None
    """The compiler for a block that activation checkpointing may run a second time."""


def has_onednn() -> bool:
    """Whether torch has oneDNN's linear kernel on this processor."""
    is_x86 = platform.machine().lower() in ("x86_64", "amd64")
    return is_x86 and hasattr(torch.ops.mkldnn, "_linear_pointwise")


def _is_amd() -> bool:
    return "AuthenticAMD" in devices.cpu_description()


@cache
def blas_lags() -> bool:
    """Whether this is an AMD processor with AVX-512, which torch's Intel BLAS leaves unused."""
    return _is_amd() and has_onednn() and torch.backends.cpu.get_cpu_capability() == "AVX512"


def on_onednn(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a function so that its fp32 linear layers and attention run on a CPU's best kernels."""

    def rerouted(*arguments: Any, **options: Any) -> Any:
        with _LinearOnOneDnn():
            return function(*arguments, **options)

    return rerouted


def fastest_linear(device: torch.device) -> AbstractContextManager[object]:
    """Return a context in which this thread's linear layers run on the device's fastest kernel."""
    return _LinearOnOneDnn() if device.type == "cpu" and has_onednn() else nullcontext()


class ClassTokenOnly(TorchFunctionMode):
    """A context in which a ViT block's layers after attention compute the class token alone.

    Their one row is broadcast into the residual stream, so the block's other tokens are wrong and
    must not be read. The block itself is not changed, so other threads can go on using it.
    """

    def __init__(self, block: nn.Module) -> None:
        super().__init__()
        self._weights = {
            id(layer.weight)
            for name, layer in block.named_modules()
            if isinstance(layer, nn.Linear) and not name.endswith(_BEFORE_ATTENTION)
        }

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is F.linear and len(args) > 1 and id(args[1]) in self._weights:
            args = args[0][:, :1].contiguous(), *args[1:]
        return function(*args, **(kwargs or {}))


class _LinearOnOneDnn(TorchFunctionMode):
    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is F.linear and len(args) == 3 and _suits(*args[:2]):
            return _Linear.apply(*args)
        if function is F.scaled_dot_product_attention:
            return short_attention.attend(*args, **(kwargs or {}))
        return function(*args, **(kwargs or {}))


def _suits(x: Tensor, weight: Tensor) -> bool:
    in_fp32 = x.dtype == weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    return in_fp32 and x.is_cpu and x.ndim > 1 and x.numel() > 0


def product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute `x @ weight.T + bias` on oneDNN."""
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


def _input_gradient(upstream: Tensor, weight: Tensor) -> Tensor:
    """Compute the input's gradient. On Intel's own processors, its BLAS is faster at this one."""
    return product(upstream, weight.T) if _is_amd() else upstream @ weight


def _weight_gradient(upstream: Tensor, x: Tensor) -> Tensor:
    """Compute the weight's gradient. Both libraries are faster with the narrow side on the left."""
    if upstream.shape[1] > x.shape[1]:
        return _weight_gradient(x, upstream).T.contiguous()
    # oneDNN needs a transpose, which pays only where BLAS lags.
    return product(upstream.T, x.T) if blas_lags() else upstream.T @ x


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        return product(x, weight, bias)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        for_x, for_weight, for_bias = ctx.needs_input_grad
        rows = upstream.flatten(0, -2)
        return (
            _input_gradient(upstream, weight) if for_x else None,
            _weight_gradient(rows, x.flatten(0, -2)) if for_weight else None,
            rows.sum(0) if for_bias else None,
        )


def tune_each(modules: Iterable[nn.Module], tuning: Tuning) -> None:
    """Replace the `forward` of each module by its tuned form.

    Tuned one by one, equal blocks compile once, hooks still fire, and recomputation is tuned too.
    """
    for module in modules:
        module.forward = tuning(module.forward)
