"""How soon a faster recipe reaches a slower one's score, over two seeds."""

import math
import os
from collections.abc import Callable
from copy import deepcopy
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import mean
from typing import Any
from unittest import mock

import workloads
from measure import Row, Settings, seconds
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
        batch = recipe["train"]["batch_size"]
        trial.seconds.append(round(sum(batch / line["samples_per_s"] for line in run.history), 1))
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


def _flickr(settings: Settings) -> tuple[Path, dict[str, Any]]:
    """Return the training shards, with five captions for each photo, and the `eval` section."""
    flickr, shards = settings.needs("flickr8k"), Path(settings.scratch, "five-captions")
    if not shards.exists():
        build_shards(flickr / "train.token.txt", shards, images=flickr / "images")
    scoring: dict[str, Any] = {"data": str(flickr / "dev.token.txt"), "every": 10**9}
    scoring |= {"images": str(flickr / "images"), **({"limit": 200} if settings.quick else {})}
    return shards, scoring


def _seconds_to_reach(
    goal: Trial, settings: Settings, recipe: dict[str, Any], first: int
) -> tuple[float, list[dict[str, Any]]]:
    """Return the time of the recipe's shortest run that reaches the goal, and every trial."""
    trials = dict[int, Trial]()

    def is_enough(steps: int) -> bool:
        trials[steps] = _trial(settings, recipe, steps)
        return mean(trials[steps].scores) >= mean(goal.scores)

    steps = shortest(is_enough, first, 4 * goal.steps)
    return mean(trials[steps].seconds) if steps else math.inf, [*map(asdict, trials.values())]


def _note(settings: Settings) -> dict[str, Any]:
    return {"note": "too short to be a measurement"} if settings.quick else {}


def time_to_accuracy(settings: Settings) -> list[Row]:
    """Ours and the peer are each the inverse of a time, so that the ratio is the gain."""
    shards, scoring = _flickr(settings)
    published = SMALL.recipe("superclass", shards) | {"eval": scoring}
    fast = recipe_files.read("fast/superclass") | {"data": published["data"], "eval": scoring}
    goal = _trial(settings, published, 4 if settings.quick else PUBLISHED_STEPS)
    needed, trials = _seconds_to_reach(goal, settings, fast, goal.steps // 2)
    details = {"published": asdict(goal), "fast": trials} | _note(settings)
    ours, peer = 3600 / needed, 3600 / mean(goal.seconds)
    return [Row("time_to_accuracy", "published settings", "runs/h", ours, peer, details=details)]


def distil(settings: Settings) -> list[Row]:
    """The teacher's time is that of its whole command, from an empty cache."""
    shards, scoring = _flickr(settings)
    plain, taught = (
        recipe_files.override(recipe_files.read(name), {"data.train": shards, "eval": scoring})
        for name in ("cpu/superclass", "cpu/distil")
    )
    goal = _trial(settings, plain, 4 if settings.quick else plain["train"]["steps"])
    first = taught["objective"]["teacher"]
    teacher = taught["objective"]["teacher"] = str(workloads.new_folder(settings))
    keys = {"data.train": shards, "run_dir": teacher} | (
        {"train.steps": 2} if settings.quick else {}
    )
    with mock.patch.dict(os.environ, VLP_CACHE=str(workloads.new_folder(settings))):
        teaching = seconds(lambda: train(first, keys))
        needed, trials = _seconds_to_reach(goal, settings, taught, goal.steps // 3)
    details = {"plain": asdict(goal), "taught": trials, "teacher_seconds": round(teaching, 1)}
    peer = 3600 / mean(goal.seconds)
    return [
        Row(
            "distil",
            "cpu/superclass",
            "runs/h",
            3600 / needed,
            peer,
            details=details | _note(settings),
        ),
        Row("distil_with_teacher", "cpu/superclass", "runs/h", 3600 / (needed + teaching), peer),
    ]


ROWS = {"time_to_accuracy": time_to_accuracy, "distil": distil}
