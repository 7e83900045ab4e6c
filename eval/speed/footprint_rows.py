"""A run's memory over time and beside its plan, and how soon `vlp --help` answers."""

import json
import statistics
import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import workloads
from measure import Row, Settings, in_new_process, megabytes, seconds
from turns import running

from vlp import cli

# CLIP, because its captions give each step tensors of other sizes.
TOWERS = replace(
    workloads.SMALL, width=64, layers=2, size=32, text_width=64, text_layers=2, batch=32
)
PLANNED = {
    "cpu/superclass": ["train.steps=30"],
    "cpu/clip": ["train.steps=30"],
    "paper/superclass-s16-512m": [
        "train.steps=3",
        "train.batch_size=32",
        "train.micro_batch_size=32",
    ],
}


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


def _peak_of_run(words: list[str]) -> float:
    cli.run(["train", *words])
    return megabytes("VmHWM")


def plan_memory(settings: Settings) -> list[Row]:
    """`vlp plan --gpu cpu` beside the peak resident memory of the whole run, with its save."""
    rows, shards = [], workloads.flickr(settings, 600)
    for name, changes in PLANNED.items():
        folder = settings.scratch / "planned" / name
        words = [name, f"data.train={shards}", f"run_dir={folder}", "engine.device=cpu", *changes]
        command = [sys.executable, "-m", "vlp", "plan", *words, "--gpu", "cpu", "--json"]
        planned = json.loads(subprocess.check_output(command))["memory_gb"] * 1e3
        real = in_new_process(_peak_of_run, words)
        rows.append(Row("plan_memory", f"a run of {name}", "MB", planned, real))
    return rows


def help_time(_: Settings) -> list[Row]:
    ask = partial(subprocess.run, [sys.executable, "-m", "vlp", "--help"], capture_output=True)
    return [Row("help", "the budget", "ms", 1e3 * statistics.median(map(seconds, [ask] * 7)), 300)]


ROWS = {"memory_growth": memory_growth, "plan_memory": plan_memory, "help": help_time}
