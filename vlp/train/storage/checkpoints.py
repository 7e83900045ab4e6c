"""Checkpoints: whole tensors by name, so that any number of ranks at any ZeRO stage resumes."""

import re
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from safetensors.torch import load_file
from torch import Tensor

from vlp.errors import InputError, first_line
from vlp.models.io.model_folder import CHECKPOINT_VERSION
from vlp.models.io.weights import save_weights
from vlp.train.optim.optimizers import LossScale
from vlp.utils import console, files

STATE_FILE = "state.json"
TENSOR_FILES = ("weights.safetensors", "optimizer.safetensors")
NAME = re.compile(r"step-(\d+)")


@dataclass
class State:
    """All of a run's state that is not a tensor. The stream's position is `step` x the batch."""

    step: int = 0
    updates: int = 0  # steps that were not skipped
    skipped_in_a_row: int = 0
    damaged: int = 0
    captions_cut: int = 0
    loss: float | None = None
    loss_scale: LossScale = field(default_factory=LossScale)


@dataclass
class Checkpoint:
    folder: Path
    state: State
    run: dict[str, Any]  # the recipe, network, length and shards that it was made with
    digest: str

    def is_here(self) -> bool:
        """Whether this machine sees the same checkpoint under that path."""
        state = self.folder / STATE_FILE
        return state.exists() and self.digest in state.read_text("utf-8", "replace")

    def tensors(self) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        weights, optimizer = (load_file(self.folder / name) for name in TENSOR_FILES)
        return weights, optimizer


def save(
    root: Path,
    state: State,
    run: dict[str, Any],
    tensors: tuple[dict[str, Tensor], dict[str, Tensor]],
) -> Path:
    folder = root / f"step-{state.step:08d}"
    with files.atomic(folder) as scratch:
        scratch.mkdir()
        for name, part in zip(TENSOR_FILES, tensors, strict=True):
            save_weights(part, scratch / name)
        checksums = {name: files.file_digest(scratch / name) for name in TENSOR_FILES}
        content: dict[str, Any] = {"state": asdict(state), "run": run, "sha256": checksums}
        content |= {"digest": files.digest(content)}
        files.write_json(scratch / STATE_FILE, "vlp-checkpoint", CHECKPOINT_VERSION, content)
    return folder


def listed(root: Path) -> list[Path]:
    """Newest first."""
    found = [path for path in root.glob("step-*") if NAME.fullmatch(path.name)]
    return sorted(found, key=lambda path: step_of(path.name), reverse=True)


def step_of(name: str) -> int:
    return int(name.removeprefix("step-"))


def set_aside(root: Path, after_step: int) -> None:
    """Later checkpoints than the one resumed from are damaged, and must not count as kept ones."""
    for path in listed(root):
        if step_of(path.name) > after_step:
            files.remove(root / f"damaged-{path.name}")
            path.rename(root / f"damaged-{path.name}")


def prune(root: Path, keep: int) -> None:
    for path in listed(root)[keep:]:
        # Renamed first, so that a kill cannot leave half a checkpoint under its name.
        files.remove(path.rename(path.with_name(f".{path.name}{files.PARTIAL}")))


def read(folder: Path) -> Checkpoint:
    """Raises InputError or OSError if any byte is not as it was written."""
    content = files.read_json(folder / STATE_FILE, "vlp-checkpoint", CHECKPOINT_VERSION)
    if (digest := content.pop("digest", None)) != files.digest(content):
        raise InputError(f"{STATE_FILE} does not match its checksum")
    for name in TENSOR_FILES:
        if files.file_digest(folder / name) != content["sha256"][name]:
            raise InputError(f"{name} does not match its checksum")
    state = content["state"] | {"loss_scale": LossScale(**content["state"]["loss_scale"])}
    return Checkpoint(folder, State(**state), content["run"], digest)


def newest_whole(root: Path) -> Checkpoint | None:
    for folder in listed(root):
        try:
            return read(folder)
        except files.NewerFormat:
            raise
        except (InputError, OSError) as error:
            console.warn(
                f"The checkpoint {folder} is damaged and is passed over: {first_line(error)}."
            )
    return None
