"""Under one launch, train several times with a fault on one rank, and note how each rank ends.

The argument is a JSON object: a fault's name -> the arguments of `vlp train`.
"""

import errno
import json
import sys
from pathlib import Path

import pytest
import torch

from tests.support.held_writer import HeldWriter
from vlp import cli, distributed, ranks
from vlp.errors import VlpError
from vlp.evaluate.features import extractor
from vlp.evaluate.tasks import retrieval
from vlp.models.network import Network
from vlp.train.loop import Loop
from vlp.train.monitor.metrics import Metrics
from vlp.train.resolve import resolve
from vlp.train.run import train
from vlp.train.storage import lease

FULL_DISK = OSError(errno.ENOSPC, "No space left on device", "a file")


def failing_evaluations(patch, _):
    """After each of the first steps, another part of the evaluation fails on one rank."""
    step, tallies = [0], Loop._tallies

    def counting(loop, *arguments, **options):
        step[0] = loop.state.step + 1
        return tallies(loop, *arguments, **options)

    def fail(owner, name, at, rank, error):
        work = getattr(owner, name)

        def failing(*arguments):
            if (step[0], distributed.rank()) == (at, rank):
                raise error
            return work(*arguments)

        patch.setattr(owner, name, failing)

    def check_precision(model, *_):
        assert model.precision == "bf16", "this rank did not get the recipe's precision"

    patch.setattr(Loop, "_tallies", counting)
    patch.setattr(extractor, "check_finite", check_precision)
    fail(Network, "from_weights", 1, 1, torch.OutOfMemoryError("No room for the weights"))
    fail(extractor, "check_finite", 2, 1, torch.OutOfMemoryError("No room for the images"))
    fail(extractor, "check_finite", 3, 0, MemoryError())
    fail(retrieval, "text_scores", 4, 0, torch.OutOfMemoryError("No room for the texts"))
    for rank in (0, 1):
        fail(extractor, "check_finite", 5 + rank, rank, RuntimeError("No pickle", lambda: None))


def full_disk(patch, _):
    held = HeldWriter(patch, 2, FULL_DISK)
    held.before_step[3] = held.release


def full_disk_under_the_log(patch, _):
    def refuse(*_):
        raise FULL_DISK

    HeldWriter(patch, 2).before_step[3] = lambda _: patch.setattr(Metrics, "write", refuse)


def lost_lease(patch, run_dir):
    def take_over(_):
        if distributed.rank() == 0:
            (run_dir / lease.FILE).unlink()
            held.release()

    held = HeldWriter(patch, 2)
    held.before_step[3] = take_over


def divergence(patch, _):
    HeldWriter(patch, 2)


def main(runs):
    for fault, words in runs.items():
        recipe, ending = resolve(words[0], words[1:]), {}
        run_dir = Path(recipe.run_dir)
        with pytest.MonkeyPatch.context() as patch:
            globals().get(fault, lambda *_: None)(patch, run_dir)
            try:
                ending = {"metrics": train(recipe).get("metrics")}
            except (VlpError, OSError) as error:
                error = error if isinstance(error, VlpError) else cli.explain(error)
                ending = {"error": str(error), "exit_code": error.exit_code}
        ending["saved"] = sorted(path.name for path in run_dir.glob("checkpoints/step-*"))
        # The job has ended by now, and a program of the first release still knows its rank.
        run_dir.with_name(f"{fault}-{ranks.rank()}.json").write_text(json.dumps(ending))
    assert ranks.world() == 2


if __name__ == "__main__":
    main(json.loads(sys.argv[-1]))
