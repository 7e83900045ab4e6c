"""How soon `fast/superclass` reaches the score that the published settings reach in ten minutes."""

import json
import statistics
from copy import deepcopy
from pathlib import Path
from typing import Any

import workloads
from measure import Row, Settings
from workloads import SMALL

from vlp.config import recipe_files
from vlp.data.build.build import build_shards
from vlp.data.sources import SourceOptions
from vlp.train.resolve import from_tree
from vlp.train.run import train

METRIC = "text_to_image_r10"
# A schedule needs its length, so runs of these shares of the time are tried until one is enough.
SHARES = (1 / 6, 1 / 3, 1 / 2, 1)


def _run(settings: Settings, recipe: dict[str, Any], steps: int) -> tuple[list[float], float]:
    """The seconds of each step, data included, and the score."""
    folder = workloads.new_folder(settings)
    changes = [
        f"train.steps={steps}",
        "train.log_every=1",
        "engine.compile=false",
        f"run_dir={folder}",
    ]
    summary = train(from_tree(recipe_files.override(deepcopy(recipe), changes)))
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    seconds = [SMALL.batch / line["samples_per_s"] for line in lines]
    return seconds, summary.get("metrics", {}).get(METRIC, 0.0)


def _steps_a_second(settings: Settings, recipe: dict[str, Any], trial: int) -> float:
    """From a trial that is not scored, less its first step."""
    return 1 / statistics.mean(_run(settings, recipe | {"eval": None}, trial)[0][1:])


def _told(seconds: list[float], score: float) -> dict[str, float]:
    return {"steps": len(seconds), "seconds": round(sum(seconds), 1), METRIC: score}


def time_to_accuracy(settings: Settings) -> list[Row]:
    """Ours and the peer are each the inverse of a time, so that the ratio is the gain."""
    flickr, shards = settings.needs("flickr8k"), Path(settings.scratch, "five-captions")
    reading = SourceOptions(images=str(flickr / "images"))
    build_shards(str(flickr / "train.token.txt"), shards, reading=reading)
    scoring: dict[str, Any] = {"data": str(flickr / "dev.token.txt"), "images": reading.images}
    scoring |= {"every": 10**9, **({"limit": 200} if settings.quick else {})}
    published = SMALL.recipe("superclass", shards) | {"eval": scoring}
    fast = recipe_files.read("fast/superclass") | {"data": published["data"], "eval": scoring}

    budget, trials = (8, (2, 3)) if settings.quick else (600, (7, 10))
    rates = [
        _steps_a_second(settings, *pair) for pair in zip((published, fast), trials, strict=True)
    ]
    steps, goal = _run(settings, published, max(1, round(budget * rates[0])))
    peer_seconds, tried = sum(steps), list[dict[str, float]]()
    details: dict[str, Any] = {"published": _told(steps, goal), "fast": tried}
    for share in SHARES[2:] if settings.quick else SHARES:
        steps, score = _run(settings, fast, max(1, round(share * peer_seconds * rates[1])))
        tried.append(_told(steps, score))
        if score >= goal:
            break
    if settings.quick:
        details["note"] = "too short to be a measurement: both scores are near chance"
    rate = 3600 / sum(steps) if score >= goal else 0.0
    return [
        Row(
            "time_to_accuracy",
            "published settings",
            "runs/h",
            rate,
            3600 / peer_seconds,
            details=details,
        )
    ]


ROWS = {"time_to_accuracy": time_to_accuracy}
