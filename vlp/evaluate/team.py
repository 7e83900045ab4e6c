"""Under a launcher, rank 0 evaluates and deals out the images; each rank encodes its share."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

from vlp import ranks
from vlp.data.limits import UNREADABLE_FILE, Unusable
from vlp.errors import VlpError
from vlp.inference import Model

T = TypeVar("T")
Job = Callable[[Model, Sequence[T]], list[Any]]
"""Gives a result, or an `Unusable`, for each item. It is pickled on its way to other ranks."""

_ITEMS_IN_A_ROUND = 256  # for each rank


class Team:
    def __init__(self, model: Model, helped: bool = False) -> None:
        self.model, self.size = model, ranks.world() if helped else 1

    def map(self, job: Job[T], items: Sequence[T]) -> Iterator[tuple[int, list[Any]]]:
        """Runs of results in the items' order, each with the index of its first."""
        step = _ITEMS_IN_A_ROUND * self.size
        for start in range(0, len(items), step):
            part = items[start : start + step]
            if self.size == 1:
                yield start, job(self.model, part)
                continue
            shares = [(job, part[ranks.share(len(part), self.size, r)]) for r in range(self.size)]
            results = [each for found in _round(self.model, shares) or [] for each in found]
            # A file may exist on this machine alone.
            if again := [i for i, each in enumerate(results) if _is_out_of_reach(each)]:
                for index, each in zip(
                    again, job(self.model, [part[i] for i in again]), strict=True
                ):
                    results[index] = each
            yield start, results


def _is_out_of_reach(result: object) -> bool:
    return isinstance(result, Unusable) and result.reason == UNREADABLE_FILE


def _round(model: Model, shares: list[Any] | None) -> list[list[Any]] | None:
    """On rank 0, every rank's results; elsewhere, an empty list. None once the work has ended.

    Any rank's error is raised on rank 0 alone, so the others are ready for whatever it does next.
    """
    if (share := ranks.scatter_objects(shares)) is None:
        return None
    try:
        found = share[0](model, share[1])
    except (VlpError, OSError) as error:
        found = error
    collected = ranks.collect_objects(found)
    for each in collected:
        if isinstance(each, Exception):
            raise each
    return collected


def serve(model: Model) -> None:
    """What every rank but the first does, until that one leaves its `leading`."""
    while _round(model, None) is not None:
        pass


@contextmanager
def leading(model: Model) -> Iterator[Team]:
    def dismiss() -> None:
        if ranks.world() > 1:
            _round(model, [None] * ranks.world())

    try:
        yield Team(model, helped=True)
    except (VlpError, OSError):  # these strike between rounds, and other errors may not
        dismiss()
        raise
    dismiss()
