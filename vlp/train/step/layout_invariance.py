"""Make BatchNorm and three kinds of dropout independent of how a batch is split over ranks."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from vlp import distributed
from vlp.data.order import Integers
from vlp.errors import InputError
from vlp.models.heads.adapter import SampleDropout
from vlp.utils import devices, rng
from vlp.utils.arithmetic import ceil_div


def _take_over(layer: nn.Module, forward: Callable[[Tensor], Any]) -> None:
    # Compiled, it would be specialised to one step's positions.
    layer.forward = torch.compiler.disable(forward)


class LayoutInvariantLayers:
    """Replacements for the `forward` of a module's random and batch-dependent layers.

    Random layers draw from each sample's position in the stream, and BatchNorm takes its statistics
    over all ranks.
    """

    def __init__(self, module: nn.Module, seed: int) -> None:
        self.seed = seed
        self.positions: Integers = np.zeros(0, np.int64)
        self.tracks_statistics = False
        self.synchronises = True
        self.saw_part_of_batch = False  # whether a BatchNorm has run outside `batch_loss`
        self.batch_norms: list[nn.Module] = []
        for name, layer in module.named_modules():
            if isinstance(layer, _BatchNorm) and layer.training:
                self.batch_norms.append(layer)
                _take_over(layer, partial(self._batch_norm, layer))
            elif isinstance(layer, SampleDropout):
                _take_over(layer, partial(self._dropout, layer, rng.key(seed, "dropout", name)))
            elif type(layer).__name__.endswith("DropPath"):  # timm's, and transformers' copies
                stream = rng.key(seed, "drop path", name)
                _take_over(layer, partial(self._drop_path, layer, stream))
            elif type(layer).__name__.startswith("PatchDropout"):  # open_clip's and timm's
                stream = rng.key(seed, "drop patches", name)
                _take_over(layer, partial(self._drop_patches, layer, stream))

    def running_statistics(self) -> list[Tensor]:
        """Return BatchNorm's buffers, which a skipped step must put back."""
        return [buffer for layer in self.batch_norms for buffer in layer.buffers(recurse=False)]

    @contextmanager
    def forward_pass(self, positions: Integers, final: bool) -> Iterator[None]:
        """Mark a pass over the samples at these positions.

        Only the `final` pass over a batch moves running statistics. The positions stay set
        afterwards, for activations that the backward pass computes again.
        """
        self.positions, self.tracks_statistics = positions, final
        # Element-wise dropout then repeats on a replay and after a resume.
        devices.seed_generators(rng.key(self.seed, "dropout", int(positions[0])))
        try:
            yield
        finally:
            self.tracks_statistics = False

    @contextmanager
    def on_global_batch(self) -> Iterator[None]:
        """Turn BatchNorm's collectives off, for layers that see the gathered features."""
        self.synchronises = False
        try:
            yield
        finally:
            self.synchronises = True

    def _dropout(self, layer: SampleDropout, stream: int, x: Tensor) -> Tensor:
        if not (layer.training and (dropped := round(256 * layer.p))):
            return x
        kept = rng.octets(stream, self.positions, x.shape[1]) >= dropped
        return x * devices.to_device_async(kept, x.device) * (256 / (256 - dropped))

    def _drop_path(self, layer: Any, stream: int, x: Tensor) -> Tensor:
        if not (layer.training and layer.drop_prob):
            return x
        keep = 1 - layer.drop_prob
        # Several views of the batch, one after the other, each get draws of their own.
        views = ceil_div(len(x), len(self.positions))
        stream = rng.key(stream, x.shape[1])  # So do crops of another size.
        kept = rng.uniform(stream, self.positions, views).T.reshape(-1)[: len(x)] < keep
        scale = 1 / keep if keep and getattr(layer, "scale_by_keep", True) else 1.0
        factors = devices.to_device_async(torch.from_numpy(kept * scale).to(x.dtype), x.device)
        return x * factors.view(-1, *[1] * (x.ndim - 1))

    def _drop_patches(self, layer: Any, stream: int, x: Tensor) -> Any:
        kept = None
        if layer.training and layer.prob:
            prefix = int(
                getattr(layer, "num_prefix_tokens", getattr(layer, "exclude_first_token", 0))
            )
            patches, views = x.shape[1] - prefix, ceil_div(len(x), len(self.positions))
            noise = rng.uniform(stream, self.positions, views * patches)
            noise = noise.reshape(-1, views, patches).swapaxes(0, 1).reshape(-1, patches)[: len(x)]
            chosen = np.sort(noise.argsort(1)[:, : max(1, int(patches * (1 - layer.prob)))])
            kept = devices.to_device_async(chosen, x.device)
            x = torch.cat([x[:, :prefix], x[:, prefix:].take_along_dim(kept[..., None], 1)], 1)
        return (x, kept) if type(layer).__name__.endswith("WithIndices") else x

    def _batch_norm(self, layer: Any, x: Tensor) -> Tensor:
        if not layer.training and layer.track_running_stats:
            y = F.batch_norm(
                x, layer.running_mean, layer.running_var, layer.weight, layer.bias, eps=layer.eps
            )
        else:
            running, momentum = (layer.running_mean, layer.running_var), 0.0
            self.saw_part_of_batch |= self.synchronises
            if self.tracks_statistics and layer.track_running_stats:
                layer.num_batches_tracked += 1
                momentum = layer.momentum or 1 / layer.num_batches_tracked.item()
            if distributed.world() > 1 and self.synchronises:
                y = _SyncBatchNorm.apply(x, layer.weight, layer.bias, *running, momentum, layer.eps)
            elif x.numel() == x.shape[1]:
                raise InputError(
                    "BatchNorm got one value for each channel, which has no variance. Raise "
                    "train.micro_batch_size."
                )
            else:
                y = F.batch_norm(x, *running, layer.weight, layer.bias, True, momentum, layer.eps)
        # timm's BatchNormAct2d carries its dropout and activation.
        return layer.act(layer.drop(y)) if hasattr(layer, "act") else y


