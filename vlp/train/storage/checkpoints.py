"""Write, prune and resume from a run's checkpoints, which `vlp.models.io.checkpoint` reads.

A checkpoint holds whole tensors by name, so any number of ranks at any ZeRO stage can resume.
"""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from safetensors.torch import load_file
from torch import Tensor

from vlp.data.changed_order import Places
from vlp.models.io import checkpoint
from vlp.models.io.checkpoint import STATE_FILE, TENSOR_FILES, listed, step_of
from vlp.models.io.weights import save_weights
from vlp.train.optim.optimizers import Anchors, LossScale
from vlp.utils import files

NAME = checkpoint.NAME


@dataclass
class State:
    """The part of a run's state that is not tensors. `step` also fixes the stream's position."""

    step: int = 0
    updates: int = 0  # This counts the steps that were not skipped.
    skipped_in_a_row: int = 0
    damaged: int = 0
    captions_cut: int = 0
    loss: float | None = None
    loss_scale: LossScale = field(default_factory=LossScale)
    anchors: Anchors = field(default_factory=Anchors)
    scores: dict[str, float] = field(default_factory=dict)  # These are of this very step.
    start_scores: dict[str, float] = field(default_factory=dict)
    start_sets: dict[str, str] = field(default_factory=dict)  # These identify the data of those.


@dataclass
class Checkpoint:
    """A checkpoint that has passed its checksums, and from which a run can resume."""

    folder: Path
    state: State
    run: dict[str, Any]  # This holds the recipe, the network, the length and the shards.
    digest: str
    # The next three say how the run that resumes from it differs from the one that wrote it.
    places: Places | None = None
    adds_shards: bool = False
    is_of_parent: bool = False

    def is_here(self) -> bool:
        """Whether this machine sees the same checkpoint under that path."""
        state = self.folder / STATE_FILE
        return state.exists() and self.digest in state.read_text("utf-8", "replace")

    def tensors(self) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """Read the objective's weights and the optimiser's state."""
        weights, optimizer = (load_file(self.folder / name) for name in TENSOR_FILES)
        return weights, optimizer


def folder_of(root: Path, step: int) -> Path:
    """Return the folder under `root` for the checkpoint of a step."""
    return root / f"step-{step:08d}"


def save(
    root: Path,
    state: State,
    run: dict[str, Any],
    tensors: tuple[dict[str, Tensor], dict[str, Tensor]],
) -> Path:
    """Write a checkpoint under `root`, whole or not at all, and return its folder."""
    folder = folder_of(root, state.step)
    with files.atomic(folder) as scratch:
        scratch.mkdir()
        for name, part in zip(TENSOR_FILES, tensors, strict=True):
            save_weights(part, scratch / name)
        checksums = {name: files.file_digest(scratch / name) for name in TENSOR_FILES}
        content: dict[str, Any] = {"state": asdict(state), "run": run, "sha256": checksums}
        files.write_json(scratch / STATE_FILE, checkpoint.KIND, checkpoint.VERSION, content)
    return folder


def set_aside(root: Path, after_step: int) -> None:
    """Rename the checkpoints after this step. They are damaged, and must not count as kept."""
    for path in listed(root):
        if step_of(path.name) > after_step:
            files.remove(root / f"damaged-{path.name}")
            path.rename(root / f"damaged-{path.name}")


def prune(root: Path, keep: int) -> None:
    """Remove all but the newest `keep` checkpoints."""
    for path in listed(root)[keep:]:
        # It is renamed first, so that a kill cannot leave half a checkpoint under its name.
        files.remove(path.rename(path.with_name(f".{path.name}{files.PARTIAL}")))


def read(folder: Path) -> Checkpoint:
    """Read a checkpoint. It raises `InputError` or `OSError` if any byte is not as written."""
    return _resumable(checkpoint.read(folder))


def newest_whole(root: Path) -> Checkpoint | None:
    """Read the newest checkpoint that is not damaged, if there is one."""
    stored = checkpoint.newest_whole(root)
    return _resumable(stored) if stored else None


def _resumable(stored: checkpoint.StoredCheckpoint) -> Checkpoint:
    state = dict(stored.state)
    state["loss_scale"] = LossScale(**state["loss_scale"])
    state["anchors"] = Anchors(**state.get("anchors", {}))
    return Checkpoint(stored.folder, State(**state), stored.run, stored.digest)
