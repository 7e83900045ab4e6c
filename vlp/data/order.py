"""Which sample stands at each position of the stream: a pure function of the seed.

An epoch lays the shards end to end in a random order and cuts that line into `lanes` equal
stretches. Positions take turns among the lanes. Each lane is shuffled within windows of a few
shards, so a reader that keeps to one lane needs few shards at a time, and needs each once.
"""

from bisect import bisect_left
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from vlp.utils import rng
from vlp.utils.arithmetic import ceil_div

Integers = NDArray[np.int64]

_MIN_SHARDS_PER_LANE = 8
_CYCLE = 100_000  # Each source takes its share of every so many positions.


class Order:
    """The order of one source, whose shards hold `sizes` samples."""

    def __init__(self, sizes: ArrayLike, seed: int, lanes: int, open_shards: int) -> None:
        self.sizes = np.asarray(sizes, dtype=np.int64)
        self.samples = int(self.sizes.sum())
        self.seed = seed
        shards = int(np.count_nonzero(self.sizes))
        self.lanes = max(1, min(lanes, shards // _MIN_SHARDS_PER_LANE))
        widest = max(2, open_shards // self.lanes) * ceil_div(self.samples, shards)
        lane_length = ceil_div(self.samples, self.lanes)
        # Windows of one size, so that a lane does not end on a sliver of a single shard.
        self.window = ceil_div(lane_length, ceil_div(lane_length, widest))
        size, extra = divmod(self.samples, self.lanes)
        self._lane_lengths = size + (np.arange(self.lanes) < extra)
        self._lines: dict[int, tuple[Integers, Integers]] = {}
        self._shuffles: dict[tuple[int, int], Integers] = {}

    def lane(self, positions: Integers) -> Integers:
        """Return the lane of each position."""
        return positions % self.samples % self.lanes

    def depths(self, position: int) -> Integers:
        """Return how many samples each lane has given before this position, over all epochs."""
        epoch, place = divmod(position, self.samples)
        rounds, turn = divmod(place, self.lanes)
        return epoch * self._lane_lengths + rounds + (np.arange(self.lanes) < turn)

    def positions(self, lanes: Integers, depths: Integers) -> Integers:
        """Return the position at which each of these lanes gives its sample of that depth."""
        epochs, rounds = np.divmod(depths, self._lane_lengths[lanes])
        return epochs * self.samples + rounds * self.lanes + lanes

    def locate(self, positions: Integers) -> tuple[Integers, Integers]:
        """Return the shard, and the row in it, of each position."""
        shards, rows = np.empty_like(positions), np.empty_like(positions)
        for chosen, epoch, start, length, offsets in self._windows(positions):
            line, ends = self._line(epoch)
            places = start + self._shuffle(epoch, start, length)[offsets]
            slots = np.searchsorted(ends, places, side="right")
            shards[chosen] = line[slots]
            rows[chosen] = places - (ends[slots] - self.sizes[line[slots]])
        return shards, rows

    def shards_near(self, positions: Integers) -> list[int]:
        """Return the shards of the shuffle windows that hold these positions."""
        shards: list[int] = []
        for _, epoch, start, length, _ in self._windows(positions):
            line, ends = self._line(epoch)
            first, last = np.searchsorted(ends, [start, start + length - 1], side="right")
            shards += line[first : last + 1].tolist()
        return shards

    def _windows(self, positions: Integers) -> Iterator[tuple[Integers, int, int, int, Integers]]:
        """Yield each window's indices into `positions`, its epoch, start, length and offsets."""
        epochs, places = np.divmod(positions, self.samples)
        depths, lanes = np.divmod(places, self.lanes)
        windows, offsets = np.divmod(depths, self.window)
        size, extra = divmod(self.samples, self.lanes)
        starts = lanes * size + np.minimum(lanes, extra) + windows * self.window
        lengths = np.minimum(self.window, size + (lanes < extra) - windows * self.window)
        names = epochs * self.samples + starts
        for name in np.unique(names):
            chosen = np.flatnonzero(names == name)
            one = chosen[0]
            yield chosen, int(epochs[one]), int(starts[one]), int(lengths[one]), offsets[chosen]

    def _line(self, epoch: int) -> tuple[Integers, Integers]:
        """Return the epoch's shards in order, and the place at which each ends."""
        if epoch not in self._lines:
            line = rng.permutation(rng.key(self.seed, "shards", epoch), len(self.sizes))
            self._lines = dict(list(self._lines.items())[-1:])
            self._lines[epoch] = line, np.cumsum(self.sizes[line])
        return self._lines[epoch]

    def _shuffle(self, epoch: int, start: int, length: int) -> Integers:
        if (epoch, start) not in self._shuffles:
            if len(self._shuffles) >= 2 * self.lanes:
                del self._shuffles[next(iter(self._shuffles))]
            stream = rng.key(self.seed, "window", epoch, start)
            self._shuffles[epoch, start] = rng.permutation(stream, length)
        return self._shuffles[epoch, start]


class Mixture:
    """The order of several sources, which take turns in proportion to their weights.

    Each source goes through its own epochs.
    """

    def __init__(
        self,
        sizes: Sequence[Sequence[int]],
        seed: int,
        weights: Sequence[float] = (1.0,),
        lanes: int = 8,
        open_shards: int = 64,
    ) -> None:
        self.orders = [
            Order(source, rng.key(seed, "source", index), lanes, open_shards)
            for index, source in enumerate(sizes)
        ]
        self._first_shard = np.cumsum([0, *map(len, sizes)])
        shares = np.asarray(weights) / sum(weights)
        quotas = np.maximum(1, np.rint(shares * _CYCLE)).astype(np.int64)
        self._quotas = quotas // np.gcd.reduce(quotas)
        # Spread each source's turns evenly over the cycle.
        turns = np.concatenate([np.arange(quota) for quota in self._quotas])
        sources = np.repeat(np.arange(len(sizes)), self._quotas)
        cycle = np.argsort((turns + 0.5) / self._quotas[sources], kind="stable")
        self._sources = sources[cycle]
        self._turns = turns[cycle]
        self._slots = [np.flatnonzero(self._sources == index) for index in range(len(sizes))]
        # The lanes of all sources are numbered end to end. A batch is sorted by their groups,
        # and lanes at the same fraction of their sources share a group.
        self._first_lane = np.cumsum([0, *(order.lanes for order in self.orders)])
        fractions = [(np.arange(order.lanes) + 0.5) / order.lanes for order in self.orders]
        self._groups = np.unique(np.concatenate(fractions), return_inverse=True)[1]

    def batch(self, step: int, size: int, part: slice = slice(None)) -> Integers:
        """Return a 0-based step's positions, sorted by lane so that a rank reads few lanes.

        `part` is a run of consecutive rows. Only those are worked out, so the cost does not grow
        with the global batch.
        """
        span = range(step * size, (step + 1) * size)
        rows = range(size)[part]
        if rows.step != 1:
            raise ValueError(f"part must be consecutive rows, not {part}")
        first = self._depths_at_row(span, rows.start)
        counts = self._depths_at_row(span, rows.start + len(rows)) - first
        lanes = np.repeat(np.arange(len(counts)), counts)
        depths = np.arange(len(rows)) + (first - (np.cumsum(counts) - counts))[lanes]
        positions = self._positions(lanes, depths)
        return positions[np.lexsort((positions, self._groups[lanes]))]

    def locate(self, positions: Integers) -> tuple[Integers, Integers]:
        """Return the shard, counted through all sources, and the row of each position."""
        shards, rows = np.empty_like(positions), np.empty_like(positions)
        for first, order, chosen, in_source in self._split(positions):
            shards[chosen], rows[chosen] = order.locate(in_source)
            shards[chosen] += first
        return shards, rows

    def shards_near(self, positions: Integers) -> list[int]:
        """Return the shards of the shuffle windows that hold these positions."""
        return [
            first + shard
            for first, order, _, in_source in self._split(positions)
            for shard in order.shards_near(in_source)
        ]

    def _depths(self, position: int) -> Integers:
        """Return how many samples each lane of each source has given before this position."""
        cycle, slot = divmod(position, len(self._sources))
        return np.concatenate(
            [
                order.depths(cycle * len(slots) + int(slots.searchsorted(slot)))
                for order, slots in zip(self.orders, self._slots, strict=True)
            ]
        )

    def _depths_at_row(self, span: range, row: int) -> Integers:
        """Return each lane's depth after the first `row` rows of the sorted batch of `span`."""
        before = self._depths(span.start)
        after = self._depths(span.stop)
        ends = np.bincount(self._groups, after - before).cumsum()
        group = ends.searchsorted(row, side="right")
        depths = np.where(self._groups < group, after, before)
        remaining = row - int((depths - before).sum())
        tied = self._groups == group
        if not remaining or tied.sum() == 1:
            return depths + remaining * tied
        # The lanes of one group are merged by position, so find the position that ends the rows.
        wanted = before[tied].sum() + remaining
        end = span.start + bisect_left(span, wanted, key=lambda at: self._depths(at)[tied].sum())
        return np.where(tied, self._depths(end), depths)

    def _positions(self, lanes: Integers, depths: Integers) -> Integers:
        """Return the position at which each of these ascending lanes reaches that depth."""
        bounds = lanes.searchsorted(self._first_lane)
        positions = np.empty_like(depths)
        for index, (order, slots) in enumerate(zip(self.orders, self._slots, strict=True)):
            chosen = slice(bounds[index], bounds[index + 1])
            in_source = order.positions(lanes[chosen] - self._first_lane[index], depths[chosen])
            cycles, turns = np.divmod(in_source, len(slots))
            positions[chosen] = cycles * len(self._sources) + slots[turns]
        return positions

    def _split(self, positions: Integers) -> Iterator[tuple[int, Order, Integers, Integers]]:
        cycles, slots = np.divmod(positions, len(self._sources))
        for index, order in enumerate(self.orders):
            chosen = np.flatnonzero(self._sources[slots] == index)
            in_source = cycles[chosen] * self._quotas[index] + self._turns[slots[chosen]]
            yield int(self._first_shard[index]), order, chosen, in_source
