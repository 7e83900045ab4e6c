"""A transformer's first blocks, which do not train, so that their output can be kept and reused."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from itertools import takewhile
from typing import Any, Self

import torch
from torch import Tensor, nn

from vlp.models.image import kernels
from vlp.models.image.encoder import ImageEncoder
from vlp.models.io.weights import tensors_digest
from vlp.utils import host


class Reached(Exception):
    """A hook raises this to end a forward pass that has gone far enough."""


def _is_frozen(name: str, parameter: nn.Parameter) -> bool:
    return not parameter.requires_grad


@dataclass(frozen=True)
class LockedBlocks:
    """The stem of a tower with the first `count` of its `blocks`. At least one block follows."""

    tower: nn.Module
    blocks: list[nn.Module]
    count: int

    @classmethod
    def of(
        cls,
        tower: nn.Module,
        blocks: list[nn.Module],
        is_fixed: Callable[[str, nn.Parameter], bool] = _is_frozen,
    ) -> Self | None:
        """Find the blocks up to which every parameter `is_fixed`, or None if there are none."""
        fixed = {p for _, p in takewhile(lambda pair: is_fixed(*pair), tower.named_parameters())}
        count = len([*takewhile(lambda block: fixed.issuperset(block.parameters()), blocks[:-1])])
        return cls(tower, blocks, count) if count else None

    def digest(self, described: str) -> str:
        """Return a hash of these layers' weights, which no training of later ones changes."""
        later = set(self.blocks[self.count].parameters())
        weights = takewhile(lambda pair: pair[1] not in later, self.tower.named_parameters())
        return tensors_digest(dict(weights), f"{described} after {self.count} blocks")

    def output(self, run: Callable[[], object]) -> Any:
        """Call `run`, which runs the tower, and end it at the last locked block's output."""
        outputs = []

        def stop(_: nn.Module, __: Any, output: Any) -> None:
            outputs.append(output)
            raise Reached

        last = self.blocks[self.count - 1]
        with self._predicting(), last.register_forward_hook(stop), suppress(Reached):
            run()
        return outputs[0]

    @contextmanager
    def giving(self, tokens: Tensor) -> Iterator[None]:
        """Let the locked blocks give these (batch, tokens, width), whatever the tower's input."""
        with ExitStack() as stack:
            for block in self.blocks[: self.count]:
                stack.enter_context(host.replaced(block, "forward", lambda *_, **__: tokens))
            yield

    def can_replay(self, live: Callable[[], Tensor], replay: Callable[[Tensor], Tensor]) -> bool:
        """Whether `replay`, given the locked blocks' output, computes what `live` does.

        It does not where a block hands more than its tokens to the next, as in T5.
        """
        tokens = self.output(live)
        with self._predicting(), suppress(RuntimeError, ValueError, TypeError, IndexError):
            is_plain = isinstance(tokens, Tensor) and tokens.ndim == 3
            return is_plain and torch.allclose(replay(tokens), live(), 1e-3, 1e-4)
        return False

    @contextmanager
    def _predicting(self) -> Iterator[None]:
        with ExitStack() as stack, torch.no_grad():
            for module in self.tower.modules():
                stack.enter_context(host.replaced(module, "training", False))
            yield


@dataclass(frozen=True)
class LockedImageBlocks:
    """The locked blocks of an image encoder. Their tokens go in and out as one row for an image."""

    encoder: ImageEncoder
    locked: LockedBlocks
    token_width: int

    @classmethod
    def of(
        cls, encoder: ImageEncoder, is_fixed: Callable[[str, nn.Parameter], bool] = _is_frozen
    ) -> Self | None:
        """Find an encoder's locked blocks, or None if it has none whose output can be reused."""
        trunk = encoder.tower.trunk()
        if not (locked := trunk and LockedBlocks.of(encoder, trunk.blocks, is_fixed)):
            return None
        blocks = cls(encoder, locked, encoder.patch_width)
        white = blocks.blank() + 255
        works = locked.can_replay(lambda: encoder(white), lambda x: blocks.rest(x.flatten(1)))
        return blocks if works else None

    def digest(self) -> str:
        """Return a hash of all that decides the tokens, beside the pixels."""
        return self.locked.digest(self.encoder.spec.model_dump_json())

    def blank(self) -> Tensor:
        """Return a batch of one black image, on the encoder's device."""
        size, device = self.encoder.spec.size, next(self.encoder.buffers()).device
        return torch.zeros(1, size, size, 3, dtype=torch.uint8, device=device)

    def tokens(self, images: Tensor) -> Tensor:
        """Map uint8 images to the (batch, tokens x width) that enter the first later block."""

        def of(part: Tensor) -> Tensor:
            return self.locked.output(lambda: self.encoder(part)).flatten(1)

        with kernels.fastest_linear(images.device):
            return torch.cat([*map(of, images.split(self.encoder.inference_batch(images)))])

    def rest(self, tokens: Tensor, encode: Callable[[Tensor], Tensor] | None = None) -> Tensor:
        """Map those rows to pooled features, by the encoder or by one of its methods."""
        with self.locked.giving(tokens.unflatten(1, (-1, self.token_width))):
            return (encode or self.encoder)(self.blank())
