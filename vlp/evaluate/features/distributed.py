"""Encoding on several ranks: rank 0 evaluates and deals out the images, and all encode them."""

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
"""A picklable function that returns a result, or a `BadSample`, for each item."""

_ITEMS_IN_A_ROUND = 256  # This many go to each rank.
# Rank 0 holds all of a round's results at once, and an image's patches can take half a megabyte.
_MOST_IN_A_ROUND = 8192


@dataclass(frozen=True)
class _Share:
    """One rank's work in a round."""

    job: EncodeJob[Any]
    items: Sequence[Any]
    precision: Precision  # It is rank 0's, so that unlike devices do not mix precisions.

    def run(self, model: Model) -> list[Any] | Exception:
        """Run the job. An error is returned and not raised, since rank 0 waits for an answer."""
        try:
            with torch.no_grad(), model.in_precision(self.precision):
                return self.job(model, self.items)
        except Exception as error:
            return error


class DistributedExtractor:
    """Rank 0's handle for running a job on every rank. Without `helped`, it works alone."""

    def __init__(self, model: Model, helped: bool = False) -> None:
        self.model = model
        self.size = distributed.world() if helped else 1
        self.is_mid_round = False
        """It stays true after a failed collective, when no other rank can be reached any more."""

    def map(self, job: EncodeJob[T], items: Sequence[T]) -> Iterator[tuple[int, list[Any]]]:
        """Yield the job's results in order, in lists that come with the index of their first."""
        step = min(_ITEMS_IN_A_ROUND * self.size, _MOST_IN_A_ROUND)
        for start in range(0, len(items), step):
            part = items[start : start + step]
            if self.size == 1:
                yield start, job(self.model, part)
                continue
            results = self._round(job, part)
            # A file may exist on this machine alone.
            if unread := [i for i, each in enumerate(results) if _is_out_of_reach(each)]:
                for index, each in zip(
                    unread, job(self.model, [part[i] for i in unread]), strict=True
                ):
                    results[index] = each
            yield start, results

    def dismiss(self) -> None:
        """Let the other ranks return from `serve`."""
        if self.size > 1 and not self.is_mid_round:
            distributed.scatter_objects([None] * self.size)

    def _round(self, job: EncodeJob[T], items: Sequence[T]) -> list[Any]:
        """Run a job once on all ranks. Errors are raised on rank 0 alone, so the others go on."""
        shares = [
            _Share(job, items[distributed.share(len(items), self.size, rank)], self.model.precision)
            for rank in range(self.size)
        ]
        self.is_mid_round = True
        local_answer = distributed.scatter_objects(shares).run(self.model)
        answers: list[Any] = [local_answer, *distributed.collect_objects(None)[1:]]
        self.is_mid_round = False
        for answer in answers:
            if isinstance(answer, Exception):
                raise answer
        return [result for answer in answers for result in answer]


def _is_out_of_reach(result: object) -> bool:
    return isinstance(result, BadSample) and result.reason == UNREADABLE_FILE


def portable(error: Exception) -> VlpError | OSError:
    """Return an error that can be sent to another rank, since not every error can be pickled."""
    if isinstance(error, VlpError | OSError):
        return error
    sent = VlpError(f"{type(error).__name__} on rank {distributed.rank()}: {first_line(error)}.")
    sent.add_note("".join(traceback.format_exception(error)))  # VLP_DEBUG=1 shows it.
    return sent


def serve(model: Model) -> None:
    """Encode for rank 0 until it leaves its `leading` block. Every other rank calls this."""
    while (share := distributed.scatter_objects(None)) is not None:
        answer = share.run(model)
        distributed.collect_objects(portable(answer) if isinstance(answer, Exception) else answer)


@contextmanager
def leading(model: Model) -> Iterator[DistributedExtractor]:
    """Yield rank 0's extractor, and dismiss the other ranks when the block ends or fails."""
    team = DistributedExtractor(model, helped=True)
    try:
        yield team
    except Exception:
        team.dismiss()
        raise
    team.dismiss()
