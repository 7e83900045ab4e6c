"""Group packed captions into a few buckets by length, so that attention needs few calls."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from vlp.utils import devices

MOST_BUCKETS = 4


@dataclass(frozen=True)
class LengthBuckets:
    """The mapping between packed tokens and the slots of padded buckets."""

    shapes: list[tuple[int, int]]  # Each is a bucket's count of captions and its length.
    token_of_slot: Tensor  # (slots,). Padding repeats the caption's last token.
    slot_of_token: Tensor  # (tokens,)

    @classmethod
    def of(cls, sizes: Sequence[int], device: torch.device) -> "LengthBuckets":
        """Plan the buckets on the CPU from the captions' lengths, without waiting for a GPU."""
        lengths = np.asarray(sizes)
        starts = lengths.cumsum() - lengths
        limits = bucket_lengths(lengths)
        bucket_of = np.searchsorted(limits, lengths)
        shapes, tokens, is_real = [], [], []
        for index, limit in enumerate(limits):
            members = np.flatnonzero(bucket_of == index)[:, None]
            places = np.arange(limit)
            shapes.append((len(members), limit))
            tokens.append((starts[members] + np.minimum(places, lengths[members] - 1)).ravel())
            is_real.append((places < lengths[members]).ravel())
        token_of_slot = np.concatenate(tokens)
        real_slots = np.flatnonzero(np.concatenate(is_real))
        slot_of_token = np.empty_like(real_slots)
        slot_of_token[token_of_slot[real_slots]] = real_slots
        return cls(
            shapes,
            devices.to_device_async(token_of_slot, device),
            devices.to_device_async(slot_of_token, device),
        )

    def pad(self, tokens: Tensor) -> list[Tensor]:
        """Spread (tokens, width) over the buckets, each of which is (captions, length, width)."""
        slots = tokens.index_select(0, self.token_of_slot)
        pieces = slots.split([count * length for count, length in self.shapes])
        return [piece.unflatten(0, shape) for piece, shape in zip(pieces, self.shapes, strict=True)]

    def unpad(self, buckets: list[Tensor], wanted: Tensor | None = None) -> Tensor:
        """Pack the buckets back into (tokens, width), or into the `wanted` tokens alone."""
        slots = torch.cat([bucket.flatten(0, 1).flatten(1) for bucket in buckets])
        chosen = self.slot_of_token
        return slots.index_select(0, chosen if wanted is None else chosen.index_select(0, wanted))


def bucket_lengths(lengths: np.ndarray, most: int = MOST_BUCKETS) -> list[int]:
    """Return the ascending lengths of at most `most` buckets that leave the least padding."""
    distinct, counts = np.unique(lengths, return_counts=True)
    upto = np.concatenate([[0], counts.cumsum()])
    # slots[i, j] is the size of one bucket for the distinct lengths from i up to, not including, j.
    slots = (upto - upto[:, None]) * np.concatenate([[0], distinct])
    slots = np.where(slots >= 0, slots, np.inf)
    slots[1:, 0] = np.inf
    least = slots[0]
    cuts = []
    for _ in range(most - 1):
        totals = least[:, None] + slots
        cuts.append(totals.argmin(0))
        least = totals.min(0)
    ends = [len(distinct)]
    for cut in reversed(cuts):
        ends.append(int(cut[ends[-1]]))
    return sorted({int(distinct[end - 1]) for end in ends if end})
