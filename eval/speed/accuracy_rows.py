"""How soon `fast/superclass` reaches the score of the published settings, over two seeds."""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from statistics import mean
from typing import Any

import workloads
from measure import Row, Settings
from workloads import SMALL

from vlp.config import recipe_files
from vlp.data import build_shards
from vlp.train import train

METRIC = "text_to_image_r10"
SEEDS = (0, 1)
PUBLISHED_STEPS = 504  # They take about ten minutes on two cores.
_RESOLUTION = 1.2  # The search ends when a run that fails is within this factor of one that passes.


@dataclass
class Trial:
    """Runs of one length, with the seconds of their steps and their scores for each seed."""

    steps: int
    seconds: list[float]
    scores: list[float]


def _trial(settings: Settings, recipe: dict[str, Any], steps: int) -> Trial:
    trial = Trial(steps, [], [])
    for seed in SEEDS:
        changes = {"train.steps": steps, "train.seed": seed, "train.log_every": 1}
        folder = {"run_dir": workloads.new_folder(settings), "engine.compile": False}
        run = train(deepcopy(recipe), changes | folder)
        seconds = sum(SMALL.batch / line["samples_per_s"] for line in run.history)
        trial.seconds.append(round(seconds, 1))
        trial.scores.append(run["metrics"][METRIC])
    return trial


def shortest(is_enough: Callable[[int], bool], first: int, most: int) -> int | None:
    """Search for the fewest steps that are enough: halve or double, and then bisect.

    A schedule needs its length, so each length is a run of its own.
    """
    too_few, enough, steps = 0, None, first
    while True:
        if is_enough(steps):
            enough = steps
        else:
            too_few = steps
        if enough is None:
            if steps == most:
                return None
            steps = min(2 * steps, most)
        elif enough <= max(too_few * _RESOLUTION, too_few + 1):
            return enough
        else:
            steps = (too_few + enough) // 2


def time_to_accuracy(settings: Settings) -> list[Row]:
    """Ours and the peer are each the inverse of a time, so that the ratio is the gain."""
    flickr, shards = settings.needs("flickr8k"), Path(settings.scratch, "five-captions")
    build_shards(flickr / "train.token.txt", shards, images=flickr / "images")
    scoring: dict[str, Any] = {"data": str(flickr / "dev.token.txt"), "every": 10**9}
    scoring |= {"images": str(flickr / "images"), **({"limit": 200} if settings.quick else {})}
    published = SMALL.recipe("superclass", shards) | {"eval": scoring}
    fast = recipe_files.read("fast/superclass") | {"data": published["data"], "eval": scoring}

    goal = _trial(settings, published, 4 if settings.quick else PUBLISHED_STEPS)
    run_fast, trials = partial(_trial, settings, fast), dict[int, Trial]()

    def is_enough(steps: int) -> bool:
        trials[steps] = run_fast(steps)
        return mean(trials[steps].scores) >= mean(goal.scores)

    steps = shortest(is_enough, goal.steps // 2, 4 * goal.steps)
    details: dict[str, Any] = {"published": asdict(goal), "fast": [*map(asdict, trials.values())]}
    if settings.quick:
        details["note"] = "too short to be a measurement: both scores are near chance"
    ours = 3600 / mean(trials[steps].seconds) if steps else 0.0
    peer = 3600 / mean(goal.seconds)
    return [Row("time_to_accuracy", "published settings", "runs/h", ours, peer, details=details)]


ROWS = {"time_to_accuracy": time_to_accuracy}
