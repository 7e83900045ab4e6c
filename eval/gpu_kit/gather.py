"""Gather the wheels that a stock PyTorch image lacks. It needs only pip and a network."""

import argparse
import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from eval.gpu_kit import PEER_REQUIREMENTS, ROOT, KitError

WHEELS = Path(__file__).with_name("wheels.txt")
MAX_BYTES = 40_000_000
# torch's own wheels need glibc 2.28, so every machine that runs it has at least that.
_PLATFORMS = [f"manylinux_2_{minor}" for minor in range(28, 16, -1)] + ["manylinux2014"]


def gather(kit: Path, python: str, arch: str) -> int:
    """Replace the kit with one for that Python on Linux, and return its size in bytes."""
    if not re.fullmatch(r"3\.\d+", python):
        raise KitError(f"'{python}' is not a Python version such as 3.12.")
    if kit.exists() and not _holds_only_wheels(kit):
        raise KitError(f"{kit} holds more than a kit, which would be lost. Name another folder.")
    pinned = ["--constraint", ROOT / "constraints.txt"]
    target = ["--only-binary=:all:", "--implementation=cp", f"--python-version={python}"]
    target += [f"--platform={name}_{arch}" for name in _PLATFORMS]
    with tempfile.TemporaryDirectory() as scratch:
        new = Path(scratch, "kit")
        _pip("download", *target, *pinned, "--requirement", WHEELS, "--dest", new)
        _pip("download", *target, "--requirement", PEER_REQUIREMENTS, "--dest", new / "peer")
        # DeepSpeed publishes no wheel. With none of its ops built, one wheel suits every machine.
        _pip("wheel", *pinned, "deepspeed", "--wheel-dir", new)
        size = sum(wheel.stat().st_size for wheel in new.rglob("*.whl"))
        if size >= MAX_BYTES:
            raise KitError(
                f"The wheels take {size / 1e6:.1f} MB, and a kit has {MAX_BYTES / 1e6:.0f}. "
                f"Leave a large package out of {WHEELS}."
            )
        if kit.exists():
            shutil.rmtree(kit)
        shutil.copytree(new, kit)
    return size


def _holds_only_wheels(folder: Path) -> bool:
    return folder.is_dir() and all(p.is_dir() or p.suffix == ".whl" for p in folder.rglob("*"))


def _pip(*words: object) -> None:
    command = [sys.executable, "-m", "pip", *map(str, words), "--no-deps", "--quiet"]
    try:
        subprocess.run(command, check=True, env=os.environ | {"DS_BUILD_OPS": "0"})
    except subprocess.CalledProcessError as error:
        raise KitError(f"pip {words[0]} failed, for the reason above.") from error


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m eval.gpu_kit.gather", description=__doc__)
    add, running = parser.add_argument, "{}.{}".format(*sys.version_info)
    add("kit", type=Path, help="the folder to fill")
    add("--python", default=running, help="the GPU machine's version (default: this Python's)")
    add("--arch", default=platform.machine(), help="its processor: x86_64 or aarch64")
    options = parser.parse_args()
    try:
        size = gather(options.kit, options.python, options.arch)
    except KitError as error:
        parser.exit(2, f"error: {error}\n")
    print(f"{options.kit} holds {size / 1e6:.1f} MB for Python {options.python} on {options.arch}.")


if __name__ == "__main__":
    main()
