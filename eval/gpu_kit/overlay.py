"""A virtual environment that lies over the machine's Python, which it reads and never changes."""

import os
import shlex
import sys
import sysconfig
import venv
from collections.abc import Iterable
from pathlib import Path

import installer
from installer.destinations import SchemeDictionaryDestination
from installer.sources import WheelFile

from eval.gpu_kit import ROOT

# The machine's own copies of these commands would start a Python that cannot see the overlay.
_COMMANDS = {
    "vlp": "vlp",
    "deepspeed": "deepspeed.launcher.runner",
    "torchrun": "torch.distributed.run",
}


class Overlay:
    def __init__(self, work: Path, machine_paths: list[str]) -> None:
        """Make it afresh in `work`, which also takes the bytecode and the temporary files."""
        self.prefix = work / "overlay"
        self.python = self.prefix / "bin/python"
        self.site = Path(sysconfig.get_path("purelib", "venv", {"base": str(self.prefix)}))
        venv.create(self.prefix, clear=True, symlinks=True)
        # Unlike --system-site-packages, this also works where torch is in a virtual environment.
        lines = [str(ROOT), *(f"import site; site.addsitedir({p!r})" for p in machine_paths)]
        (self.site / "machine.pth").write_text("\n".join(lines))

        (work / "tmp").mkdir(exist_ok=True)
        # The machine's PYTHONPATH is among its paths, and must not come before the overlay.
        dropped = ("PYTHONPATH", "PYTHONDONTWRITEBYTECODE", "PYTEST_ADDOPTS")
        programs = [self.python.parent, Path(sys.executable).parent, os.getenv("PATH", os.defpath)]
        self.environment = {k: v for k, v in os.environ.items() if k not in dropped} | {
            "PATH": os.pathsep.join(map(str, programs)),
            "PYTHONPYCACHEPREFIX": str(work / "bytecode"),
            "PYTHONUNBUFFERED": "1",
            "TMPDIR": str(work / "tmp"),
            "HF_HUB_OFFLINE": "1",
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        }

    def install(self, wheels: Iterable[Path], target: Path) -> None:
        """Unlike pip, this reads none of an image's configuration and uninstalls nothing."""
        scheme = dict.fromkeys(("purelib", "platlib"), str(target))
        scheme |= dict.fromkeys(("data", "headers"), str(self.prefix))
        scheme["scripts"] = str(self.python.parent)
        destination = SchemeDictionaryDestination(scheme, str(self.python), "posix")
        target.mkdir(exist_ok=True)
        for wheel in wheels:
            with WheelFile.open(wheel) as source:
                installer.install(source, destination, {})

    def add_commands(self) -> None:
        """Add those that no wheel brought."""
        for name, module in _COMMANDS.items():
            if not (script := self.python.with_name(name)).exists():
                python = shlex.quote(str(self.python))
                script.write_text(f'#!/bin/sh\nexec {python} -m {module} "$@"\n')
                script.chmod(0o755)
