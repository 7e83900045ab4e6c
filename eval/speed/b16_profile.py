"""Profile two steps of the `b16` rows' run: python eval/speed/b16_profile.py FOLDER"""

import argparse
import os
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import b16_rows
import workloads
from measure import Settings, Skipped
from torch import profiler

from vlp import cli
from vlp.train.step.update import Updater
from vlp.utils import host

MAX_TRACE_BYTES = 15_000_000
_COMPILING_STEPS, _RECORDED_STEPS, _MICRO_BATCHES = 5, 2, 2


class _Recorded(BaseException):
    """Ends the run at once, since a checkpoint would take longer than the profile."""


def write(profile: profiler.profile, folder: Path) -> None:
    averages = profile.key_averages()
    orders = ["self_device_time_total"] * workloads.ON_GPU + ["self_cpu_time_total"]
    tables = [averages.table(order, row_limit=50, max_name_column_width=100) for order in orders]
    (folder / "profile.txt").write_text("\n".join(tables))
    trace = folder / "profile.json.gz"
    profile.export_chrome_trace(str(trace))
    if trace.stat().st_size > MAX_TRACE_BYTES:
        trace.unlink()
        print(f"The trace is over {MAX_TRACE_BYTES / 1e6:.0f} MB, so only its tables are kept.")


def record(settings: Settings, folder: Path) -> None:
    """The run is `vlp train`'s own, so the profile shows the loader and the loop too."""
    towers, shards = b16_rows.towers_and_shards(settings)
    recipe = b16_rows.recipe(towers, shards, _MICRO_BATCHES * towers.batch, 10)
    path = workloads.recipe_folder(settings, recipe) / "recipe.yaml"
    schedule = profiler.schedule(wait=_COMPILING_STEPS, warmup=1, active=_RECORDED_STEPS, repeat=1)
    profile = profiler.profile(schedule=schedule, on_trace_ready=lambda done: write(done, folder))
    real_step = Updater.step

    def step(*arguments: Any, **options: Any) -> Any:
        outcome = real_step(*arguments, **options)
        profile.step()
        if profile.step_num > _COMPILING_STEPS + _RECORDED_STEPS:
            raise _Recorded
        return outcome

    with suppress(_Recorded), profile, host.replaced(Updater, "step", step):
        cli.run(["train", str(path)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for profile.txt and profile.json.gz")
    parser.add_argument("--data", type=Path, help="a folder with coco/")
    parser.add_argument("--rehearse", action="store_true", help="run small, as a CPU can")
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="vlp-speed-") as scratch:
        os.environ["VLP_CACHE"] = f"{scratch}/cache"
        try:
            record(Settings(options.data, True, Path(scratch), options.rehearse), options.folder)
        except Skipped as reason:
            parser.error(f"there is no profile: {reason}")


if __name__ == "__main__":
    main()
