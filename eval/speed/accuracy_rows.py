"""How soon `fast/superclass` reaches the score that the published settings reach in ten minutes."""

import json
from itertools import pairwise
from pathlib import Path
from typing import Any

import workloads
from measure import Row, Settings
from workloads import SMALL

from vlp import recipe_files
from vlp.data.shards.build import build_shards
from vlp.data.sources import SourceOptions
from vlp.train.resolve import from_tree
from vlp.train.run import train

METRIC = "text_to_image_r10"
# A schedule needs its length, so runs of these shares of the time are tried until one is enough.
SHARES = (1 / 8, 1 / 4, 1 / 2, 1)


def _run(settings: Settings, recipe: dict[str, Any], steps: int) -> tuple[float, float]:
    """The seconds of its steps, data included, and its score."""
    folder = workloads.new_folder(settings)
    changes = [f"train.steps={steps}", "train.log_every=1", f"run_dir={folder}"]
    summary = train(from_tree(recipe_files.override(json.loads(json.dumps(recipe)), changes)))
    lines = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    spans = pairwise([{"samples": 0}, *lines])
    seconds = sum((now["samples"] - then["samples"]) / now["samples_per_s"] for then, now in spans)
    return seconds, summary.get("metrics", {}).get(METRIC, 0.0)


def _steps_in(settings: Settings, recipe: dict[str, Any], trial: int) -> float:
    """A second, from a trial that is not scored."""
    return trial / _run(settings, recipe | {"eval": None}, trial)[0]


def time_to_accuracy(settings: Settings) -> list[Row]:
    """Ours and the peer are each the inverse of a time, so that the ratio is the gain."""
    flickr, shards = settings.needs("flickr8k"), Path(settings.scratch, "five-captions")
    reading = SourceOptions(images=str(flickr / "images"))
    build_shards(str(flickr / "train.token.txt"), shards, reading=reading)
    scoring: dict[str, Any] = {"data": str(flickr / "dev.token.txt"), "images": reading.images}
    scoring |= {"every": 10**9, **({"limit": 200} if settings.quick else {})}
    published = SMALL.recipe("superclass", shards) | {"eval": scoring}
    fast = recipe_files.read("fast/superclass") | {"data": published["data"], "eval": scoring}

    budget, trials = (8, (1, 2)) if settings.quick else (600, (6, 10))
    rates = [_steps_in(settings, *each) for each in zip((published, fast), trials, strict=True)]
    peer_seconds, goal = _run(settings, published, max(1, round(budget * rates[0])))
    tried = []
    for share in SHARES[2:] if settings.quick else SHARES:
        seconds, score = _run(settings, fast, max(1, round(share * peer_seconds * rates[1])))
        tried.append({"seconds": round(seconds, 1), METRIC: score})
        if score >= goal:
            break
    details = {"published": {"seconds": round(peer_seconds, 1), METRIC: goal}, "fast": tried}
    rate = 3600 / seconds if score >= goal else 0.0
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
