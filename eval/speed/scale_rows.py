"""What large caches and oversized input cost."""

import cProfile
import os
import pstats
import statistics
import subprocess
import sys
from pathlib import Path

import numpy as np
import oversized
import torch
import workloads
from measure import Row, Settings, seconds

import vlp
from vlp.data.features.store import FeatureStore
from vlp.tools import embed
from vlp.train import train
from vlp.utils import files

WIDTH, BLOCK, FILE_ROWS = 64, 32_768, 500_000
LIMIT_SECONDS = 5
# The kernel carries a parent's peak over to its child, so a small process starts the command.
_MEASURED = """
import resource, subprocess, sys, time
started = time.perf_counter()
code = subprocess.run(sys.argv[1:], capture_output=True).returncode
print(code, time.perf_counter() - started, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def _filled(folder: Path, count: int) -> np.ndarray:
    """Store features for so many random keys, and return the keys in the order of a pass."""
    keys, store = np.random.default_rng(0).integers(-(2**63), 2**63, count), FeatureStore(folder)
    for start in range(0, count, FILE_ROWS):
        some = keys[start : start + FILE_ROWS]
        store.add(some, torch.rand(len(some), WIDTH))
        store.flush()
    return keys


def _cached_pass(folder: Path, keys: np.ndarray) -> float:
    """Time a store's part of a pass: it is opened, and each block is found, checked and read."""

    def read_all() -> None:
        store = FeatureStore(folder)
        for start in range(0, len(keys), BLOCK):
            block = keys[start : start + BLOCK]
            assert store.holds(block).all() and len(store.rows(block)[:]) == len(block)

    return seconds(read_all)


def cache_growth(settings: Settings) -> list[Row]:
    counts = (1_000_000, 100_000) if settings.quick else (10_000_000, 1_000_000)
    folders = [workloads.new_folder(settings) for _ in counts]
    stores = [(folder, _filled(folder, n)) for folder, n in zip(folders, counts, strict=True)]
    turns = [[_cached_pass(*store) for store in stores] for _ in range(5)]
    for folder in folders:
        files.remove(folder)
    large, small = map(statistics.median, zip(*turns, strict=True))
    ratios = [first / second for first, second in turns]
    spread = (max(ratios) - min(ratios)) / statistics.median(ratios)
    return [Row("cache_growth", "a tenth of the keys", "s", large, small, spread)]


def cache_checks(settings: Settings) -> list[Row]:
    """Time the checksums within `embed` of CIFAR-10, with features of width 768 all cached."""
    photos = settings.needs("cifar10") / ("test" if settings.quick else "train")
    folder = workloads.new_folder(settings)
    recipe = {"model.image.args": {"layers": 1, "width": 768, "head_width": 64, "patch_size": 32}}
    keys = {"data.train": workloads.flickr(settings, 1024), "run_dir": folder, "train.steps": 1}
    model = vlp.load(train("tiny/superclass", recipe | keys).model)
    embed(model, photos, folder / "first.npy")
    whole = seconds(lambda: embed(model, photos, folder / "again.npy"))
    with cProfile.Profile() as profile:
        assert embed(model, photos, folder / "again.npy").encoded_images == 0
    checks = pstats.Stats(profile).get_stats_profile().func_profiles["_checksum"].cumtime
    return [Row("cache_checks", "the whole pass", "ms", 1000 * checks, 1000 * whole)]


def limits(settings: Settings) -> list[Row]:
    """Time each whole command, and note its peak memory."""
    rows = []
    for name, write in (oversized.REFUSED | oversized.READ).items():
        command = [
            sys.executable,
            "-m",
            "vlp",
            *map(os.fspath, write(workloads.new_folder(settings))),
        ]
        printed = subprocess.check_output([sys.executable, "-c", _MEASURED, *command])
        code, taken, kilobytes = map(float, printed.split())
        if code != (2 if name in oversized.REFUSED else 0):
            raise RuntimeError(f"{command} ended with code {code:.0f}.")
        details = {"peak_mb": round(kilobytes * 1024 / 1e6)}
        rows.append(Row(f"limit_{name}", "the budget", "s", taken, LIMIT_SECONDS, details=details))
    return rows


ROWS = {"cache_growth": cache_growth, "cache_checks": cache_checks, "limits": limits}
