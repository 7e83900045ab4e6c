"""What the experiments share: their data, training, scoring and the choice of a learning rate."""

import multiprocessing
import os
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from eval.claims.estimates import Estimate, Scores
from vlp.data import build_shards
from vlp.data.build.output import RECORD_FILE
from vlp.data.synthetic_scenes import write_scenes
from vlp.evaluate.api import checked_model, checked_settings
from vlp.evaluate.metrics.paired import Outcomes
from vlp.evaluate.results import EvalResult
from vlp.evaluate.runner import Evaluation, on_all_ranks
from vlp.inference import ModelLike
from vlp.studies.run_folders import RunPlaces
from vlp.train import train
from vlp.train.resolve import resolve
from vlp.train.results import TrainResult
from vlp.utils.parallel import cores

T = TypeVar("T")
R = TypeVar("R")

RATES = (1e-5, 3e-5, 1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 3e-2, 1e-1)


class Findings(NamedTuple):
    """An experiment's table of scores, and the gaps that the claims refer to by name."""

    table: list[list[str]]
    gaps: dict[str, Estimate]


class Scored(NamedTuple):
    """An evaluation's result, and by metric what each query scored."""

    result: EvalResult
    outcomes: dict[str, Outcomes]

    def estimate(self, metric: str) -> Estimate:
        """Return a metric with the task's own interval."""
        return Estimate(self.result.metrics[metric], *self.result.intervals[metric])


def over_seeds(runs: Iterable[Scored], metric: str) -> Scores:
    """Gather one metric of a side's runs."""
    return Scores([run.outcomes[metric] for run in runs])


def best_rate(score: Callable[[float], float], first: float = 1e-3) -> float:
    """Walk along the rates until both neighbours of the best one score less."""
    scores: dict[int, float] = {}
    best = RATES.index(first)
    while untried := [
        n for n in (best, best + 1, best - 1) if n in {*range(len(RATES))} - {*scores}
    ]:
        scores[untried[0]] = score(RATES[untried[0]])
        best = max(scores, key=lambda place: scores[place])
    return RATES[best]


@dataclass(frozen=True)
class Lab:
    """The folders and options of one command."""

    data: Path
    out: Path
    seeds: Sequence[int] = (0, 1, 2)
    overrides: Sequence[str] = field(default_factory=list)
    jobs: int = 1

    def shards(self, name: str, source: Path, **options: Any) -> Path:
        """Build shards of a source, unless an earlier command has."""
        if not ((folder := self.out / "shards" / name) / RECORD_FILE).exists():
            build_shards(source, folder, **options)
        return folder

    def flickr(self, split: str) -> Path:
        """Return the shards of Flickr8k's `train` or `dev`."""
        root = self.data / "flickr8k"
        return self.shards(f"flickr8k-{split}", root / f"{split}.token.txt", images=root / "images")

    def cifar(self, split: str) -> Path:
        """Return the shards of CIFAR-10's `train` or `test`."""
        return self.shards(f"cifar10-{split}", self.data / "cifar10" / split)

    def cifar_for_tuning(self) -> Path:
        """Return a split of CIFAR-10's training images, so that no rate is chosen on the test."""
        return self.shards("cifar10-tuning", self.data / "cifar10/train", val_fraction=0.3)

    def scenes(self, split: str) -> Path:
        """Return the shards of the synthetic scenes' `train` or `val`."""
        write_scenes(self.out / "scenes")
        return self.shards(f"scenes-{split}", self.out / "scenes" / f"{split}.json")

    def train(self, recipe: str, *words: str) -> TrainResult:
        """Train a run to its end, in the folder that a sweep would give it."""
        keys = ["engine.name=torch", *words, *self.overrides]
        place = RunPlaces(self.out).of(Path(recipe).name, resolve(recipe, keys))
        return train(recipe, [*keys, f"run_dir={place.folder}"])

    def score(self, task: str, model: ModelLike, data: Path, **options: Any) -> Scored:
        """Do what `evaluate` does, and keep what each query scored."""
        settings = checked_settings(task, data, options)
        loaded = checked_model(model, settings, options)
        return Scored(*on_all_ranks(loaded, Evaluation(settings).run_by_query))

    def probe(self, model: Path, task: str = "linear") -> Scored:
        """Score a tower's pooled features on CIFAR-10."""
        test, learned = self.cifar("test"), self.cifar("train")
        return self.score(task, model, test, train=learned, features="pooled")

    def tuned(self, recipe: str, *words: str) -> str:
        """Return the key of the rate at which the first seed has the best linear probe."""
        split = self.cifar_for_tuning()

        def score(rate: float) -> float:
            run = self.train(recipe, *words, f"optimizer.lr={rate}", f"train.seed={self.seeds[0]}")
            options: dict[str, Any] = {"train": split / "train", "features": "pooled"}
            return self.score("linear", run.model, split / "val", **options).result.metrics["top1"]

        return f"optimizer.lr={best_rate(score)}"

    def each(self, work: Callable[[T], R], items: dict[str, T]) -> dict[str, R]:
        """Do some work for each named item. Build the shards first, since jobs would collide."""
        if self.jobs == 1:
            return {name: work(item) for name, item in items.items()}
        os.environ["OMP_NUM_THREADS"] = str(max(1, cores() // self.jobs))
        with ProcessPoolExecutor(self.jobs, multiprocessing.get_context("spawn")) as pool:
            return dict(zip(items, pool.map(work, items.values()), strict=True))
