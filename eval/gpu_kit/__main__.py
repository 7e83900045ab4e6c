"""Install the kit beside this Python's torch, and run the GPU tests, the rows and a profile."""

import argparse
import json
import signal
import sys
import tempfile
import time
from pathlib import Path

from eval.gpu_kit import ROOT, KitError, summary
from eval.gpu_kit.output import Output

# Each stage's share of the time. What one leaves unused goes to the next.
SHARES = {"tests": 40, "head": 7, "b16": 42, "profile": 11}
_SECONDS_TO_FINISH = 8


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python3 -m eval.gpu_kit", description=__doc__)

    def absolute(text: str) -> Path:
        return Path(text).absolute()

    add = parser.add_argument
    add("--out", type=absolute, default="gpu-results", help="for results (default: gpu-results)")
    add("--kit", type=absolute, default=ROOT / "gpu-kit", help="the wheels (default: gpu-kit)")
    add("--minutes", type=float, default=8, help="for all the stages together (default: 8)")
    add("--only", nargs="+", choices=SHARES, default=SHARES, help="run only these stages")
    add("--data", type=absolute, help="a folder with coco/, whose photos replace drawn ones")
    add("--work", type=absolute, help="keep the packages and compiled code here, for another run")
    add("--json", action="store_true", help="print summary.json")
    options = parser.parse_args()
    if not 1 <= options.minutes < float("inf"):
        parser.error("--minutes must be 1 or more")
    if options.data and not options.data.is_dir():
        parser.error(f"--data {options.data} is not a folder")
    return options


def load_tools(kit: Path) -> None:
    """The installer's own packages are imported from inside their wheels."""
    for name in ("installer", "packaging"):
        if not (wheels := list(kit.glob(f"{name}-*.whl"))):
            raise KitError(
                f"{kit} holds no kit. Run `make gpu-kit` where there is a network, and copy that "
                "folder here."
            )
        sys.path.insert(0, str(wheels[0]))


def run(options: argparse.Namespace, work: Path) -> Output:
    started, seconds = time.monotonic(), 60 * options.minutes - _SECONDS_TO_FINISH
    machine_paths = [p for p in sys.path if Path(p).is_absolute() and Path(p) != ROOT]
    load_tools(options.kit)
    from eval.gpu_kit.install import install

    output = Output(options.out)
    overlay = install(options.kit, machine_paths, work, output)
    # The stages need psutil, which the overlay may only now have brought.
    sys.path.insert(0, str(overlay.site))
    from eval.gpu_kit.stages import Stages

    stages = Stages(overlay.python, overlay.environment, output, options.data)
    machine = stages.describe_machine(started + seconds)
    stages.on_cpu = not machine["gpus"]
    output.say(", ".join(f"{name}: {value}" for name, value in machine.items()))
    if stages.on_cpu:
        output.say(summary.REHEARSAL)
    statuses = {"install": {"status": "passed", "seconds": round(time.monotonic() - started)}}
    output.record(machine=machine, rehearsal=stages.on_cpu, stages=statuses)

    shares = {name: share for name, share in SHARES.items() if name in options.only}
    deadline = time.monotonic()
    per_share = (started + seconds - deadline) / sum(shares.values())
    for name, share in shares.items():
        begun = time.monotonic()
        deadline += share * per_share
        output.say(f"\n== {name}, within {deadline - begun:.0f} s")
        status = stages.run(name, deadline)
        statuses[name] = {"status": status, "seconds": round(time.monotonic() - begun)}
        output.record(stages=statuses, **summary.results(output))
    return output


def main() -> int:
    options = parse()
    sys.dont_write_bytecode = True  # Nothing is written into the machine's own packages.
    for number in (signal.SIGTERM, signal.SIGHUP):  # An orderly exit ends the stage's processes.
        signal.signal(number, lambda received, _: sys.exit(128 + received))
    try:
        if sys.version_info < (3, 11):  # noqa: UP036
            raise KitError(f"vlp needs Python 3.11 or later, and {sys.executable} is older.")
        with tempfile.TemporaryDirectory(prefix="vlp-kit-", ignore_cleanup_errors=True) as scratch:
            output = run(options, options.work or Path(scratch))
            # This comes before the scratch folder is removed, which is slow on some disks.
            text = f"\n{summary.as_text(output.summary)}\nThe results are in {output.folder}."
            print(json.dumps(output.summary) if options.json else text, flush=True)
    except (KitError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    return int(any(stage["status"] != "passed" for stage in output.summary["stages"].values()))


if __name__ == "__main__":
    sys.exit(main())
