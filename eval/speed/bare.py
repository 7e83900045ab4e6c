"""vlp's parts without its loop, for rows that compare one of them: python bare.py RECIPE"""

import sys
from itertools import count
from typing import Any

import numpy as np

from vlp.config import recipe_files
from vlp.data.batch import Batch, Inputs
from vlp.data.corpus import Corpus
from vlp.data.loader import Layout, load_steps
from vlp.data.stream import Stream
from vlp.distributed import pick_device
from vlp.objectives.base import Step
from vlp.text.tokens import TextForm
from vlp.train import setup
from vlp.train.resolve import from_tree
from vlp.utils import host


class Stepper:
    """Real steps on batches that the caller holds."""

    def __init__(self, tree: dict[str, Any]) -> None:
        host.reuse_freed_memory()  # The `vlp` command does this too.
        recipe, self.device = setup.check_and_join(from_tree(tree))
        objective = setup.build_objective(recipe, setup.open_corpus(recipe), self.device)
        self.job, self.size = setup.start(recipe, objective), recipe.train.batch_size
        self.steps = (Step(number, self.job.steps, self.size) for number in count(1))

    def batch(self, number: int) -> Batch:
        return self.job.stream.batch(np.arange(self.size) + number * self.size).to(self.device)

    def micro_batches(self, number: int) -> list[Batch]:
        layout, positions = self.job.layout, np.arange(self.size) + number * self.size
        parts = (layout.micro_batch(positions, index) for index in range(layout.passes))
        return [self.job.stream.batch(part).to(self.device) for part in parts]

    def step(self, *batches: Batch) -> float:
        job = self.job
        return job.updater.step(
            [*batches], next(self.steps), job.state.loss_scale, {"none": 0}
        ).loss


def read_batches(path: str) -> None:
    """As a CLIP run's loader does, with a line for each batch."""
    recipe = from_tree(recipe_files.read(path))
    view = recipe.data.training_view(recipe.model.image.size or 0)
    stream = Stream(Corpus.open(recipe.data, True), Inputs((view,), (TextForm("sequence"),)), 0)
    layout, steps = Layout(recipe.train.batch_size), range(recipe.train.steps or 0)
    with load_steps(stream, layout, steps, pick_device("cpu"), 0, 0) as data:
        for _ in data:
            print("batch", flush=True)


if __name__ == "__main__":
    read_batches(sys.argv[1])
