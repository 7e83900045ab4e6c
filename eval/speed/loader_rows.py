"""From shards to batches of 224 px crops and tokens, on one core, beside open_clip's loader."""

import json
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import workloads
from measure import Row, Settings, from_turns
from turns import Side, take_turns

from vlp.data.shards.index import open_shards

TOWERS = replace(workloads.B16, batch=64)
ONE_CORE = {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}


def loader(name: str, shorter_side: int | None, settings: Settings) -> list[Row]:
    shards, folder = workloads.coco(settings, shorter_side), workloads.new_folder(settings)
    (folder / "recipe.yaml").write_text(json.dumps(TOWERS.recipe("clip", shards)))
    command = [sys.executable, Path(__file__).with_name("bare.py"), folder / "recipe.yaml"]
    own = Side(command, folder / "output.txt", "batch\n")
    flags = ["--workers", 0, "--log-every-n-steps", 1]
    peer = workloads.peer(settings, "loader", TOWERS, shards, *flags)
    for side in (own, peer):
        side.environment |= ONE_CORE
    warm_up, turns, lines = (2, 2, 2) if settings.quick else (4, 9, 3)
    take_turns([own, peer], warm_up, turns, lines)
    row = from_turns(name, "open_clip's loader", lines * TOWERS.batch, own.seconds, peer.seconds)
    stored = [shard.contents for shard in open_shards(str(shards))]
    details = {"bytes_per_sample": sum(e.size for e in stored) // sum(e.samples for e in stored)}
    return [replace(row, ours_peak_mb=own.peak_mb, peer_peak_mb=peer.peak_mb, details=details)]


ROWS = {
    "loader_256": partial(loader, "loader_256", 256),
    "loader_640": partial(loader, "loader_640", None),
}
