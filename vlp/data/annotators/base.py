"""What the stream asks of an annotator."""

from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import numpy as np
from torch import Tensor

from vlp.data.images.colour import Colour
from vlp.data.order import Integers
from vlp.data.shards.sample import Sample

T = TypeVar("T")


@dataclass
class Collated:
    """An annotator's batch: its pixels and its targets."""

    pixels: Tensor  # (batch, size, size, 3) uint8
    targets: dict[str, Tensor] = field(default_factory=dict)
    cut: int = 0  # The number of texts that lost tokens to a length limit.


class Annotator(Generic[T]):
    """The base class of what turns stored samples into pixels and targets together.

    It runs in the loader's workers, and must take all randomness from the `draws` numbers that each
    sample is given.
    """

    draws: int
    colour: Colour  # It is applied later, on the device.

    def sample(self, stored: Sample, draws: np.ndarray) -> T:
        """Decode and augment one sample. Raises `BadSample` if it must be replaced."""
        raise NotImplementedError

    def partners(self, positions: Integers, lanes: int) -> Integers | None:
        """Return the position of a second sample for each one, or None if none is needed."""
        return None

    def collate(self, samples: list[T], partners: list[T], positions: Integers) -> Collated:
        """Join samples, with their partners if they have any, into a batch."""
        raise NotImplementedError


def source_of(stored: Sample) -> Any:
    """Return the image's name before the build, for messages."""
    return stored.metadata().get("source", stored.key)
