"""The order of a run whose shards were changed on purpose, after it had begun."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from vlp.data.order import Integers, Mixture
from vlp.utils import rng

LEFT_OUT = -1


@dataclass(frozen=True)
class Places:
    """The places that a run's order draws from. A shard that was left out keeps its place."""

    sizes: list[list[int]]
    """For each source, the samples of each place."""
    shards: list[int]
    """For each place, the number of its shard among those in use, or `LEFT_OUT`."""
    first_position: int = 0
    """The position at which this order's first epoch began."""


class ChangedOrder(Mixture):
    """A mixture over `places`, in which the samples of a left-out shard have stand-ins.

    Every other sample stays at its position, so an epoch that is under way goes on.
    """

    def __init__(
        self, places: Places, sizes: Sequence[Sequence[int]], seed: int, *settings: Any
    ) -> None:
        super().__init__(sizes, seed, *settings)
        self._stream = rng.key(seed, "stand-in")
        self._first_position = places.first_position
        self._shards = np.array(places.shards)
        self._sizes = np.concatenate(places.sizes).astype(np.int64)
        self._is_usable = (self._shards != LEFT_OUT) & (self._sizes > 0)

    def batch(self, step: int, size: int, part: slice = slice(None)) -> Integers:
        """Return a step's positions. Those of earlier steps serve only trial passes."""
        skipped = self._first_position // size if step * size >= self._first_position else 0
        return super().batch(step - skipped, size, part) + skipped * size

    def locate(self, positions: Integers) -> tuple[Integers, Integers]:
        """Return the shard in use, and the row in it, of each position."""
        own = self._own(positions)
        places, rows = super().locate(own)
        for index in np.flatnonzero(~self._is_usable[places]):
            # The shards of the same window are on this machine already.
            near = [each for each in super().shards_near(own[[index]]) if self._is_usable[each]]
            choices = near or np.flatnonzero(self._is_usable).tolist()
            ends = self._sizes[choices].cumsum()
            drawn = int(rng.uniform(self._stream, own[[index]])[0, 0] * ends[-1])
            chosen = ends.searchsorted(drawn, side="right")
            places[index], rows[index] = choices[chosen], ends[chosen] - drawn - 1
        return self._shards[places], rows

    def shards_near(self, positions: Integers) -> list[int]:
        """Return the shards in use of the shuffle windows that hold these positions."""
        near = self._shards[super().shards_near(self._own(positions))]
        return near[near != LEFT_OUT].tolist()

    def _own(self, positions: Integers) -> Integers:
        return positions - self._first_position * (positions >= self._first_position)
