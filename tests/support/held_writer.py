"""Hold a run's checkpoint in the middle of its write, and act at chosen steps meanwhile."""

import threading

from tests.support.running import PATIENCE
from vlp.train.loop import Loop
from vlp.train.storage import checkpoints
from vlp.train.storage.writer import BackgroundWriter


def writers():
    return [thread for thread in threading.enumerate() if thread.name == "vlp-writer"]


class HeldWriter:
    """The checkpoint of `step` waits for `release`, or until the training thread waits for it.

    So the run gets as far as it can without that save, and no test depends on timing.
    """

    def __init__(self, patch, step, failure=None):
        self.waited_at = None  # the step after which training could not go on without the save
        self.before_step = {}  # a step's number -> what to do with the loop before it
        self.loop = None
        self._reached, self._released = threading.Event(), threading.Event()
        save, tallies, finish = checkpoints.save, Loop._tallies, BackgroundWriter._finish

        def held_save(root, state, *rest):
            if state.step == step and not self._released.is_set():
                assert threading.current_thread() in writers(), "the save blocks training"
                self._reached.set()
                assert self._released.wait(PATIENCE)
                if failure:
                    raise failure
            return save(root, state, *rest)

        def acting(loop, *arguments, **options):
            self.loop = loop
            if loop.state.step == step and writers():
                assert self._reached.wait(PATIENCE)
            self.before_step.pop(loop.state.step + 1, lambda _: None)(loop)
            return tallies(loop, *arguments, **options)

        def releasing(writer):
            if self._reached.is_set() and not self._released.is_set():
                self.waited_at = self.loop.state.step
                self._released.set()
            finish(writer)

        patch.setattr(checkpoints, "save", held_save)
        patch.setattr(Loop, "_tallies", acting)
        patch.setattr(BackgroundWriter, "_finish", releasing)

    def release(self, _=None):
        """Let the save go on, and return when its thread has ended."""
        self._released.set()
        for thread in writers():
            thread.join(PATIENCE)
