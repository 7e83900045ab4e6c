"""Under a launcher, rank 0 evaluates and deals out the images; each rank encodes its share."""

import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from vlp import distributed
from vlp.data.limits import UNREADABLE_FILE, BadSample
from vlp.errors import VlpError, first_line
from vlp.inference import Model
from vlp.utils.devices import Precision

T = TypeVar("T")
EncodeJob = Callable[[Model, Sequence[T]], list[Any]]
"""Gives a result, or an `BadSample`, for each item. It is pickled on its way to other ranks."""

_ITEMS_IN_A_ROUND = 256  # for each rank
# Rank 0 holds all of a round's results at once, and an image's patches can take half a megabyte.
_MOST_IN_A_ROUND = 8192


@dataclass(frozen=True)
class _Share:
    """One rank's work in a round."""

    job: EncodeJob[Any]
    items: Sequence[Any]
    precision: Precision  # rank 0's, so that ranks on other kinds of device do not mix features

    def run(self, model: Model) -> list[Any] | Exception:
        """An error is returned, since the other ranks wait for this one's answer."""
        try:
            with torch.no_grad(), model.in_precision(self.precision):
                return self.job(model, self.items)
        except Exception as error:
            return error


class DistributedExtractor:
    def __init__(self, model: Model, helped: bool = False) -> None:
        self.model, self.size = model, distributed.world() if helped else 1
        self.is_mid_round = False
        """It stays true after a failed collective, when no other rank can be reached any more."""

    def map(self, job: EncodeJob[T], items: Sequence[T]) -> Iterator[tuple[int, list[Any]]]:
        """Runs of results in the items' order, each with the index of its first."""
        step = min(_ITEMS_IN_A_ROUND * self.size, _MOST_IN_A_ROUND)
        for start in range(0, len(items), step):
            part = items[start : start + step]
            if self.size == 1:
                yield start, job(self.model, part)
                continue
            results = self._round(job, part)
            # A file may exist on this machine alone.
            if again := [i for i, each in enumerate(results) if _is_out_of_reach(each)]:
                for index, each in zip(
                    again, job(self.model, [part[i] for i in again]), strict=True
                ):
                    results[index] = each
            yield start, results

    def dismiss(self) -> None:
        """Let the other ranks return from `serve`."""
        if self.size > 1 and not self.is_mid_round:
            distributed.scatter_objects([None] * self.size)

    def _round(self, job: EncodeJob[T], items: Sequence[T]) -> list[Any]:
        """Any rank's error is raised on rank 0 alone, so the others are ready for what follows."""
        shares = [
            _Share(job, items[distributed.share(len(items), self.size, rank)], self.model.precision)
            for rank in range(self.size)
        ]
        self.is_mid_round = True
        own = distributed.scatter_objects(shares).run(self.model)
        answers: list[Any] = [own, *distributed.collect_objects(None)[1:]]
        self.is_mid_round = False
        for answer in answers:
            if isinstance(answer, Exception):
                raise answer
        return [result for answer in answers for result in answer]


def _is_out_of_reach(result: object) -> bool:
    return isinstance(result, BadSample) and result.reason == UNREADABLE_FILE


def portable(error: Exception) -> VlpError | OSError:
    """An error that can be sent to another rank, since not every library's can be pickled."""
    if isinstance(error, VlpError | OSError):
        return error
    sent = VlpError(f"{type(error).__name__} on rank {distributed.rank()}: {first_line(error)}.")
    sent.add_note("".join(traceback.format_exception(error)))  # VLP_DEBUG=1 shows it.
    return sent


def serve(model: Model) -> None:
    """What every rank but the first does, until that one leaves its `leading`."""
    while (share := distributed.scatter_objects(None)) is not None:
        answer = share.run(model)
        distributed.collect_objects(portable(answer) if isinstance(answer, Exception) else answer)


@contextmanager
def leading(model: Model) -> Iterator[DistributedExtractor]:
    """Rank 0's team, whose other ranks are dismissed when the block ends, by an error too."""
    team = DistributedExtractor(model, helped=True)
    try:
        yield team
    except Exception:
        team.dismiss()
        raise
    team.dismiss()
