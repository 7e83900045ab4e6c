"""Whether a run's memory grows with its steps or its shards, and how soon `vlp --help` answers."""

import statistics
import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import workloads
from measure import Row, Settings, seconds
from turns import running

# CLIP, because its captions give each step tensors of other sizes.
TOWERS = replace(
    workloads.SMALL, width=64, layers=2, size=32, text_width=64, text_layers=2, batch=32
)


def _peaks(settings: Settings, shards: Path, *steps: int) -> list[float]:
    recipe = TOWERS.recipe("clip", shards)
    recipe["train"]["log_every"] = 1
    side, peaks = workloads.ours(settings, recipe), []
    with running() as stack:
        side.start(stack)
        for before, step in zip((0, *steps), steps, strict=False):
            side.advance(step - before)
            side.note_memory()
            peaks.append(side.peak_mb)
    return peaks


def memory_growth(settings: Settings) -> list[Row]:
    early = 20 if settings.quick else 200
    few, many = (workloads.flickr(settings, count, shard_samples=20) for count in (600, 6000))
    first, later = _peaks(settings, few, early, 10 * early)
    (wider,) = _peaks(settings, many, early)
    return [
        Row("memory_steps", f"step {early}, not {10 * early:,}", "MB", later, first),
        Row("memory_shards", "30 shards, not 300", "MB", wider, first),
    ]


def help_time(_: Settings) -> list[Row]:
    ask = partial(subprocess.run, [sys.executable, "-m", "vlp", "--help"], capture_output=True)
    return [Row("help", "the budget", "ms", 1e3 * statistics.median(map(seconds, [ask] * 7)), 300)]


ROWS = {"memory_growth": memory_growth, "help": help_time}
