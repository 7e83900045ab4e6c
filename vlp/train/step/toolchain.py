"""Check that this machine has what `torch.compile` builds its kernels with."""

import importlib.util
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from functools import cache
from pathlib import Path

from vlp.errors import first_line

_PROBE = "#include <Python.h>\nint probe(void) { return PY_MAJOR_VERSION; }\n"
_PROBE_SECONDS = 60


@cache
def problem(device_type: str) -> str | None:
    """Say why `torch.compile` would fail on this kind of device, or return None."""
    if sys.platform != "linux":  # Other systems find their compilers in other ways.
        return None
    if device_type != "cuda":
        return _compiler_problem("CXX", ["g++"])
    if not importlib.util.find_spec("triton"):
        return "Triton is not installed. Install the version that this torch asks for"
    # Triton builds its launchers as Python extensions in C.
    return _compiler_problem("CC", ["gcc", "clang"]) or _driver_problem()


def _compiler_problem(variable: str, defaults: list[str]) -> str | None:
    names = [os.environ[variable]] if os.environ.get(variable) else defaults
    compiler = next(filter(None, map(shutil.which, names)), None)
    if compiler is None:
        return f"there is no compiler called {' or '.join(names)}. Install one, or set {variable}"
    headers = sysconfig.get_path("include", "posix_prefix")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "probe.c").write_text(_PROBE)
        command = [compiler, "-shared", "-fPIC", f"-I{headers}", f"{folder}/probe.c"]
        command += ["-o", f"{folder}/probe.so"]
        try:
            built = subprocess.run(
                command, capture_output=True, text=True, errors="replace", timeout=_PROBE_SECONDS
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            return f"{compiler} does not run ({first_line(error)}). Set {variable} to another"
    if built.returncode == 0:
        return None
    if "Python.h" in built.stderr and not Path(headers, "Python.h").exists():
        return f"{headers} has no Python.h. Install Python's headers, such as python3-dev"
    lines = built.stderr.strip().splitlines() or [f"exit code {built.returncode}"]
    cause = next((line for line in lines if "error" in line), lines[0])
    return f"{compiler} cannot build a Python extension ({cause}). Set {variable} to another"


def _driver_problem() -> str | None:
    """Triton links against libcuda, which some containers hide from it."""
    try:
        from triton.runtime import driver

        driver.active.get_current_target()
    except Exception as error:  # Triton fails with assertions and subprocess errors alike.
        return f"Triton cannot use the GPU's driver ({first_line(error)})"
    return None
