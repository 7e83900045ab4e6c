"""Read other features than a tower's pooled ones, such as a token or the last few blocks."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vlp.errors import InputError, option
from vlp.models.image.encoder import ImageEncoder
from vlp.models.image.towers.base import Trunk


@dataclass(frozen=True)
class Readout:
    """A choice of features. Several `blocks` are concatenated, each after the tower's last norm."""

    kind: Literal["pooled", "class", "mean", "class+mean", "patches"] = "pooled"
    blocks: int = 1

    def __str__(self) -> str:
        return self.kind + (f" of {self.blocks} blocks" if self.blocks > 1 else "")

    def check(self, encoder: ImageEncoder, name: str) -> None:
        """Refuse a tower that does not have these features."""
        trunk = encoder.tower.trunk()
        if "class" in self.kind and not (trunk and trunk.prefix):
            raise InputError(f"{name} has no class token. Use {option('features', 'mean')}.")
        if self.blocks > 1 and trunk is None:
            raise InputError(f"{name} is no plain transformer. Leave out {option('last_blocks')}.")
        if trunk and self.blocks > len(trunk.blocks):
            raise InputError(
                f"{name} has {len(trunk.blocks)} blocks. Lower {option('last_blocks')}."
            )

    def __call__(self, encoder: ImageEncoder, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return these features, and also the pooled ones, which cost nothing more."""
        if self.kind == "pooled":
            pooled = encoder.infer(images)
            return pooled, pooled
        trunk = encoder.tower.trunk()
        if trunk is None or (self.blocks == 1 and "class" not in self.kind):
            pooled, patches = encoder.encode(images)
            firsts = []
            layers = [patches]
        else:
            with outputs_of(trunk.blocks[-self.blocks :]) as outputs:
                pooled = encoder(images)
            tokens = [trunk.norm(each) for each in outputs]
            firsts = [each[:, 0] for each in tokens]
            layers = [each[:, trunk.prefix :] for each in tokens]
        match self.kind:
            case "class":
                parts = firsts
            case "mean":
                parts = [each.mean(1) for each in layers]
            case "class+mean":  # As in DINO's probe, the mean is the last block's alone.
                parts = [*firsts, layers[-1].mean(1)]
            case "patches":
                parts = layers
        return torch.cat(parts, -1), pooled


POOLED = Readout()


def first_of(output: Any) -> Tensor:
    """Return a module's output, or its first item where that is a tuple."""
    return output[0] if isinstance(output, tuple) else output


@contextmanager
def outputs_of(modules: list[nn.Module]) -> Iterator[list[Tensor]]:
    """Collect the outputs of these modules inside the block, in the order in which they run."""
    outputs: list[Tensor] = []
    with ExitStack() as stack:
        for module in modules:
            hook = module.register_forward_hook(lambda _, __, out: outputs.append(first_of(out)))
            stack.enter_context(hook)
        yield outputs


def maskclip_features(encoder: ImageEncoder, images: Tensor) -> Tensor:
    """Return MaskCLIP's (batch, cells, width) features, which lie in the pooled ones' space.

    From the last block on, each patch is an image that holds nothing else. Attention among equal
    tokens returns their value, so this skips the token mixing and keeps all the rest.
    """
    trunk = encoder.tower.trunk()
    if trunk is None:
        patches = encoder.encode(images).patches
        return encoder.tower.pool_each(patches.flatten(0, 1)).unflatten(0, patches.shape[:2])

    def alone(_: nn.Module, arguments: tuple) -> tuple:
        return arguments[0][:, trunk.prefix :].flatten(0, 1)[:, None], *arguments[1:]

    def with_prefix(_: nn.Module, __: Any, output: Any) -> Any:
        tokens = first_of(output).repeat(1, trunk.prefix + 1, 1)
        return (tokens, *output[1:]) if isinstance(output, tuple) else tokens

    last = trunk.blocks[-1]
    with last.register_forward_pre_hook(alone), last.register_forward_hook(with_prefix):
        return encoder(images).unflatten(0, (len(images), -1))


@contextmanager
def last_keys(trunk: Trunk) -> Iterator[list[Tensor]]:
    """Collect the last block's attention keys of each pass, with the width as their last axis."""
    keys: list[Tensor] = []
    for name, layer in trunk.blocks[-1].named_modules():
        if hasattr(layer, "in_proj_weight"):

            def project(attention: Any, arguments: tuple) -> None:
                fused = F.linear(arguments[0], attention.in_proj_weight, attention.in_proj_bias)
                keys.append(fused.chunk(3, -1)[1])

            hook = layer.register_forward_pre_hook(project)
        elif name.endswith("qkv"):
            hook = layer.register_forward_hook(lambda _, __, y: keys.append(y.chunk(3, -1)[1]))
        elif name.endswith(("k_proj", ".key")):
            hook = layer.register_forward_hook(lambda _, __, y: keys.append(y))
        else:
            continue
        with hook:
            yield keys
        return
    raise InputError(
        f"The tower's attention has no keys that vlp can find. Drop {option('key_smoothing')}."
    )
