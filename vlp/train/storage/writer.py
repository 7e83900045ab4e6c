"""Rank 0's writes to the run folder during training. Saves run on a thread, beside the steps."""

import threading
from dataclasses import dataclass
from typing import Any, Self

from torch import Tensor

from vlp import distributed
from vlp.errors import first_line
from vlp.models.network import NetworkSpec
from vlp.train.storage.checkpoints import State
from vlp.train.storage.run_folder import RunFolder
from vlp.utils import console


@dataclass(frozen=True)
class Snapshot:
    """A copy of the run after one step, in host memory, which later steps cannot change."""

    state: State
    spec: NetworkSpec
    weights: dict[str, Tensor]
    optimizer: dict[str, Tensor] | None
    """With the optimiser's state, the snapshot becomes a checkpoint."""
    score: float | None
    """With a score by `eval.keep_best`, the weights compete for `model/`."""


class BackgroundWriter:
    """A thread that writes one snapshot at a time. Every rank has one, and only rank 0 writes.

    A failure is kept until `wait` raises it on all ranks at once. Raised on rank 0 alone, it would
    reach the others as a dead rank.
    """

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._thread: threading.Thread | None = None
        self._failure: Exception | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        """Finish the save in flight. This uses no collective, since other ranks may be gone."""
        if isinstance(error, KeyboardInterrupt):
            return  # A second Ctrl-C stops at once. The thread ends at its next check of the lease.
        try:
            self._finish()
        except Exception as failure:
            if error is None:
                raise
            console.warn(f"The run's last write failed too: {first_line(failure)}.")

    @property
    def has_failed(self) -> bool:
        """Whether a write has failed. Only rank 0 knows, and it tells the others in a tally."""
        return self._failure is not None

    def log(self, line: dict[str, Any]) -> None:
        """Append to `metrics.jsonl`, on a disk that the save in flight may just have filled."""
        if distributed.rank() == 0 and not self.has_failed:
            try:
                self._folder.log(line)
            except OSError as error:
                self._failure = self._failure or error

    def start(self, snapshot: Snapshot) -> None:
        """Begin to write a snapshot. Call `wait` before taking it, so that only one is held."""
        assert self._thread is None
        if distributed.rank() == 0 and not self.has_failed:
            # An executor's thread would be joined at exit, and so outlast a second Ctrl-C.
            self._thread = threading.Thread(
                target=self._write,
                args=(snapshot, self._folder.logged_bytes()),
                name="vlp-writer",
                daemon=True,
            )
            self._thread.start()

    def wait(self) -> None:
        """Return when all writes are safe, or raise their failure. Every rank calls this."""
        distributed.on_leader(self._finish)

    def _finish(self) -> None:
        if self._thread:
            self._thread.join()
            self._thread = None
        if failure := self._failure:
            self._failure = None
            raise failure

    def _write(self, snapshot: Snapshot, logged_bytes: int) -> None:
        state, spec, weights = snapshot.state, snapshot.spec, snapshot.weights
        try:
            # The best model goes first: a run that resumes after this step never scores it again.
            if snapshot.score is not None:
                self._folder.offer_best(state, spec, weights, snapshot.score)
            if snapshot.optimizer is not None:
                self._folder.save(state, spec, weights, snapshot.optimizer, logged_bytes)
        except Exception as error:  # `wait` raises it on the training thread
            self._failure = error
