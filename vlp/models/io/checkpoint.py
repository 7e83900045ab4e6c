"""The one reader of a run's checkpoints, which both resuming and loading use."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors.torch import load_file
from torch import Tensor

from vlp.errors import InputError, first_line
from vlp.models.network import NetworkSpec
from vlp.utils import console, files

KIND = "vlp-checkpoint"
VERSION = 2
STATE_FILE = "state.json"
WEIGHTS_FILE = "weights.safetensors"
TENSOR_FILES = (WEIGHTS_FILE, "optimizer.safetensors")
NAME = re.compile(r"step-(\d+)")


@dataclass(frozen=True)
class StoredCheckpoint:
    """The checked content of a checkpoint's `state.json`."""

    folder: Path
    state: dict[str, Any]
    run: dict[str, Any]
    """The recipe, the network, the length and the shards that the checkpoint was made with."""
    digest: str

    @property
    def network(self) -> NetworkSpec:
        """The architecture of the checkpoint's network."""
        return NetworkSpec.model_validate_json(json.dumps(self.run["network"]))

    @property
    def training(self) -> dict[str, Any]:
        """What a model folder would record about the run at this step."""
        return {
            "objective": self.run["recipe"]["objective"]["name"],
            "step": self.state["step"],
            "steps": self.run["steps"],
            "batch_size": self.run["recipe"]["train"]["batch_size"],
        }

    def weights(self) -> dict[str, Tensor]:
        """Read every tensor of the objective, which includes those of its network."""
        return load_file(self.folder / WEIGHTS_FILE)


def read(folder: Path, needed: Sequence[str] = TENSOR_FILES) -> StoredCheckpoint:
    """Read a checkpoint, and check its state and the `needed` files against their checksums.

    It raises `InputError` or `OSError` if any of those bytes is not as it was written.
    """
    text = (folder / STATE_FILE).read_bytes()
    content = files.parse_json(text, folder / STATE_FILE, KIND, VERSION)
    # Unlike other files, a checkpoint has had a digest in every version.
    if (digest := files.digest(content)).encode() not in text:
        raise InputError(f"{STATE_FILE} does not match its checksum")
    for name in needed:
        if files.file_digest(folder / name) != content["sha256"][name]:
            raise InputError(f"{name} does not match its checksum")
    return StoredCheckpoint(folder, content["state"], content["run"], digest)


def step_of(name: str) -> int:
    """Return the step in the name of a checkpoint's folder."""
    return int(name.removeprefix("step-"))


def listed(root: Path) -> list[Path]:
    """List the checkpoints in a run's `checkpoints` folder, with the newest first."""
    folders = [path for path in root.glob("step-*") if NAME.fullmatch(path.name)]
    return sorted(folders, key=lambda path: step_of(path.name), reverse=True)


def newest_whole(root: Path, needed: Sequence[str] = TENSOR_FILES) -> StoredCheckpoint | None:
    """Read the newest checkpoint that is not damaged, and warn of each newer one."""
    for folder in listed(root):
        try:
            return read(folder, needed)
        except files.NewerFormat:
            raise
        except (InputError, OSError) as error:
            console.warn(
                f"The checkpoint {folder} is damaged and is passed over: {first_line(error)}."
            )
    return None
