"""Kill a run with SIGKILL again and again, and compare its end with that of an unbroken run.

python eval/kill_and_resume.py SHARDS --out DIR [--kills 20] [--ranks 2] [key=value ...]

Every second kill is timed to land while a checkpoint is being written. Exits 1 on any difference.
"""

import argparse
import json
import random
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil

HALTED = (psutil.STATUS_STOPPED, psutil.STATUS_ZOMBIE)


def main() -> int:
    """Run both trainings, print what was compared, and return the exit code."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("shards")
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--recipe", default="tiny/superclass")
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_intermixed_args()
    unbroken = options.out / "unbroken"
    killed = options.out / "killed"
    if unbroken.exists() or killed.exists():
        parser.error(f"{options.out} holds an earlier trial; choose another --out")

    def command(run_dir: Path) -> list[str]:
        keys = [
            f"data.train={options.shards}",
            f"run_dir={run_dir}",
            f"train.steps={options.steps}",
        ]
        keys += ["train.log_every=1", "train.checkpoint_every=3", *options.overrides]
        return [*launcher(options.ranks), options.recipe, *keys]

    subprocess.run(command(unbroken), check=True, stdout=sys.stderr)
    generator = random.Random(options.seed)
    during_a_save = 0
    moments = sorted(generator.sample(range(1, options.steps - 6), options.kills))
    for number, step in enumerate(moments):
        began = time.time()
        with subprocess.Popen(command(killed), stdout=sys.stderr) as process:
            wait_until(lambda: reached(killed, step, began), process)  # noqa: B023
            job = [psutil.Process(process.pid), *psutil.Process(process.pid).children(True)]
            if number % 2:
                delay = generator.uniform(0, 0.01)
                wait_until(lambda: is_frozen_in_a_save(job, killed, delay), process)  # noqa: B023
            else:
                time.sleep(generator.uniform(0, 0.2))
            for member in reversed(job):
                with suppress(psutil.NoSuchProcess):
                    member.kill()
        during_a_save += is_saving(killed)
    subprocess.run(command(killed), check=True, stdout=sys.stderr)

    models = [(run / "model/model.safetensors").read_bytes() for run in (unbroken, killed)]
    same = {"same_weights": models[0] == models[1], "same_log": log(unbroken) == log(killed)}
    print(json.dumps({"kills": len(moments), "kills_during_a_save": during_a_save, **same}))
    return 0 if all(same.values()) else 1


def launcher(ranks: int) -> list[str]:
    """Return the command that starts `vlp.train` on so many ranks."""
    if ranks == 1:
        return [sys.executable, "-m", "vlp.train"]
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        flags = [f"--num_accelerators={ranks}", f"--master_port={probe.getsockname()[1]}"]
    return [str(Path(sys.executable).with_name("deepspeed")), *flags, "--module", "vlp.train"]


def log(run_dir: Path) -> list[tuple[int, float]]:
    """Return the step and the loss of each whole line of a run's log."""
    lines = map(json.loads, (run_dir / "metrics.jsonl").read_text().split("\n")[:-1])
    return [(line["step"], line["loss"]) for line in lines]


def reached(run_dir: Path, step: int, began: float) -> bool:
    """Return whether the job that `began` at that time, and no earlier one, has logged `step`."""
    path = run_dir / "metrics.jsonl"
    return path.exists() and path.stat().st_mtime > began and len(log(run_dir)) >= step


def is_saving(run_dir: Path) -> bool:
    """Return whether a checkpoint or the model is half written."""
    return any(run_dir.glob("checkpoints/.step-*")) or any(run_dir.glob(".model.*"))


def is_frozen_in_a_save(job: list[psutil.Process], run_dir: Path, delay: float) -> bool:
    """Suspend the job `delay` seconds into a save, and return whether that caught the save.

    On a busy machine the save may be over by then, and the job is resumed.
    """
    if not is_saving(run_dir):
        return False
    time.sleep(delay)
    for member in job:
        member.suspend()
    while any(member.status() not in HALTED for member in job):
        time.sleep(0.002)
    if is_saving(run_dir):
        return True
    for member in job:
        member.resume()
    return False


def wait_until(condition: Callable[[], bool], process: subprocess.Popen[bytes]) -> None:
    """Wait for a condition, and exit if the process ends first."""
    while not condition():
        if process.poll() is not None:
            sys.exit(f"The run ended by itself, with code {process.returncode}.")
        time.sleep(0.002)


if __name__ == "__main__":
    sys.exit(main())