class _SyncBatchNorm(torch.autograd.Function):
    """BatchNorm over all ranks, with one collective each way. torch's refuses CPU tensors."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        momentum: float,
        eps: float,
    ) -> Tensor:
        channels = x.shape[1]
        mean, variance = (
            t.double() for t in torch.batch_norm_update_stats(x.float(), None, None, 0.0)
        )
        sums = torch.cat([mean, variance + mean**2, mean.new_ones(1)]) * (x.numel() // channels)
        first, second, count = distributed.all_reduce_sum(sums).split(channels)
        mean = (first / count).float()
        variance = (second / count - (first / count) ** 2).clamp_min(0).float()
        count = count.float()
        if running_mean is not None and running_var is not None:
            running_mean.lerp_(mean, momentum)
            running_var.lerp_(variance * count / (count - 1).clamp_min(1), momentum)
        ctx.save_for_backward(x, weight, mean, variance, count)
        ctx.eps, ctx.has_bias = eps, bias is not None
        return F.batch_norm(x, mean, variance, weight, bias, eps=eps)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, mean, variance, count = ctx.saved_tensors
        gain = torch.ones_like(mean) if weight is None else weight
        inverse_std = (variance + ctx.eps).rsqrt()
        # The gradient with the statistics held fixed, then the two terms that flow through them.
        dx, d_weight, d_bias = torch.ops.aten.native_batch_norm_backward(
            dy, x, gain, mean, variance, mean, inverse_std, False, ctx.eps, [True] * 3
        )
        along, offset = (
            (distributed.all_reduce_sum(torch.stack([d_weight, d_bias])) / count)
            * gain
            * inverse_std
        )
        slope, shape = along * inverse_std, (1, -1, *[1] * (x.ndim - 2))
        dx.addcmul_(x, slope.view(shape), value=-1).add_((slope * mean - offset).view(shape))
        d_weight, d_bias = (
            (None if weight is None else d_weight),
            (d_bias if ctx.has_bias else None),
        )
        return dx, d_weight, d_bias, None, None, None, None
