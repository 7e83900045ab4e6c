"""`metrics.jsonl`, and the dashboards that get the same numbers."""

import hashlib
import importlib.util
import json
import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from vlp.errors import InputError
from vlp.train.recipe import LogSettings, Recipe
from vlp.utils import files

FILE = "metrics.jsonl"


def check_dashboards(settings: LogSettings) -> None:
    """Refuse a dashboard whose package is not installed."""
    for package in ("tensorboard", "wandb"):
        if getattr(settings, package) and importlib.util.find_spec(package) is None:
            raise InputError(f"log.{package} needs a package. Run: pip install {package}")


class Metrics:
    """The writer of a run's log and its dashboards."""

    def __init__(
        self, folder: Path, recipe: Recipe, after_step: int, run_id: str | None = None
    ) -> None:
        """Lines later than `after_step` are dropped, because those steps will be run again.

        A dashboard's curves go on after a resume if the `run_id` is the same.
        """
        self.path = folder / FILE
        lines = self.path.read_text("utf-8", "replace").splitlines() if self.path.exists() else []
        kept = [line for line in lines if after_step and _step_of(line) <= after_step]
        files.write_text(self.path, "".join(line + "\n" for line in kept))
        self._file = self.path.open("ab", buffering=0)
        self._sinks: list[Callable[[dict[str, float], int], object]] = []
        self._closers: list[Callable[[], object]] = [self._file.close]
        if recipe.log.tensorboard:
            self._open_tensorboard(folder, after_step)
        if recipe.log.wandb:
            self._open_wandb(folder, recipe, run_id or id_by_path(folder, recipe))

    def write(self, line: dict[str, Any]) -> None:
        """Append a line, and pass its numbers to the dashboards."""
        # JSON has no NaN.
        line = {
            k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in line.items()
        }
        text = json.dumps(line).encode() + b"\n"
        try:
            while text:
                text = text[self._file.write(text) :]
        except OSError as error:
            error.filename = str(self.path)
            raise
        numbers = {k: v for k, v in line.items() if isinstance(v, int | float) and k != "step"}
        for sink in self._sinks:
            sink(numbers, line["step"])

    def size(self) -> int:
        """Return the bytes written so far."""
        return self._file.tell()

    def sync(self) -> None:
        """Flush to the disk before a checkpoint, so that no line that it covers can be lost."""
        os.fsync(self._file.fileno())

    def close(self) -> None:
        """Close the file and the dashboards."""
        for close in self._closers:
            close()

    def _open_tensorboard(self, folder: Path, after_step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        writer = SummaryWriter(folder / "tensorboard", purge_step=after_step + 1)

        def write(numbers: dict[str, float], step: int) -> None:
            for name, value in numbers.items():
                writer.add_scalar(name, value, step)

        self._sinks.append(write)
        self._closers.append(writer.close)

    def _open_wandb(self, folder: Path, recipe: Recipe, run_id: str) -> None:
        import wandb

        try:
            run = wandb.init(
                project=recipe.log.wandb,
                name=folder.resolve().name,
                id=run_id,
                resume="allow",
                dir=str(folder),
                config=recipe.as_stored(),
            )
        except wandb.Error as error:
            raise InputError(f"Weights & Biases did not start: {error}") from error
        run.define_metric("*", step_metric="step")
        self._sinks.append(lambda numbers, step: run.log(numbers | {"step": step}))
        self._closers.append(run.finish)


def id_by_path(folder: Path, recipe: Recipe) -> str:
    """Return the id of a run whose checkpoints are of version 1, and so hold none."""
    return files.digest(folder.resolve(), recipe.objective.name, recipe.train.seed)


def fingerprint(folder: Path, length: int | None = None) -> dict[str, Any]:
    """Return the length and the digest of a log, or of its start."""
    with (folder / FILE).open("rb") as log:
        content = log.read(length)
    return {"bytes": len(content), "sha256": hashlib.sha256(content).hexdigest()}


def starts_as(folder: Path, recorded: dict[str, Any] | None) -> bool:
    """Return whether a log still starts as a checkpoint has `recorded`, if it has."""
    if not recorded:
        return True
    return (folder / FILE).is_file() and fingerprint(folder, recorded["bytes"]) == recorded


def read_history(folder: Path) -> list[dict[str, Any]]:
    """Read the lines of a run's log, but for one that is still being written."""
    lines = (folder / FILE).read_text("utf-8", "replace").split("\n")[:-1]
    return [json.loads(line) for line in lines if math.isfinite(_step_of(line))]


def _step_of(line: str) -> float:
    try:
        return json.loads(line)["step"]
    except (ValueError, KeyError, TypeError):
        return math.inf  # A kill tore the line, after the last checkpoint.
