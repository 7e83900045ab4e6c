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
    pixels: Tensor  # (batch, size, size, 3) uint8
    targets: dict[str, Tensor] = field(default_factory=dict)
    cut: int = 0  # texts that lost tokens to a length limit


class Annotator(Generic[T]):
    """It runs in the loader's workers, and its only chance is the numbers that it is given."""

    draws: int
    colour: Colour  # changed later, on the device

    def sample(self, stored: Sample, draws: np.ndarray) -> T:
        """Raises Unusable for a sample that must be replaced."""
        raise NotImplementedError

    def partners(self, positions: Integers, lanes: int) -> Integers | None:
        """The position of another sample that each one needs."""
        return None

    def collate(self, samples: list[T], partners: list[T], positions: Integers) -> Collated:
        raise NotImplementedError


def source_of(stored: Sample) -> Any:
    """For messages: the image's name before the build."""
    return stored.metadata().get("source", stored.key)
