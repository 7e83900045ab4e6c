"""Worker processes that are forked from a program which has trained."""

import sys

import pytest

from tests.support.running import run

GARBAGE = """
import gc, os
from vlp.utils import parallel

class OwnsThreads:
    def __del__(self):
        print("freed in", "the parent" if os.getpid() == parent else "a worker", flush=True)

gc.disable()
parent, cycle = os.getpid(), OwnsThreads()
cycle.itself = cycle
del cycle
list(parallel.ordered_map(gc.collect, [2] * 4, workers=2))
gc.collect()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_a_worker_frees_none_of_its_parents_garbage():
    assert run([sys.executable, "-c", GARBAGE]).stdout == "freed in the parent\n"
