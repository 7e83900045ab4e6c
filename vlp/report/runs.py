"""Read a run's folder for a report. The run may still be training, so nothing is written to it."""

import json
import math
import os
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from vlp.config import recipe_files
from vlp.errors import InputError, redacted
from vlp.evaluate import results
from vlp.models.io import checkpoint
from vlp.models.io.model_folder import training_record
from vlp.train.monitor import metrics
from vlp.train.recipe import differing_keys, flat
from vlp.train.storage.run_folder import CONFIG_FILE


@dataclass
class Run:
    """A run's recipe, log and stored results, as far as it has come."""

    path: Path
    name: str
    recipe: dict[str, Any]
    series: dict[str, np.ndarray]
    """For each logged name, an array of shape (2, points) with its steps and its values."""
    results: list[results.EvalResult]
    steps: int | None
    """How many steps the whole run takes."""
    notes: list[str]
    """What the report cannot show of this run."""
    training: dict[str, Any] = field(default_factory=dict)
    """What the run's model records of itself."""

    def before_and_after(self) -> dict[str, tuple[float, float]]:
        """Return each score of the run's start beside that of the weights that it kept."""
        before, after = (self.training.get(key, {}) for key in ("start_scores", "scores"))
        return {name: (before[name], score) for name, score in after.items() if name in before}

    @property
    def step(self) -> int:
        """The last step that was logged."""
        return int(max((points[0, -1] for points in self.series.values()), default=0))

    def last(self, name: str) -> float | None:
        """Return the last value that was logged under a name, if any was."""
        return float(self.series[name][1, -1]) if name in self.series else None


def read_runs(paths: list[Path]) -> list[Run]:
    """Read each run once, and name it by its folder, or by more of its path if names repeat."""
    paths = list(dict.fromkeys(path.expanduser().resolve() for path in paths))
    if not_runs := [path for path in paths if not (path / CONFIG_FILE).is_file()]:
        problem = f"has no {CONFIG_FILE}" if not_runs[0].exists() else "does not exist"
        raise InputError(f"{not_runs[0]} {problem}. Name the run_dir of a run.")
    names = [path.name for path in paths]
    if len(set(names)) < len(names):
        names = [os.path.relpath(path, os.path.commonpath(paths)) for path in paths]
    return [_read(path, name) for path, name in zip(paths, names, strict=True)]


def _read(path: Path, name: str) -> Run:
    recipe = recipe_files.read_yaml(path / CONFIG_FILE)
    if not all(isinstance(recipe.get(section), dict) for section in ("objective", "data")):
        raise InputError(f"{path / CONFIG_FILE} is no recipe of vlp. Name the run_dir of a run.")
    series, notes = _read_log(path / metrics.FILE)
    notes += _unlike_checkpoint(path, recipe)
    training = training_record(path / "model")
    steps = training.get("steps") or flat(recipe).get("train.steps")
    return Run(path, name, recipe, series, results.of_run(path), steps, notes, training)


def _unlike_checkpoint(path: Path, recipe: dict[str, Any]) -> list[str]:
    """Name the files of a run that are not as its newest checkpoint has recorded them."""
    if (newest := checkpoint.newest_whole(path / "checkpoints", needed=())) is None:
        return []
    then = redacted(newest.run["recipe"])
    are_intact = {
        metrics.FILE: metrics.starts_as(path, newest.run.get("log")),
        CONFIG_FILE: not differing_keys(then, redacted(recipe)).keys() & flat(then).keys(),
    }
    changed = [name for name, is_intact in are_intact.items() if not is_intact]
    return [f"{name} is not what the run wrote, so the page may be wrong." for name in changed]


def _read_log(log: Path) -> tuple[dict[str, np.ndarray], list[str]]:
    """Return a log's series, and notes on what they leave out."""
    # What follows the last newline is still being written.
    lines = log.read_bytes().split(b"\n")[:-1] if log.exists() else []
    points: dict[str, list[float]] = defaultdict(list)
    damaged = skipped = 0
    for text in filter(bytes.strip, lines):
        try:
            line = json.loads(text)
            step = float(line.pop("step"))
        except (ValueError, KeyError, TypeError, AttributeError):
            damaged += 1
            continue
        skipped += bool(line.pop("skipped", False))
        for key, value in line.items():
            if isinstance(value, int | float) and math.isfinite(step + value):
                points[key] += step, value
    counts = {
        f"Lines of {metrics.FILE} that cannot be read": damaged,
        "Steps skipped for a loss or gradient that was not finite": skipped,
    }
    series = {key: np.reshape(values, (-1, 2)).T for key, values in points.items()}
    return series, [f"{what}: {count:,}." for what, count in counts.items() if count]


def differences(runs: list[Run]) -> dict[str, list[str]]:
    """Return the recipe keys in which the runs differ, each with every run's value."""
    recipes = [flat(run.recipe) for run in runs]
    differing = {}
    for key in dict.fromkeys(key for recipe in recipes for key in recipe if key != "run_dir"):
        values = [recipe.get(key) for recipe in recipes]
        if any(value != values[0] for value in values):
            differing[key] = [
                "" if v is None else v if isinstance(v, str) else json.dumps(v) for v in values
            ]
    return differing
