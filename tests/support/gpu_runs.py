"""Runs on the GPU under one launcher, which starts again after a run that fails."""

import json
import runpy
import time
from contextlib import ExitStack

import pytest
import torch

from tests.support.running import PATIENCE, deepspeed, started

RANKS = min(2, torch.cuda.device_count()) or 1


class Launch:
    """Trains `runs`, a dict from folder to arguments, in order and in the background.

    It is a process apart, since DeepSpeed keeps to its first device. It takes two GPUs if it can.
    """

    def __init__(self, runs, log):
        self.runs, self.log, self.stack, self.process = dict(runs), log, ExitStack(), None

    def _start(self):
        if self.process is None:
            command = [*deepspeed(RANKS, __name__), json.dumps(list(self.runs.values()))]
            log = self.stack.enter_context(self.log.open("w"))
            self.process = self.stack.enter_context(started(command, stdout=log, stderr=log))

    def wait_for(self, folder):
        """Fails the test if the launcher ends or hangs before that run has written its model."""
        self._start()
        del self.runs[folder]
        deadline = time.monotonic() + PATIENCE
        while True:
            is_over = self.process.poll() is not None or time.monotonic() > deadline
            if (folder / "model").exists():
                return
            if is_over:
                self.close()
                # The launcher's last line repeats every argument, and would hide the traceback.
                lines = self.log.read_text(errors="replace").splitlines()[-60:]
                pytest.fail("\n".join(line[:300] for line in lines), pytrace=False)
            time.sleep(0.1)

    def close(self):
        self.stack.close()
        self.process = None


if __name__ == "__main__":
    if not torch.cuda.is_available():
        # Inductor's C++ takes minutes and shows nothing of Triton, so a rehearsal only traces.
        torch.compiler.set_stance(force_backend="aot_eager")
    runpy.run_module("tests.support.many_runs", run_name="__main__")
