"""The kit's stages. Each has a deadline, and a stage that fails does not stop the next."""

import json
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from eval.gpu_kit import KitError, journal
from eval.gpu_kit.output import Output, read_lines
from eval.gpu_kit.process import run_until

_DESCRIBE = """
import json, os, platform, torch
gpus = [torch.cuda.get_device_name(n) for n in range(torch.cuda.device_count())]
print(json.dumps({
    "python": platform.python_version(), "torch": torch.__version__,
    "cores": len(os.sched_getaffinity(0)), "gpus": gpus if torch.cuda.is_available() else [],
}))
"""


@dataclass
class Stages:
    python: Path
    environment: dict[str, str]
    output: Output
    data: Path | None = None
    on_cpu: bool = False

    def describe_machine(self, deadline: float) -> dict[str, Any]:
        chunks: list[bytes] = []
        code = run_until(deadline, [self.python, "-c", _DESCRIBE], self.environment, chunks.append)
        text = b"".join(chunks).decode(errors="replace")
        if code != 0:
            raise KitError(f"torch does not start{' in time' * (code is None)}:\n{text[-2000:]}")
        return json.loads(next(line for line in text.splitlines() if line.startswith('{"python"')))

    def run(self, name: str, deadline: float) -> str:
        """Return the stage's status."""
        if name == "tests":
            half = (deadline - time.monotonic()) / 2
            return self.tests(deadline, half, ["--rehearse"] * self.on_cpu)
        flags = [*(["--data", self.data] if self.data else []), *["--rehearse"] * self.on_cpu]
        if name == "profile":
            return self._command(deadline, "eval/speed/b16_profile.py", self.output.folder, *flags)
        status = self._command(
            deadline, "eval/speed", name, "--quick", "--append", self.output.speed, *flags
        )
        skipped = any(line.get("skipped") == name for line in read_lines(self.output.speed))
        return "failed" if skipped else status

    def tests(self, deadline: float, test_seconds: float, arguments: Sequence[object]) -> str:
        """A test that takes too long ends its process, and a new process runs the rest."""
        command = ["-m", "pytest", "-m", "gpu", "--verbose", "--tb=short", *arguments]
        command += ["--continue-on-collection-errors", "-p", "no:cacheprovider"]
        command += ["-p", journal.__name__, f"--journal={self.output.tests}"]
        command += ["-o", f"faulthandler_timeout={test_seconds}"]
        command += ["-o", "faulthandler_exit_on_timeout=true"]
        statuses, left_before = [], None
        while True:
            statuses.append(self._command(deadline, *command))
            outcomes = [line["outcome"] for line in journal.outcomes(self.output.tests).values()]
            left = outcomes.count(journal.NOT_RUN)
            if statuses[-1] == "out of time":
                return "out of time"
            if left in (0, left_before):
                return "passed" if statuses == ["passed"] and "passed" in outcomes else "failed"
            left_before = left

    def _command(self, deadline: float, *words: object) -> str:
        code = run_until(deadline, [self.python, *words], self.environment, self.output.relay)
        return "out of time" if code is None else "failed" if code else "passed"
