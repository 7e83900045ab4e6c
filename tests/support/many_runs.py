"""Under one launch, train several recipes in turn. The argument is a JSON list of `vlp train`
arguments; one that ends with `stop_at=N` is stopped after step N by a real SIGTERM on rank 0."""

import json
import os
import signal
import sys
from contextlib import suppress

from vlp import distributed
from vlp.errors import Interrupted
from vlp.train.loop import Loop
from vlp.train.resolve import resolve
from vlp.train.run import train


def train_until(words):
    *words, last = words if words[-1].startswith("stop_at=") else [*words, "stop_at=0"]
    stop_at, tallies = int(last.partition("=")[2]), Loop._tallies

    def signalling(loop, *arguments, **options):
        # Raised during step N - 1, the request is agreed on in step N.
        if loop.state.step + 2 == stop_at and distributed.rank() == 0:
            os.kill(os.getpid(), signal.SIGTERM)
        return tallies(loop, *arguments, **options)

    Loop._tallies = signalling
    try:
        with suppress(Interrupted):
            train(resolve(words[0], words[1:]))
    finally:
        Loop._tallies = tallies


if __name__ == "__main__":
    for each in json.loads(sys.argv[-1]):
        train_until(each)
    distributed.leave()
